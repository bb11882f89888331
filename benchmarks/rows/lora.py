from functools import partial

import torch

import rtkernels as rk
from benchmarks.harness import Case, Row, randn

FEATURES, DEPTH = 6144, 4096


def _inputs(tokens: int, requests: int, adapters: int, rank: int) -> tuple[torch.Tensor, ...]:
    """Requests of equal length, which take the adapters in turn."""
    ids = torch.arange(tokens, device="cuda") * requests // tokens % adapters
    a, b = randn(adapters, rank, DEPTH) * DEPTH**-0.5, randn(adapters, FEATURES, rank) * rank**-0.5
    return randn(tokens, DEPTH), randn(FEATURES, DEPTH) * DEPTH**-0.5, a, b, ids


def _reference(*inputs: torch.Tensor) -> torch.Tensor:
    (x, weight, a, b), ids = (each.float() for each in inputs[:-1]), inputs[-1]
    return x @ weight.T + sum((ids == i)[:, None] * (x @ a[i].T @ b[i].T) for i in range(len(a)))


def adapted(tokens: int, requests: int, adapters: int, rank: int) -> Case:
    """The baseline is the same product without adapters."""
    rows = tokens + adapters * rank
    return Case(
        make_inputs=partial(_inputs, tokens, requests, adapters, rank),
        ours=lambda x, weight, *lora: rk.add_lora(rk.linear(x, weight), x, *lora),
        baselines=[lambda x, weight, *_: rk.linear(x, weight)],
        reference=_reference,
        read_bytes=2 * (FEATURES * DEPTH + rows * (FEATURES + DEPTH)),
        flops=2 * tokens * (FEATURES * DEPTH + rank * (FEATURES + DEPTH)),
    )


ROWS = [
    Row("lora/decode", 0.8, partial(adapted, 64, 64, 16, 16)),
    Row("lora/prefill", 0.88, partial(adapted, 4096, 8, 8, 64)),
]
