"""The winners in files that released versions of `autotune` wrote are still found."""

from pathlib import Path

import pytest

import rtkernels as rk
from rtkernels.runtime.choosing import CHOOSER, setting
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.recording import record
from rtkernels.runtime.tuning_file import TuningFile

STORED = Path(__file__).parent / "stored_tuning"  # each winner is the last of its configs
FEATURES, DEPTH = 6144, 4096


def quantized(rows, format):
    return rk.quantize(rk.Spec((rows, DEPTH), "bfloat16"), format)


def products(tokens):
    x, weight = rk.Spec((tokens, DEPTH), "bfloat16"), rk.Spec((FEATURES, DEPTH), "bfloat16")
    rk.linear(x, weight)
    rk.linear(x, weight, bias=rk.Spec((FEATURES,), "bfloat16"), activation="silu", gated=True)
    rk.linear(x, quantized(FEATURES, rk.INT4_GROUP))
    rk.linear(quantized(tokens, rk.FP8_ROW), quantized(FEATURES, rk.FP8_ROW))
    rk.linear(quantized(tokens, rk.INT8_ROW), quantized(FEATURES, rk.INT8_ROW))
    rk.linear(quantized(tokens, rk.FP8_GROUP), quantized(FEATURES, rk.FP8_BLOCK))


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90a"])
def test_every_stored_winner_is_still_taken_by_its_call(target):
    device, taken = TYPICAL_DEVICES[target], {}
    winners = TuningFile(STORED, device).winners

    def follow(choice):
        winner, released = choice.follow(winners), choice.earlier or choice
        if choice.entry.startswith("linear ") and len(released.options) > 1:
            taken[released.entry] = winner
        return winner

    with setting(CHOOSER, follow):
        for tokens in (1, 64, 2048):
            record(products, (tokens,), device=device)
    assert len(winners) > 10
    assert taken == winners


@pytest.mark.parametrize(
    ("x_format", "tokens", "entry"),
    [
        (None, 24, "228c87d24d877ab90372708f73a89a29"),
        (rk.FP8_ROW, 256, "93210edf1870bbcd8ecc7d8d52d8accc"),
    ],
)
def test_entries_outlive_a_change_of_kernel(x_format, tokens, entry):
    """These products took the portable kernel when their entries were named."""
    choices = []

    def product():
        x = quantized(tokens, x_format) if x_format else rk.Spec((tokens, DEPTH), "bfloat16")
        rk.linear(x, rk.prepare_weight(quantized(28672, rk.INT4_GROUP)))

    with setting(CHOOSER, lambda choice: choices.append(choice) or choice.options[0]):
        record(product, device=TYPICAL_DEVICES["sm_90a"])

    assert choices[-1].earlier.entry == f"linear {entry}"
