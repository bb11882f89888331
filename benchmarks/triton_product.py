"""A plain autotuned Triton GEMM, as a baseline for the cards without wgmma."""

import itertools
from collections.abc import Callable

import torch
import triton
import triton.language as tl

BAND_TILES = tl.constexpr(8)
TILES = (128, 256), (256, 128), (128, 128), (128, 64), (64, 128)


@triton.jit
def multiply(x, weight, out, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):  # noqa: ANN001, ANN201, N803
    """For sizes that the tiles divide."""
    down, across = m // M, n // N
    block = tl.program_id(0)
    row, column = tl.swizzle2d(block // across, block % across, down, across, BAND_TILES)
    rows, columns, depths = row * M + tl.arange(0, M), column * N + tl.arange(0, N), tl.arange(0, K)
    left = x + rows[:, None] * k + depths[None, :]
    right = weight + columns[None, :] * k + depths[:, None]
    sums = tl.zeros((M, N), tl.float32)
    for _ in range(0, k, K):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left += K
        right += K
    tl.store(out + rows[:, None] * n + columns[None, :], sums.to(out.dtype.element_ty))


def product(shared_bytes: int) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """`x @ weight.T` in the best tiles that fit. With mma.sync, one of the stages is registers."""
    configs = [
        triton.Config(dict(M=m, N=n, K=k), num_warps=warps, num_stages=stages)
        for (m, n), k, warps, stages in itertools.product(TILES, (32, 64), (4, 8), (3, 4, 5))
        if 2 * (m + n) * k * (stages - 1) <= shared_bytes and m * n <= warps * 64 * 64
    ]
    tuned = triton.autotune(configs, key=["m", "n", "k"])(multiply)

    def run(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        (m, k), n = x.shape, len(weight)
        out = x.new_empty(m, n)
        tuned[lambda tile: (m // tile["M"] * (n // tile["N"]),)](x, weight, out, m, n, k)
        return out

    return run
