"""The products that need a trial, on the simulator as each card that would get them."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime.implementations import assuming_trials_won, explaining
from rtkernels.runtime.recording import record
from tests.ops.linear.test_linear_quantized import FP8_E5M2, FP8_GROUP_TRANSPOSED, operand
from tests.reference import linear as reference
from tests.support import assert_close, device, host, normal

pytestmark = pytest.mark.other_cards

FP8, SCALED, TMA = "FP8 mma.sync", "block-scaled mma.sync", "mma.sync fed by TMA"


def picked(function, *arguments, **options):
    """The result if every trial had been won, and the implementations behind it."""
    with assuming_trials_won(), explaining() as verdicts:
        result = function(*arguments, **options)
    return result, {verdict.splitlines()[0].partition(": ")[2] for verdict in verdicts}


def assert_is_product(y, x, weight, error, **options):
    terms = np.sqrt(np.square(x) @ np.square(weight).T).max()
    size = terms**2 if options.get("gated") else terms
    assert_close(y, reference.linear(x, weight, **options), atol=error * size)


@pytest.mark.parametrize(
    ("target", "name", "formats", "shape"),
    [
        ("sm_89", FP8, (FP8_E5M2, rk.FP8_ROW), (3, 37, 1301)),
        ("sm_89", FP8, (FP8_GROUP_TRANSPOSED, rk.FP8_BLOCK), (130, 136, 400)),
        ("sm_120", SCALED, (rk.MXFP8, rk.MXFP8), (13, 40, 1152)),
        ("sm_120", SCALED, (rk.MXFP4, rk.MXFP4), (1, 24, 1152)),
        ("sm_120", SCALED, (rk.NVFP4, rk.NVFP4), (40, 72, 576)),
        ("sm_120", TMA, (rk.FP8_GROUP, rk.FP8_BLOCK), (70, 40, 656)),
        ("sm_120", TMA, (rk.NVFP4, rk.NVFP4), (70, 40, 832)),
        ("sm_100", TMA, (rk.FP8_ROW, rk.FP8_ROW), (70, 40, 1040)),
    ],
)
def test_codes(rng, simulate, target, name, formats, shape):
    simulate(target)
    tokens, features, depth = shape
    x, x_values = operand(rng, (tokens, depth), formats[0])
    weight, weight_values = operand(rng, (features, depth), formats[1])
    weight = rk.prepare_weight(weight) if formats[1] == rk.NVFP4 else weight
    y, names = picked(rk.linear, x, weight, out_dtype="float32")
    assert names == {name}
    has_short_sums = target != "sm_100" and formats[1].scale_dtype == "float32"
    assert_is_product(y, x_values, weight_values, 2e-3 if has_short_sums else 1e-5)


def test_a_long_sum_of_one_sign_keeps_its_bits_on_ada(rng, simulate):
    """In the tensor core's 13 bits throughout, it would lose over 1%."""
    simulate("sm_89")
    x, weight = (
        rk.quantize(device(rng.uniform(1, 2, (3, 8192)), "float32"), f)
        for f in (FP8_E5M2, rk.FP8_ROW)
    )
    y, names = picked(rk.linear, x, weight, out_dtype="float32")
    assert names == {FP8}
    exact = [host(rk.dequantize(q, dtype="float32")) for q in (x, weight)]
    assert_close(y, exact[0] @ exact[1].T, rtol=5e-4)


@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
def test_boxes_of_a_gated_weight_that_batches_share(rng, simulate, target):
    simulate(target, multiprocessors=2)
    x = normal(rng, (2, 150, 456), "bfloat16")[:, :140]
    weight, bias = normal(rng, (2 * 140, 456), "bfloat16", scale=0.05), normal(rng, 280, "float32")
    options = dict(activation="silu", gated=True)
    y, names = picked(rk.linear, x, weight, bias=bias, **options)
    assert names == {TMA}
    assert_close(y, reference.linear(host(x), host(weight), bias=host(bias), **options), atol=1e-4)


@pytest.mark.parametrize(
    ("target", "name", "formats", "error"),
    [
        ("sm_89", FP8, (rk.FP8_GROUP, rk.FP8_BLOCK), 2e-3),
        ("sm_120", SCALED, (rk.NVFP4, rk.NVFP4), 1e-5),
    ],
)
def test_experts(rng, simulate, target, name, formats, error):
    simulate(target)
    ends = [0, 20, 20, 23, 60]
    x, x_values = operand(rng, (ends[-1], 384), formats[0])
    weights, weight_values = operand(rng, (4, 40, 384), formats[1])
    y, names = picked(rk.grouped_linear, x, weights, device(ends, "int32"), out_dtype="float32")
    assert names == {name}
    for expert in (0, 2, 3):
        rows = slice(*ends[expert : expert + 2])
        assert_is_product(y[rows], x_values[rows], weight_values[expert], error)


@pytest.mark.parametrize(
    ("formats", "depth", "options"),
    [
        ((rk.FP8_ROW, rk.FP8_ROW), 256, dict(batch_invariant=True)),
        ((rk.FP8_ROW, rk.INT4_GROUP), 256, {}),
        ((rk.NVFP4, rk.MXFP4), 256, {}),
        ((rk.NVFP4, rk.NVFP4), 96, {}),
    ],
)
def test_what_they_cannot_take_stays_portable(simulate, formats, depth, options):
    simulate("sm_120")

    def product():
        operands = (rk.quantize(rk.Spec((128, depth), "bfloat16"), each) for each in formats)
        rk.linear(*operands, **options)

    assert picked(record, product, device=rk.device_info())[1] == {"mma.sync"}


def test_a_layer_of_a_stack_by_tma(rng, simulate):
    simulate("sm_120")
    x, stack = normal(rng, (70, 128), "bfloat16"), normal(rng, (3, 40, 128), "bfloat16")
    y, names = picked(rk.linear, x, stack, layer=device(np.array(2)))
    assert TMA in names
    assert_is_product(y, host(x), host(stack[2]), 1e-5)
