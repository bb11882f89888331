"""Builds, at start-up, every kernel that a model can reach, so that no request waits for one."""

import functools
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk

TOKEN_STEP = 16  # above 4 of these, no tile's choice changes between its multiples
LONG_QUERY = 128  # attention treats all longer queries alike


def token_counts(most: int) -> list[int]:
    """The largest comes first, so that torch's allocator can reuse its memory for the others."""
    few = range(1, min(4 * TOKEN_STEP, most) + 1)
    return sorted({*few, *range(few.stop - 1, most, TOKEN_STEP), most}, reverse=True)


def query_hint(longest: int) -> int:
    """For `max_seqlen_q`. With few values, start-up can try them all."""
    return min(1 << (max(longest, 1) - 1).bit_length(), LONG_QUERY)


def batches(max_requests: int, max_tokens: int) -> Iterator[tuple[int, int, int]]:
    """Requests, tokens and the query hint, for batches that reach every attention kernel."""
    for requests in token_counts(min(max_requests, max_tokens)):
        yield requests, requests, 1
    for hint in (1 << power for power in range(1, LONG_QUERY.bit_length())):
        for requests in _doubling(1, min(max_requests, max_tokens)):
            most = max_tokens if hint == LONG_QUERY else min(requests * hint, max_tokens)
            for tokens in _doubling(min(requests + hint // 2, most), most):
                yield requests, tokens, hint


def _doubling(first: int, last: int) -> Iterator[int]:
    while first < last:
        yield first
        first *= 2
    yield last


class Rehearsal:
    """Calls to be made with their ops skipped. Of layers that are alike, it keeps the first."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._calls: dict[Hashable, Callable[[], None]] = {}

    def add(self, call: Callable[[], None], *traits: Any) -> None:
        """`traits` are what the call's kernels depend on: layers, tensors and options."""
        self._calls.setdefault((call.__code__, _signature(traits)), call)

    def add_by_tokens(self, call: Callable[[int], Any], most: int, *traits: Any) -> None:
        def sweep() -> None:
            for tokens in token_counts(most):
                call(tokens)

        self.add(sweep, call.__code__, most, *traits)

    def add_logprobs(self, most: int, vocabulary: int, dtype: torch.dtype) -> None:
        """For up to `most` rows of logits."""

        def run(rows: int) -> None:
            logits = self.empty(rows, vocabulary, dtype=dtype)
            for count in (0, *_doubling(1, vocabulary)) if rows == 1 else (1,):
                rk.token_logprobs(logits, self.empty(rows, dtype=torch.int32), top_k=count)

        self.add_by_tokens(run, most, vocabulary, dtype)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    @torch.inference_mode()
    def run(self, logger: logging.Logger, what: str) -> None:
        logger.info("rtkernels: building the kernels for %s", what)
        calls, self._calls, start = self._calls.values(), {}, time.monotonic()
        count = rk.precompile(lambda: [call() for call in calls])
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # our products may read weights before earlier work ends
            torch.cuda.empty_cache()
        logger.info("rtkernels: %d kernels are ready after %.1f s", count, time.monotonic() - start)


@functools.singledispatch
def _signature(value: Any) -> Hashable:
    if hasattr(value, "__dataclass_fields__"):
        fields = [getattr(value, name) for name in value.__dataclass_fields__]
        return type(value).__name__, _signature(fields)
    return value


@_signature.register
def _(value: Tensor) -> Hashable:
    return value.shape, value.stride(), value.dtype


@_signature.register
def _(value: list | tuple | dict) -> Hashable:  # type: ignore[type-arg]
    return tuple(map(_signature, value.items() if isinstance(value, dict) else value))
