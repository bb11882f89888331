"""Most cases are tensors that the formats' own tools packed: see tests/data/pack_checkpoints.py."""

import collections
import dataclasses

import numpy as np
import pytest

import rtkernels as rk
from tests.reference.checkpoints import pack, random_gptq, random_wint2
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


def import_gptq(tensors, source="gptq_v2", **options):
    return rk.import_weight(**{n: device(v) for n, v in tensors.items()}, source=source, **options)


def act_order_stack(rng, matrices, features, columns, group_size=32):
    """Each matrix is its own part of a weight with twice as many columns. Gives its values too."""
    whole = np.arange(2 * columns) // group_size
    g_idx = [rng.permutation(whole)[:columns] for _ in range(matrices)]
    parts, values = zip(*(random_gptq(rng, features, g, whole[-1] + 1) for g in g_idx), strict=True)
    tensors = {name: [part[name] for part in parts] for name in parts[0]}
    return import_gptq(dict(tensors, g_idx=g_idx), group_size=group_size), np.stack(values)


def assert_stands_for(rng, weight, expected):
    assert weight.shape == expected.shape
    np.testing.assert_array_equal(values_of(weight), expected)
    x = normal(rng, (3, expected.shape[1]), "float16")
    assert_close(rk.linear(x, rk.prepare_weight(weight)), host(x) @ expected.T, atol=1e-5)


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


@pytest.mark.parametrize(
    ("source", "bits"),
    [*(("gptq", bits) for bits in (2, 3, 4, 7, 8)), ("gptq_p", 3), ("gptq_p", 6)],
)
def test_gptq_zero_points_of_zero_and_planes(rng, source, bits):
    tensors, expected = random_gptq(rng, 64, np.arange(64) // 32, bits=bits, source=source)
    np.testing.assert_array_equal(values_of(import_gptq(tensors, source, bits=bits)), expected)


@pytest.mark.parametrize(("bits", "packing"), [(4, "dense"), (6, "dense"), (6, "whole")])
def test_compressed_tensors_that_do_not_fill_their_words(rng, bits, packing):
    codes, zeros = rng.integers(2**bits, size=(21, 100)), rng.integers(2**bits, size=(21, 1))
    tensors = dict(qweight=pack(codes, bits, packing), zeros=pack(zeros.T, bits, packing).T)
    tensors["scales"] = np.ones((21, 1), "float32")
    weight = import_gptq(tensors, "compressed-tensors", bits=bits, in_features=100)
    np.testing.assert_array_equal(values_of(weight), codes - zeros)


def test_compressed_tensors_g_idx_that_was_never_set():
    weight = imported("compressed-tensors 4", g_idx=np.full(96, -1, "int32"))
    np.testing.assert_array_equal(values_of(weight), CASES["compressed-tensors 4"]["weight"])


@pytest.mark.parametrize(("columns", "size"), [(2880, 128), (2880, 96), (128, 16)])
def test_the_group_size_follows_from_the_shapes(rng, columns, size):
    tensors, expected = random_gptq(rng, 8, np.arange(columns) // size)
    assert_stands_for(rng, import_gptq(tensors), expected)


@pytest.mark.parametrize(
    ("whole", "size", "columns", "is_told", "stored"),
    [
        (512, 128, 512, True, 512),
        (512, 128, 512, False, 608),
        (320, 128, 320, True, 384),  # with a partial group
        (256, 128, 192, True, 224),  # which this only seems to have
        (1024, 128, 128, True, 352),
        (1024, 128, 128, False, 352),
        (1024, 128, 8, True, 256),  # some groups have no column
    ],
)
def test_act_order_weights_and_their_shards(rng, whole, size, columns, is_told, stored):
    g_idx = rng.permutation(whole)[:columns] // size
    tensors, expected = random_gptq(rng, 8, g_idx, -(-whole // size))
    weight = import_gptq(dict(tensors, g_idx=g_idx), group_size=size if is_told else None)
    assert weight.values.shape == (8, stored // 2)
    assert_stands_for(rng, weight, expected)


def test_each_head_has_its_own_act_order(rng):
    (weight, expected), x = act_order_stack(rng, 3, 8, 64), normal(rng, (2, 3, 64), "float16")
    np.testing.assert_array_equal(values_of(weight), expected)
    y = rk.batched_linear(x, weight)
    assert_close(y, np.einsum("thk,hnk->thn", host(x), expected), atol=1e-5)
    with pytest.raises(TypeError, match="x is a Quantized, but weight is in act-order"):
        rk.batched_linear(rk.quantize(x, rk.INT8_ROW), weight)


@pytest.mark.parametrize("wrong_group", [0, -1, 2**20])
def test_a_column_without_a_group_or_room_in_it_gives_nan(rng, wrong_group):
    g_idx = CASES["gptq 4 act-order"]["g_idx"].copy()
    g_idx[g_idx.argmax()] = wrong_group
    weight = imported("gptq 4 act-order", g_idx=g_idx, group_size=32)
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
        ("gptq 4", {"in_features": 64}, ValueError, "in_features is 64"),
        ("awq 4", {"in_features": 64}, ValueError, "in_features is 64, but qweight holds 96"),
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
