"""Host time of one eager call. Only the torch `rmsnorm` has a target."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import cupy
import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Result, Row, randn
from benchmarks.rows.attention.decode import HEAD_DIM, HEADS, Pages, flashinfer_decode

CALLS_PER_ROUND = 200  # few enough that the launch queue never fills
ROUNDS = 25
WIDTH = 4096


@dataclasses.dataclass(frozen=True)
class HostCase:
    ours: Callable[[], object]
    baseline: Callable[[], torch.Tensor]

    def verify(self) -> None:
        expected = self.baseline()
        first_rows = torch.from_dlpack(self.ours())[: len(expected)]
        torch.testing.assert_close(first_rows, expected, rtol=0.02, atol=0.02)

    def measure(self) -> Result:
        samples = [(_round_us(self.ours), _round_us(self.baseline)) for _ in range(ROUNDS)]
        ours, baseline = map(statistics.median, zip(*samples, strict=True))
        return Result(ours, baseline)


def _round_us(function: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS_PER_ROUND):
        function()
    return 1e6 * (time.perf_counter() - start) / CALLS_PER_ROUND


def rmsnorm(convert: Callable[[torch.Tensor], object]) -> HostCase:
    x, weight = randn(1, WIDTH), randn(WIDTH)
    ours = partial(rk.rmsnorm, convert(x), convert(weight))
    return HostCase(ours, partial(peers.flashinfer().rmsnorm, x, weight))


def rmsnorm_new_token_count() -> HostCase:
    x, weight = randn(CALLS_PER_ROUND * ROUNDS + 2, 128), randn(128)
    slices = itertools.cycle([x[:tokens] for tokens in range(2, len(x) + 1)])
    baseline = partial(peers.flashinfer().rmsnorm, x[:1], weight)
    return HostCase(lambda: rk.rmsnorm(next(slices), weight), baseline)


def paged_attention() -> HostCase:
    pages = Pages([1024])
    qkv = randn(1, HEADS, HEAD_DIM), pages.random_cache(), pages.random_cache()
    ours = partial(rk.paged_attention, *qkv, pages.table, pages.seq_lens)
    return HostCase(ours, partial(flashinfer_decode(pages), *qkv))


ROWS = [
    Row("host/rmsnorm-torch", 1.0, partial(rmsnorm, lambda tensor: tensor)),
    Row("host/rmsnorm-cupy", 0, partial(rmsnorm, cupy.from_dlpack)),
    Row("host/rmsnorm-new-token-count", 0, rmsnorm_new_token_count),
    Row("host/paged_attention-torch", 0, paged_attention),
]
