"""W4A8 on Hopper's 8-bit tensor cores."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.backends.cuda.nvrtc import compile_offline
from rtkernels.ops.linear.sm90.w4a8 import RecodingTiles
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.recording import record
from rtkernels.tools.call_text import CallText
from tests.machine_code import spills_in_main_loops
from tests.ops.linear.test_later_cards import picked
from tests.ops.linear.test_linear_quantized import FP8_E5M2, INT4_ROW, assert_is_product, operand
from tests.ops.linear.test_sm90 import force  # noqa: F401
from tests.support import assert_close, device, poisoned

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize(
    ("tiles", "formats", "prepare", "options"),
    [
        (
            RecodingTiles(256, 128, True, peers=2, shares_x=True),
            (rk.FP8_ROW, rk.INT4_GROUP),
            True,
            {},
        ),
        (RecodingTiles(160, 128, True), (rk.INT8_ROW, rk.INT4_GROUP), False, {}),
        (
            RecodingTiles(32, 64, True, splits=2),
            (FP8_E5M2, INT4_ROW),
            True,
            dict(activation="silu", gated=True),
        ),
    ],
)
def test_matches_reference(rng, force, tiles, formats, prepare, options):  # noqa: F811
    force(tiles)
    x, x_values = operand(rng, (270, 1184), formats[0])
    weight, weight_values = operand(rng, (144, 1184), formats[1])
    out = poisoned((270, 72 if options else 144), "float32")
    rk.linear(x, rk.prepare_weight(weight) if prepare else weight, out=out, **options)
    assert_is_product(out, x_values, weight_values, **options)


def test_every_code_is_exact_at_every_place():
    codes = (np.arange(16)[:, None] + np.arange(32) * 7) % 16
    ones = device([1], "float32")
    packed = device(codes[:, ::2] | codes[:, 1::2] << 4, "uint8")
    weight = rk.Quantized(packed, ones, rk.Format("int4", -1))
    x = rk.Quantized(device(np.eye(33, 32), "float8_e4m3fn").view("uint8"), ones, rk.FP8_TENSOR)
    y, names = picked(rk.linear, x, weight, out_dtype="float32")
    assert names == {"8-bit wgmma"}
    assert_close(y, np.eye(33, 32) @ ((codes ^ 8) - 8).T, rtol=0)


def test_the_largest_tile_compiles_cleanly():
    x, weight = "bfloat16[4096, 4096], FP8_ROW", "bfloat16[28672, 4096], INT4_GROUP"
    call, card = CallText(f"linear(quantize({x}), quantize({weight}))"), TYPICAL_DEVICES["sm_90a"]
    *_, (_, kernel) = record(call.on_specs, device=card)
    report = compile_offline(kernel, card)
    assert (kernel.constants["METHOD"], kernel.constants["B_ROWS"]) == ("recoded", 256)
    assert (report.warnings, spills_in_main_loops(report)) == ([], 0)
