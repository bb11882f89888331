"""Host time of one eager call: against FlashInfer, or for new shapes against our warm call."""

import dataclasses
import random
import time
from collections.abc import Callable, Sequence
from functools import partial

import cupy
import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Result, Row, randn
from benchmarks.rows.attention.decode import (
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    PAGE_SIZE,
    Pages,
    flashinfer_decode,
)
from benchmarks.timing import Time
from tests.conformance.guards import planning_afresh

CALLS_PER_ROUND = 200  # few enough that the launch queue never fills
ROUNDS = 25
WIDTH = 4096
MAX_TOKENS = 8192
NEW_CALLS_PER_ROUND, NEW_ROUNDS = 100, 11
WARM_UP_STEP = 16


@dataclasses.dataclass(frozen=True)
class HostCase:
    ours: Callable[[], object]
    baseline: Callable[[], torch.Tensor]
    calls_per_round: int = CALLS_PER_ROUND

    def verify(self) -> None:
        expected = self.baseline()
        first_rows = torch.from_dlpack(self.ours())[: len(expected)]
        torch.testing.assert_close(first_rows, expected, rtol=0.02, atol=0.02)

    def measure(self) -> Result:
        samples = [
            [_round_us([f] * self.calls_per_round) for f in (self.ours, self.baseline)]
            for _ in range(ROUNDS)
        ]
        ours, baseline = map(Time.of, zip(*samples, strict=True))
        return Result(ours, baseline)


def _round_us(calls: Sequence[Callable[[], object]]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    return 1e6 * (time.perf_counter() - start) / len(calls)


def rmsnorm(convert: Callable[[torch.Tensor], object]) -> HostCase:
    x, weight = randn(1, WIDTH), randn(WIDTH)
    ours = partial(rk.rmsnorm, convert(x), convert(weight))
    return HostCase(ours, partial(peers.flashinfer().rmsnorm, x, weight))


def paged_attention() -> HostCase:
    pages = Pages([1024])
    qkv = randn(1, HEADS, HEAD_DIM), pages.random_cache(), pages.random_cache()
    ours = partial(rk.paged_attention, *qkv, pages.table, pages.seq_lens)
    return HostCase(ours, partial(flashinfer_decode(pages), *qkv))


@dataclasses.dataclass(frozen=True)
class NewShapes:
    """Each call has a token count that none had before it. The baseline is the same calls, warm.

    As in a server that has run for a while, other counts have built the kernels and the ranges.
    """

    call_for: Callable[[int], Callable[[], torch.Tensor]]

    def verify(self) -> None:
        counts = [*range(1, WARM_UP_STEP), *range(WARM_UP_STEP, MAX_TOKENS + 1, WARM_UP_STEP)]
        rk.precompile(lambda: [self.call_for(count)() for count in counts[::2]])
        for count in reversed(counts):
            self.call_for(count)()
        call = self.call_for(MAX_TOKENS - 1)
        ranged = call()
        with planning_afresh():
            assert torch.equal(ranged, call())

    def measure(self) -> Result:
        unseen = [count for count in range(WARM_UP_STEP, MAX_TOKENS - 1) if count % WARM_UP_STEP]
        random.Random(0).shuffle(unseen)
        samples = []
        for _ in range(NEW_ROUNDS):
            calls = [self.call_for(unseen.pop()) for _ in range(NEW_CALLS_PER_ROUND)]
            new_us = _round_us(calls)
            _round_us([call for call in calls for _ in range(2)])  # as a model's layers would
            samples.append((new_us, _round_us(calls)))
        return Result(*map(Time.of, zip(*samples, strict=True)))


def new_rmsnorm() -> NewShapes:
    x, weight = randn(MAX_TOKENS, WIDTH), randn(WIDTH)
    return NewShapes(lambda count: partial(rk.rmsnorm, x[:count], weight))


def new_linear() -> NewShapes:
    x, weight = randn(MAX_TOKENS, WIDTH), randn(WIDTH, WIDTH)
    return NewShapes(lambda count: partial(rk.linear, x[:count], weight))


def new_paged_attention(max_batch: int = 256, max_pages: int = 512) -> NewShapes:
    """A mixed batch, whose size and table width are new too."""
    q, (k, v) = (
        randn(MAX_TOKENS, HEADS, HEAD_DIM),
        randn(2, max_pages, PAGE_SIZE, KV_HEADS, HEAD_DIM),
    )

    def call_for(count: int) -> Callable[[], torch.Tensor]:
        sizes = random.Random(count)
        batch, width = sizes.randint(1, min(count, max_batch)), sizes.randint(1, max_pages)
        table = torch.randint(max_pages, (batch, width), dtype=torch.int32, device="cuda")
        starts = (torch.arange(batch + 1, device="cuda") * count // batch).int()
        seq_lens = starts.diff().clamp(max=width * PAGE_SIZE)
        return partial(rk.paged_attention, q[:count], k, v, table, seq_lens, cu_seqlens_q=starts)

    return NewShapes(call_for)


def new_fused_moe(
    experts: int = 128, top_k: int = 8, hidden: int = 2048, inner: int = 768
) -> NewShapes:
    x, weights = randn(MAX_TOKENS, hidden), randn(MAX_TOKENS, top_k, dtype=torch.float32)
    gate_up, down = randn(experts, 2 * inner, hidden), randn(experts, hidden, inner)
    ids = randn(MAX_TOKENS, experts).topk(top_k).indices.int()
    return NewShapes(lambda n: partial(rk.fused_moe, x[:n], gate_up, down, weights[:n], ids[:n]))


ROWS = [
    Row("host/rmsnorm-torch", 1.0, partial(rmsnorm, lambda tensor: tensor)),
    Row("host/rmsnorm-cupy", 1.0, partial(rmsnorm, cupy.from_dlpack)),
    Row("host/paged_attention-torch", 0, paged_attention),
    Row("host/rmsnorm-new-shape", 0.5, new_rmsnorm),
    Row("host/linear-new-shape", 0.5, new_linear),
    Row("host/paged_attention-new-shape", 0.5, new_paged_attention),
    Row("host/fused_moe-new-shape", 0.5, new_fused_moe),
]
