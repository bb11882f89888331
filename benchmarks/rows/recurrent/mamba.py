from functools import partial

import torch
from torch.nn import functional

import rtkernels as rk
from benchmarks.harness import Case, Row, randn

HEADS, HEAD_DIM, GROUPS, STATE_SIZE = 128, 64, 8, 128
CHUNK_SIZES = (128, 256)


def _inputs(requests: int, tokens: int) -> tuple[torch.Tensor, ...]:
    a, d, dt_bias = randn(3, HEADS, dtype=torch.float32)
    x, dt = randn(tokens, HEADS, HEAD_DIM), randn(tokens, HEADS)
    b, c = randn(2, tokens, GROUPS, STATE_SIZE)
    states = randn(requests, HEADS, HEAD_DIM, STATE_SIZE, dtype=torch.float32)
    return x, dt, -a.exp(), b, c, states, d, dt_bias - 3


def _ours(starts: torch.Tensor | None, *inputs: torch.Tensor) -> object:
    *arrays, d, dt_bias = inputs
    return rk.mamba2_scan(*arrays, d=d, dt_bias=dt_bias, cu_seqlens=starts)


def _bytes(requests: int, tokens: int) -> dict[str, int]:
    both_ways = HEADS * HEAD_DIM * (2 * tokens + 4 * requests * STATE_SIZE)
    return dict(read_bytes=both_ways + 4 * tokens * GROUPS * STATE_SIZE, written_bytes=both_ways)


def _step(*inputs: torch.Tensor) -> object:
    x, dt, a, b, c, states, d, dt_bias = (each.float() for each in inputs)
    b, c = (each.repeat_interleave(HEADS // GROUPS, 1)[:, :, None] for each in (b, c))
    step = functional.softplus(dt + dt_bias)[..., None, None]
    states = states * (step * a[:, None, None]).exp() + step * x[..., None] * b
    return (states * c).sum(-1) + d[:, None] * x, states


def decode(requests: int) -> Case:
    return Case(
        make_inputs=partial(_inputs, requests, requests),
        ours=partial(_ours, None),
        baselines=[],
        reference=_step,
        **_bytes(requests, requests),
    )


def prefill(tokens: int) -> Case:
    """The baseline needs vLLM, which the `peers` extra leaves out."""
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen

    def indices(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    def rival(chunk_size: int) -> object:
        chunk_starts = range(0, tokens, chunk_size)
        chunks = dict(
            chunk_size=chunk_size,
            cu_seqlens=indices(0, tokens),
            cu_chunk_seqlens=indices(*chunk_starts, tokens),
            last_chunk_indices=indices(len(chunk_starts) - 1),
            seq_idx=indices(*[0] * len(chunk_starts)),
        )

        def scan(*inputs: torch.Tensor) -> object:
            *arrays, states, d, dt_bias = inputs
            out = torch.empty_like(arrays[0])
            options = dict(D=d, dt_bias=dt_bias, dt_softplus=True, state_dtype=states.dtype)
            return out, mamba_chunk_scan_combined_varlen(
                *arrays, out=out, initial_states=states, **options, **chunks
            )

        return scan

    return Case(
        make_inputs=partial(_inputs, 1, tokens),
        ours=partial(_ours, indices(0, tokens)),
        baselines=[rival(size) for size in CHUNK_SIZES],
        tolerance=0.06,  # both sides round their products' operands to bfloat16
        **_bytes(1, tokens),
    )


ROWS = [
    Row("mamba2/prefill", 2.0, partial(prefill, 8192)),
    Row("mamba2/decode", 0.92, partial(decode, 128)),
]
