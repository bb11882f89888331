"""Most cases are tensors that the formats' own tools packed: see tests/data/pack_checkpoints.py."""

import collections
import dataclasses

import numpy as np
import pytest

import rtkernels as rk
from tests.reference.checkpoints import random_wint2
from tests.support import ROOT, Padded, assert_close, assign, device, host, normal

CASES = collections.defaultdict(dict)
for key, array in np.load(ROOT / "tests" / "data" / "checkpoints.npz").items():
    CASES[key.split(":")[0]][key.split(":")[1]] = array


def imported(case, place=device, **changes):
    source, bits, *_ = case.split()
    arguments = {"source": source, "bits": int(bits), **CASES[case], **changes}
    del arguments["weight"]
    return rk.import_weight(
        **{name: place(v) if isinstance(v, np.ndarray) else v for name, v in arguments.items()}
    )


def values_of(weight):
    return host(rk.dequantize(weight, dtype="float32"))


def with_padding(array):
    return assign(Padded(array.shape, array.dtype).array, array)


@pytest.mark.parametrize("case", CASES)
def test_import_is_exact(case):
    np.testing.assert_array_equal(values_of(imported(case, with_padding)), CASES[case]["weight"])


@pytest.mark.parametrize("case", ["awq 4", "gptq 4", "compressed-tensors 4", "qserve 4 groups"])
def test_stack_of_experts(case):
    weight = imported(case, lambda array: device([np.zeros_like(array), array]))
    np.testing.assert_array_equal(
        values_of(weight), [0 * CASES[case]["weight"], CASES[case]["weight"]]
    )


@pytest.mark.parametrize("case", ["gptq 4 act-order", "gptq 8 act-order", "qserve 4 groups"])
def test_linear_takes_the_result_as_it_is_or_prepared(rng, case):
    x, weight = normal(rng, (2, 3, 96), "float16"), imported(case)
    expected = host(x) @ CASES[case]["weight"].astype(np.float64).T
    for form in (weight, rk.prepare_weight(weight)):
        assert_close(rk.linear(x, form), expected, atol=2e-3 * expected.std())


def test_a_weight_in_act_order_keeps_its_global_scale(rng):
    x, weight = normal(rng, (2, 3, 96), "float16"), imported("gptq 4 act-order")
    halved = dataclasses.replace(weight, global_scale=0.5)
    np.testing.assert_array_equal(values_of(halved), values_of(weight) / 2)
    y, expected = (rk.linear(x, rk.prepare_weight(w)) for w in (halved, weight))
    assert_close(y, host(expected) / 2)


def test_a_norm_goes_with_act_order(rng):
    x, norm_weight = normal(rng, (2, 3, 96), "float16"), normal(rng, 96, "float16")
    weight = imported("gptq 4 act-order")
    expected = host(rk.linear(rk.rmsnorm(x, norm_weight), weight))
    y = rk.linear(x, weight, norm_weight=norm_weight)
    assert_close(y, expected, atol=2e-3 * expected.std())


def test_gptq_v2_stores_zero_points_as_they_are():
    zeros = (CASES["gptq 4"]["zeros"].view(np.uint32) + 0x11111111).view(np.int32)
    weight = imported("gptq 4", source="gptq_v2", zeros=zeros)
    np.testing.assert_array_equal(values_of(weight), CASES["gptq 4"]["weight"])


@pytest.mark.parametrize(("case", "middle"), [("gptq 4", 0x77), ("compressed-tensors 8", 0x80)])
def test_without_zeros_the_middle_code_is_zero(case, middle):
    zeros = np.full_like(CASES[case]["zeros"].view(np.uint8), middle).view(np.int32)
    symmetric = imported(case, zeros=None)
    assert symmetric.zeros is None
    np.testing.assert_array_equal(values_of(symmetric), values_of(imported(case, zeros=zeros)))


