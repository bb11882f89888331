"""The largest values of each row, and their log-probabilities."""

from collections.abc import Iterator
from typing import Any

from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2, round_up, vector_size
from rtkernels.ops.sampling.chunks import ChunkedRows, Input, check_rows
from rtkernels.runtime import FLOATS, INDICES, A, Array, Device, DType, Kernel, Launch, Op, Spec

MAX_WIDTH = 2**24


def top_k(x: A, k: int, *, sorted: bool = True) -> tuple[A, A]:
    """Exactly the `k` largest values of each row, and their columns.

    Of equal values the earlier comes first, and is the one kept at the cut. NaN counts as -inf,
    and is returned so.

    Args:
        x: `[batch, width]`; float16, bfloat16 or float32. Up to 16,777,216 columns.
        k: 0 to `width`.
        sorted: The largest comes first. False is quicker, and keeps the order of the columns.

    Returns:
        The values, `[batch, k]` in the dtype of `x`, and their int32 columns.

    Example:
        >>> rk.top_k(xp.asarray([[2.0, 1.0, 5.0, 2.0]], "float32"), 2)
        (array([[5., 2.]], dtype=float32), array([[2, 0]], dtype=int32))
    """
    return TopK.call(x, k, sorted)


def token_logprobs(logits: A, tokens: Array, *, top_k: int = 0) -> tuple[A, A, A]:
    """The natural log of the probability of a chosen token of each row, and of its likeliest.

    For those after temperature and filters, pass the result of `filter_logits`. A token that is
    impossible or out of range gives -inf.

    Args:
        logits: `[batch, vocabulary]`; float16, bfloat16 or float32. Up to 2,097,152 tokens.
        tokens: `[batch]`, int32 or int64.
        top_k: How many of the likeliest tokens to give, in the order of `top_k`.

    Returns:
        float32 `[batch]` for `tokens`, float32 `[batch, top_k]` for the likeliest, and their int32
        ids, `[batch, top_k]`.

    Example:
        >>> logits = xp.log(xp.asarray([[0.1, 0.6, 0.3]], "float32"))
        >>> chosen, top, ids = rk.token_logprobs(logits, xp.asarray([0]), top_k=2)
        >>> xp.exp(chosen).round(2), xp.exp(top).round(2), ids.tolist()
        (array([0.1], dtype=float32), array([[0.6, 0.3]], dtype=float32), [[1, 2]])
    """
    return TokenLogprobs.call(logits, tokens, top_k)


class TopK(Op):
    x: Spec
    k: int
    sorted: bool

    def check(self) -> tuple[Spec, Spec]:
        batch, width = self.x.require(FLOATS, ("batch", "width")).shape
        if width > MAX_WIDTH:
            raise ValueError(f"x has rows of {width} values; the limit is {MAX_WIDTH}")
        _check_count("k", self.k, width)
        return Spec((batch, self.k), self.x.dtype), Spec((batch, self.k), DType.int32)

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        values, indices = results
        final = dict(entries=None, values=values, indices=indices)
        if not self.sorted or self.k == 1:
            yield from _select(self.x, self.k, final)
            return
        entries = Spec(values.shape, DType.int64)
        yield from _select(self.x, self.k, _into(entries))
        yield from _sort(entries, values.dtype, final)


class TokenLogprobs(Op):
    logits: Spec
    tokens: Spec
    top_k: int

    def check(self) -> tuple[Spec, Spec, Spec]:
        batch, vocabulary = check_rows(self.logits, "batch")
        self.tokens.require(INDICES, (batch,))
        _check_count("top_k", self.top_k, vocabulary)
        top = (batch, self.top_k)
        return Spec((batch,), DType.float32), Spec(top, DType.float32), Spec(top, DType.int32)

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int | None]]:
        yield self.tokens, None, self.logits.shape[1] - 1

    def plan(self, results: tuple[Spec, Spec, Spec], device: Device) -> Iterator[Launch]:
        logprobs, top_logprobs, top_tokens = results
        if self.top_k:
            top_logits = Spec(top_tokens.shape, self.logits.dtype)
            yield from TopK(self.logits, self.top_k, True).plan((top_logits, top_tokens), device)
        chunked = ChunkedRows(self.logits, Input.logits, 1.0)
        yield chunked.summarize()
        params = dict(
            summaries=chunked.summaries,
            tokens=self.tokens,
            top_tokens=top_tokens,
            logprobs=logprobs,
            top_logprobs=top_logprobs,
            top_k=self.top_k,
        )
        yield chunked.per_row("sampling/token_logprobs.cu", params)


