"""`rtkernels bench`: a short table of this GPU's times, in Markdown. It stores nothing."""

import argparse
import functools

import rtkernels
from rtkernels.runtime import Device
from rtkernels.tools import supervision, tuning
from rtkernels.tools.call_text import CallText
from rtkernels.tools.contest import Outcome


def _product(tokens: int, x_format: str | None, weight_format: str | None) -> str:
    x, weight = f"bfloat16[{tokens}, 4096]", "bfloat16[4096, 4096]"
    x = f"quantize({x}, {x_format})" if x_format else x
    weight = f"prepare_weight(quantize({weight}, {weight_format}))" if weight_format else weight
    return f"linear({x}, {weight})"


_HEADS = "bfloat16[4, 4096, {}, 128]"
_CACHE = "bfloat16[4096, 16, 8, 128]"
CALLS = {
    "linear bf16, 16 x 4096 x 4096": _product(16, None, None),
    "linear bf16, 4096 cubed": _product(4096, None, None),
    "linear W4A16, 16 x 4096 x 4096": _product(16, None, "INT4_GROUP"),
    "linear FP8 by rows, 4096 cubed": _product(4096, "FP8_ROW", "FP8_ROW"),
    "linear FP8 by blocks, 4096 cubed": _product(4096, "FP8_GROUP", "FP8_BLOCK"),
    "linear MXFP8, 4096 cubed": _product(4096, "MXFP8", "MXFP8"),
    "linear NVFP4, 4096 cubed": _product(4096, "NVFP4", "NVFP4"),
    "experts FP8, 2048 tokens, 8 of 32": "fused_moe(bfloat16[2048, 2048],"
    " quantize(bfloat16[32, 1536, 2048], FP8_BLOCK), quantize(bfloat16[32, 2048, 768], FP8_BLOCK),"
    " float32[2048, 8], int32[2048, 8] % 32, input_quant=FP8_GROUP)",
    "causal prefill, 4 x 4096": f"attention({_HEADS.format(32)}, {_HEADS.format(8)},"
    f" {_HEADS.format(8)}, causal=True)",
    "likewise in FP8": "attention({0}, {1}, {1}, causal=True)".format(
        *(f"quantize({_HEADS.format(heads)}, FP8_TENSOR)" for heads in (32, 8))
    ),
    "paged decode, 16 x 4096": f"paged_attention(bfloat16[16, 32, 128], {_CACHE}, {_CACHE},"
    " int32[16, 256], int32[16] * 0 + 4096)",
    "top-p sampling, 16 x 128256": "sample(float32[16, 128256] * 8, seed=0, offset=0, top_p=0.9)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tuning.add_call_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    calls = tuning.given_calls(arguments) or {name: CallText(text) for name, text in CALLS.items()}
    workload = functools.partial(tuning.call_steps, calls)
    outcomes = supervision.outcomes(workload, arguments.seconds, is_survey=True)
    for index, outcome in enumerate(outcomes):
        if index == 0:
            print(_heading(outcome.device))
        print(f"| {' | '.join(_cells(outcome))} |", flush=True)


def _heading(device: Device) -> str:
    return (
        f"rtkernels {rtkernels.__version__} on {device.name}, {device.target},"
        f" {device.multiprocessors} SMs. Medians from a cold L2, in microseconds.\n\n"
        "| Call | Untuned | Tuned | With | On trial |\n|---|--:|--:|---|---|"
    )


def _cells(outcome: Outcome) -> list[str]:
    best, times = outcome.best, outcome.times_us
    trials: dict[str, float] = {}
    for candidate in sorted(times, key=times.__getitem__):
        if candidate.tried:
            trials.setdefault(tuning.name_of(candidate, outcome), times[candidate])
    notes = [f"{name} {time:.1f}" for name, time in trials.items()] + tuning.failure_lines(outcome)
    return [
        outcome.step,
        *(f"{times[each]:.1f}" if each in times else "" for each in (outcome.default, best)),
        tuning.name_of(best, outcome) if best else "",
        "; ".join(map(str.strip, notes)),
    ]
