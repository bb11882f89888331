import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import rtkernels as rk
from benchmarks.harness import Case, Row, randn

HEADS, HEAD_DIM = 32, 128


def _inputs(requests: int, length: int) -> tuple[torch.Tensor, ...]:
    """With norms and gates already applied, which FLA's chunked form would run apart."""
    shape = (requests, length, HEADS, HEAD_DIM)
    q, k = (functional.normalize(randn(*shape), dim=-1) for _ in range(2))
    g = functional.logsigmoid(randn(*shape[:3], dtype=torch.float32) + 3)
    state = 0.1 * randn(requests, HEADS, HEAD_DIM, HEAD_DIM, dtype=torch.float32)
    return q, k, randn(*shape), g, randn(*shape[:3]).sigmoid(), state


def _case(requests: int, length: int, baselines: list[Callable[..., Any]]) -> Case:
    tokens = requests * length
    starts = torch.arange(0, tokens + 1, length, device="cuda") if length > 1 else None

    def ours(*inputs: torch.Tensor) -> object:
        per_token = (x.flatten(0, 1) for x in inputs[:-1])
        return rk.gated_delta_rule(*per_token, inputs[-1], cu_seqlens=starts)

    row_bytes, state_bytes = 2 * tokens * HEADS * HEAD_DIM, 4 * requests * HEADS * HEAD_DIM**2
    return Case(
        make_inputs=partial(_inputs, requests, length),
        ours=ours,
        baselines=baselines,
        read_bytes=3 * row_bytes + state_bytes,
        written_bytes=row_bytes + state_bytes,
        tolerance=0.06,  # both sides round their products' operands to bfloat16
    )


def _rival(function: Callable[..., Any], **options: object) -> Callable[..., Any]:
    return lambda q, k, v, g, beta, state: function(
        q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, **options
    )


def decode(requests: int) -> Case:
    """FLA may hold its states in either order of axes."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule as recurrent

    return _case(requests, 1, [_rival(recurrent), _rival(recurrent, state_v_first=True)])


def prefill(tokens: int) -> Case:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return _case(1, tokens, [_rival(chunk_gated_delta_rule)])


def prefill_by_channel(tokens: int) -> Case:
    """Against our own kernel with one gate a head. All of a head's channels get that gate."""
    case = _case(1, tokens, [])

    def make_inputs() -> tuple[torch.Tensor, ...]:
        inputs = case.make_inputs()
        return inputs[3][..., None].repeat(1, 1, 1, HEAD_DIM), *inputs

    return dataclasses.replace(
        case,
        make_inputs=make_inputs,
        ours=lambda gates, q, k, v, _, *rest: case.ours(q, k, v, gates, *rest),
        baselines=[lambda _, *inputs: case.ours(*inputs)],
    )


ROWS = [
    Row("gated_delta_rule/decode", 1.05, partial(decode, 128)),
    Row("gated_delta_rule/prefill", 1.5, partial(prefill, 8192)),
    Row("slow/delta-channel-prefill", 0.6, partial(prefill_by_channel, 8192)),
]
