from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row, randn
from benchmarks.rows.norm import against_floor


def gated_activation(tokens: int, width: int = 14336, dtype: torch.dtype = torch.bfloat16) -> Case:
    return Case(
        make_inputs=lambda: (randn(tokens, 2 * width, dtype=dtype),),
        ours=rk.gated_activation,
        baselines=[peers.flashinfer().silu_and_mul],
        read_bytes=4 * tokens * width,
        written_bytes=2 * tokens * width,
    )


def masked_gated_activation(experts: int = 32, capacity: int = 1024, width: int = 2048) -> Case:
    """Half of the rows are padding, which is left alone and so does not count."""
    counts = torch.tensor([capacity // 4, 3 * capacity // 4] * (experts // 2), device="cuda")
    is_valid = (torch.arange(capacity, device="cuda") < counts[:, None])[..., None]

    def reference(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return torch.where(is_valid, functional.silu(x[..., :width]) * x[..., width:], out)

    return Case(
        make_inputs=lambda: (randn(experts, capacity, 2 * width), randn(experts, capacity, width)),
        ours=lambda x, out: rk.gated_activation(x, valid_tokens=counts, out=out),
        baselines=[],
        reference=reference,
        read_bytes=2 * experts * capacity * width,
        written_bytes=experts * capacity * width,
    )


def activation(kind: str, reference: Callable[..., torch.Tensor]) -> Case:
    return against_floor(partial(rk.activation, activation=kind), reference, (16384, 8192))


def quick_gelu(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(1.702 * x.float())


def scaled_add() -> Case:
    ours, reference = partial(rk.scaled_add, y_scale=0.5), partial(torch.add, alpha=0.5)
    return against_floor(ours, reference, (16384, 8192), (16384, 8192))


ROWS = [
    Row("gated_activation/1", 1.5, partial(gated_activation, 1)),
    Row("gated_activation/64", 1.1, partial(gated_activation, 64)),
    Row("gated_activation/8192", 0.99, partial(gated_activation, 8192)),
    Row("gated_activation/masked", 0.9, masked_gated_activation),
    Row("activation/quick-gelu", 0.9, partial(activation, "quick_gelu", quick_gelu)),
    Row("activation/gelu", 0.9, partial(activation, "gelu", functional.gelu)),
    Row("scaled_add/16384x8192", 0.9, scaled_add),
]