@pytest.mark.parametrize(("shape", "dtype"), [((5, 64), "float16"), ((136, 320), "bfloat16")])
def test_wint2_is_exact(rng, shape, dtype):
    tensors, expected = random_wint2(rng, shape)
    tensors = {name: with_padding(array) for name, array in tensors.items()}
    weight = rk.prepare_weight(rk.import_weight(**tensors, source="wint2", bits=2))
    for columns in np.arange(shape[1]), np.array([0, 37, -1]):
        x = device(np.eye(shape[1])[columns], dtype)
        y = rk.linear(x, weight, out_dtype="float32")
        np.testing.assert_array_equal(host(y), expected.T[columns])
    with pytest.raises(TypeError, match="q has been repacked"):
        values_of(weight)
    with pytest.raises(ValueError, match=r"weight.global_scale has shape \[2\]"):
        rk.linear(x, dataclasses.replace(weight, global_scale=device([1, 2], "float32")))
    with pytest.raises(ValueError, match="WINT2 codes have no zero points"):
        rk.linear(x, dataclasses.replace(weight, zeros=weight.scales))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (dict(bits=4), "bits is 4; expected 2"),
        (dict(code_scales=None), "needs all of"),
        (dict(group_size=128), "group_size is 128; expected whole groups of 64"),
        (dict(source="gptq"), "code_scales is for source 'wint2'"),
    ],
)
def test_wrong_wint2_arguments_are_named(rng, wrong, message):
    tensors = {name: device(array) for name, array in random_wint2(rng, (8, 128))[0].items()}
    with pytest.raises(ValueError, match=message):
        rk.import_weight(**tensors | dict(source="wint2", bits=2) | wrong)


def test_partial_last_group():
    weight = imported("gptq 4", qweight=CASES["gptq 4"]["qweight"][:9], group_size=32)
    np.testing.assert_array_equal(values_of(weight), CASES["gptq 4"]["weight"][:, :72])


@pytest.mark.parametrize("wrong_group", [0, -1, 2**20])
def test_uneven_groups_give_nan(rng, wrong_group):
    g_idx = CASES["gptq 4 act-order"]["g_idx"].copy()
    g_idx[g_idx.argmax()] = wrong_group
    weight = imported("gptq 4 act-order", g_idx=g_idx)
    assert np.isnan(host(rk.linear(normal(rng, (1, 96), "float16"), weight))).all()
    assert np.isnan(values_of(weight)).any(1).all()


def test_qserve_zero_points_between_codes_give_nan():
    zeros = CASES["qserve 4"]["zeros"].copy()
    zeros[5] += CASES["qserve 4"]["scales"][5] / 2
    rows = np.isnan(values_of(imported("qserve 4", zeros=zeros))).all(1)
    assert np.flatnonzero(rows).tolist() == [5]


@pytest.mark.parametrize(
    ("case", "wrong", "error", "message"),
    [
        ("awq 4", {"source": "exl2"}, ValueError, "source is 'exl2'; expected 'awq'"),
        ("awq 4", {"source": "gptq"}, ValueError, r"scales has shape \[3, 64\]"),
        ("awq 4", {"bits": 8}, ValueError, "bits is 8; expected 4"),
        ("awq 4", {"zeros": None}, ValueError, "zeros is None"),
        ("awq 4", {"group_scales": np.ones(1, "int8")}, ValueError, "group_scales is for"),
        ("gptq 4", {"bits": 1}, ValueError, "bits is 1"),
        ("gptq 4", {"bits": 5}, ValueError, "5-bit codes do not fill"),
        ("gptq 4", {"bits": 8}, ValueError, "zeros has shape"),
        ("gptq 4", {"group_size": 64}, ValueError, "group_size is 64, but .* 3 groups"),
        ("gptq 4", {"group_size": 0}, ValueError, "group_size is 0"),
        ("gptq 4", {"qweight": np.ones((9, 64), "int32")}, ValueError, "need a group_size"),
        ("gptq 4", {"qweight": np.ones((0, 64), "int32")}, ValueError, r"weight is \[64, 0\]"),
        ("gptq 4", {"qweight": np.ones((12, 64), "uint8")}, TypeError, "qweight has dtype"),
        ("gptq 4", {"g_idx": np.ones(95, "int32")}, ValueError, "g_idx has shape"),
        ("qserve 4", {"qweight": np.ones((64, 8), "int8")}, ValueError, "multiples of 32"),
        ("qserve 4 groups", {"group_scales": None}, TypeError, "zeros has dtype int8"),
    ],
)
def test_wrong_arguments_are_named(case, wrong, error, message):
    with pytest.raises(error, match=message):
        imported(case, **wrong)
