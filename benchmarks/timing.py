"""Device time per call: CUDA graph replays, inputs from outside L2, medians."""

import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch

import rtkernels as rk

L2_MULTIPLE = 3  # reading this many times its size leaves nothing older in L2
MAX_INPUT_SETS = 128
MIN_CALLS_PER_GRAPH = 8
MIN_ROUNDS, MAX_ROUNDS = 5, 21
ROUNDS_BUDGET_US = 60_000  # per function


class Time(float):
    """The median of some samples, in microseconds.

    Attributes:
        spread: The distance between their quartiles, as a share of the median.
    """

    spread: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> Self:
        low, median, high = statistics.quantiles(samples, method="inclusive")
        time = cls(median)
        time.spread = (high - low) / median
        return time


class Stream(rk.Op):
    """Reads `source`, and with `destination` copies it, as fast as the card can."""

    source: rk.Spec
    destination: rk.Spec | None = None

    def check(self) -> rk.Spec:
        return self.destination or rk.Spec((1,), "int32")

    def plan(self, result: rk.Spec, device: rk.Device) -> list[rk.Launch]:
        threads, words = 256, 1 if self.destination else 4
        file = Path(__file__).with_name("stream.cu")
        kernel = rk.Kernel(file, THREADS=threads, WORDS=words, COPIES=bool(self.destination))
        blocks = self.source.size // (16 * words * threads)
        return [rk.Launch(kernel, grid=blocks, params=dict(source=self.source, result=result))]


def random_bytes(count: int) -> torch.Tensor:
    return torch.randint(0, 256, (count,), dtype=torch.uint8, device="cuda")


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return random_bytes(L2_MULTIPLE * rk.device_info().l2_bytes)


def input_sets(make_inputs: Callable[[], Sequence[Any]], moved_bytes: int) -> list[Sequence[Any]]:
    """Enough sets that none is still in L2 when its turn comes again."""
    wanted = -(-_flush_buffer().numel() // max(moved_bytes, 1))
    return [make_inputs() for _ in range(min(wanted, MAX_INPUT_SETS))]


def time_us(
    functions: Sequence[Callable[..., Any]],
    sets: Sequence[Sequence[Any]],
    min_calls: int = MIN_CALLS_PER_GRAPH,
) -> list[Time]:
    """The median time of `function(*inputs)` for each function.

    Each is captured in a graph that goes through all sets. The graphs are replayed in turns, so
    that all see the same clocks, and L2 is flushed before each replay.
    """
    calls = len(sets) * -(-min_calls // len(sets))
    graphs = [_capture(function, sets, calls) for function in functions]
    slowest = max(_replay_us(graph) for graph, _ in graphs)
    rounds = min(max(int(ROUNDS_BUDGET_US / slowest), MIN_ROUNDS), MAX_ROUNDS)
    samples = [[_replay_us(graph) for graph, _ in graphs] for _ in range(rounds)]
    return [Time.of(us / calls for us in column) for column in zip(*samples, strict=True)]


def _capture(
    function: Callable[..., Any], sets: Sequence[Sequence[Any]], calls: int
) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
    """The graph, and a result per set, which is held so that results rotate too."""
    graph, results = torch.cuda.CUDAGraph(), [None] * len(sets)
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        function(*sets[0])
        graph.capture_begin()
        try:
            for call in range(calls):
                results[call % len(sets)] = function(*sets[call % len(sets)])
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph, results


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(2):  # long enough that the host has queued the replay before the clock starts
        Stream.call(_flush_buffer())
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)