def _check_count(name: str, k: int, width: int) -> None:
    if not 0 <= k <= width:
        raise ValueError(f"{name} is {k}; expected 0 to {width}, the length of a row")


RUN = 8  # as in sampling/run.cuh
TOPS_THREADS = 256
SELECT_THREADS = (128, 1024)
SHORT_LIST = 2048
MAX_UNGROUPED_WIDTH = 16384  # where groups break even on an H200
SORT_THREADS, SORT_TILE = 256, 512  # the best of 256 to 2048 on an H200, by 2%
MERGE_THREADS = 256


def choose_group_shift(width: int, k: int) -> int | None:
    """The log2 of the runs in a group with which a block has the fewest values to go through.

    None if it does better without groups.
    """

    def values(shift: int) -> int:
        return width // (RUN << shift) + k * (RUN << shift)

    shift = min(range(WARP_SIZE.bit_length()), key=values)
    return shift if width > MAX_UNGROUPED_WIDTH and values(shift) < width else None


def _into(entries: Spec) -> dict[str, Any]:
    """The `Ranking` (sampling/ranking.cuh) of a step that is not the last."""
    return dict(entries=entries, values=None, indices=None)


def _select(x: Spec, k: int, out: dict[str, Any]) -> Iterator[Launch]:
    batch, width = x.shape
    constants: dict[str, Any] = dict(T=x.dtype, VECTOR=vector_size(width, x))
    shift = choose_group_shift(width, k)
    params = dict(x=x, tops=None, width=width, group_shift=shift or 0)
    runs = ceil_div(width, RUN)
    if shift is not None:
        padded_runs = round_up(runs, TOPS_THREADS)
        params["tops"] = Spec((batch, padded_runs >> shift), DType.float32)
        kernel = Kernel("sampling/group_tops.cu", THREADS=TOPS_THREADS, **constants)
        yield Launch(kernel, grid=batch * padded_runs // TOPS_THREADS, params=params)
        runs = max((runs >> shift) // RUN, k << shift)
    threads = min(max(next_power_of_2(runs), SELECT_THREADS[0]), SELECT_THREADS[1])
    kernel = Kernel(
        "sampling/select_top.cu",
        THREADS=threads,
        HAS_TOPS=shift is not None,
        SHORT_LIST=SHORT_LIST,
        **constants,
    )
    lists = Spec((batch, 2, k), DType.int32) if k > SHORT_LIST else None
    yield Launch(kernel, grid=batch, params=dict(params, lists=lists, out=out, k=k))


def _sort(entries: Spec, dtype: DType, final: dict[str, Any]) -> Iterator[Launch]:
    """Sorts tiles in place, and then merges back and forth between two arrays."""
    batch, k = entries.shape
    length, spare = SORT_TILE, Spec(entries.shape, entries.dtype)
    yield Launch(
        Kernel("sampling/sort_tiles.cu", THREADS=SORT_THREADS, TILE=SORT_TILE, T=dtype),
        grid=batch * ceil_div(k, SORT_TILE),
        params=dict(entries=entries, out=final if length >= k else _into(entries), k=k),
    )
    while length < k:
        out = final if 2 * length >= k else _into(spare)
        yield Launch(
            Kernel("sampling/merge_sorted.cu", THREADS=MERGE_THREADS, T=dtype),
            grid=batch * ceil_div(k, MERGE_THREADS),
            params=dict(entries=entries, out=out, k=k, length=length),
        )
        length, entries, spare = 2 * length, spare, entries
