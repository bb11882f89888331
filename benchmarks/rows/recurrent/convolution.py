from functools import partial

import torch
from torch.nn import functional

import rtkernels as rk
from benchmarks.harness import Case, Row, randn

CHANNELS, WIDTH = 8192, 4


def convolved(history: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Of `[requests, tokens, channels]`, by torch."""
    inputs, tokens = torch.cat([history, x], dim=1), x.shape[1]
    return functional.silu(
        sum(inputs[:, k : k + tokens] * weight[:, k].float() for k in range(WIDTH))
    )


def prefill(*, in_place: bool = False, channels_first: bool = False) -> Case:
    """Four requests, which carry on from their states."""
    requests, tokens = 4, 16384
    cu_seqlens = torch.arange(requests + 1, device="cuda", dtype=torch.int32) * (tokens // requests)

    def swapped(array: torch.Tensor) -> torch.Tensor:
        return array.mT if channels_first else array

    def make_inputs() -> tuple[torch.Tensor, ...]:
        x, states = randn(tokens, CHANNELS), randn(requests, WIDTH - 1, CHANNELS)
        return swapped(x).contiguous(), randn(CHANNELS, WIDTH), swapped(states).contiguous()

    def ours(x: torch.Tensor, weight: torch.Tensor, states: torch.Tensor) -> object:
        options = dict(activation="silu", cu_seqlens=cu_seqlens, channels_first=channels_first)
        return rk.causal_conv1d(x, weight, states, out=x if in_place else None, **options)[0]

    def reference(x: torch.Tensor, weight: torch.Tensor, states: torch.Tensor) -> object:
        y = convolved(swapped(states), swapped(x).unflatten(0, (requests, -1)), weight)
        return swapped(y.flatten(0, 1))

    moved = 2 * tokens * CHANNELS
    return Case(make_inputs, ours, [], read_bytes=moved, written_bytes=moved, reference=reference)


def decode(requests: int) -> Case:
    def make_inputs() -> tuple[torch.Tensor, ...]:
        states, slots = (
            randn(requests, WIDTH - 1, CHANNELS),
            torch.randperm(requests, device="cuda"),
        )
        return randn(requests, 1, CHANNELS), randn(CHANNELS, WIDTH), states, slots

    return Case(
        make_inputs=make_inputs,
        ours=lambda *arrays: rk.causal_conv1d(*arrays, activation="silu")[0],
        baselines=[],
        reference=lambda x, weight, states, slots: convolved(states[slots], x, weight),
        read_bytes=2 * requests * WIDTH * CHANNELS,
        written_bytes=2 * requests * WIDTH * CHANNELS,
    )


ROWS = [
    Row("causal_conv1d/prefill", 0.9, prefill),
    Row("causal_conv1d/prefill-in-place", 0.9, partial(prefill, in_place=True)),
    Row("causal_conv1d/prefill-channels-first", 0.9, partial(prefill, channels_first=True)),
    Row("causal_conv1d/decode-1", 0, partial(decode, 1)),
    Row("causal_conv1d/decode-256", 0, partial(decode, 256)),
]
