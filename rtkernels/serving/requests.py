"""Making a batch, and putting requests into it."""

from collections.abc import Iterator

from rtkernels.ops.common.ranges import MAX_INT32
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.runtime import INDICES, A, Array, Device, Launch, Op, Spec
from rtkernels.serving import state
from rtkernels.serving.state import THREADS, Batch, check_count

MAX_FILL_BLOCKS = 1024


def new_batch(
    pages: A, *, slots: int, max_len: int, page_size: int, max_drafts: int = 0
) -> Batch[A]:
    """A `Batch` with no requests, in the framework and on the device of `pages`.

    Args:
        pages: `[pages]`, int32 or int64: the distinct pages of the cache that it may give out,
            usually all of them. Together they hold fewer than 2**31 tokens.
        slots: The most requests at a time, waiting ones included. Up to 4096.
        max_len: The most tokens of a request, prompt included. Up to 2**24.
        page_size: Tokens per page.
        max_drafts: The most drafts that a request has in one step. Up to 255.

    Example:
        >>> batch = rk.serving.new_batch(xp.arange(64), slots=4, max_len=256, page_size=16)
        >>> batch.status.tolist()
        [0, 0, 0, 0]
    """
    return state.as_batch(NewBatch.call(pages, slots, max_len, page_size, max_drafts), page_size)


def add_requests(
    batch: Batch[A],
    prompts: Array,
    *,
    slots: int | Array,
    ids: int | Array,
    max_new_tokens: int | Array,
    cu_seqlens: Array | None = None,
) -> Batch[A]:
    """Put prompts into slots, in place of what was there. An empty prompt just empties its slot.

    Call it between steps. `slots`, `ids` and `max_new_tokens` are each an int or an array with one
    value per prompt. Arrays are int32 or int64.

    Args:
        batch: Updated in place.
        prompts: `[tokens]`, one after another. One that leaves no room for an answer, in its slot
            or in the whole cache, ends at once as `Status.REFUSED`.
        slots: Distinct slots. In an array, a negative entry skips its prompt.
        ids: A number for each request, from 0 to 2**31 - 1, by which `TokenReader` reports it.
            Lower ones get pages and rows first, so counting up serves requests as they arrived.
        max_new_tokens: The longest answer.
        cu_seqlens: `[prompts + 1]`, where each prompt starts. None is one prompt.

    Returns:
        `batch`.

    Example:
        >>> batch = rk.serving.new_batch(xp.arange(8), slots=2, max_len=4, page_size=2)
        >>> prompt = xp.asarray([7, 8])
        >>> batch = rk.serving.add_requests(batch, prompt, slots=1, ids=0, max_new_tokens=9)
        >>> batch.tokens.tolist(), batch.max_lens.tolist()
        ([[-1, -1, -1, -1], [7, 8, -1, -1]], [0, 4])
    """
    arrays = AddRequests.call(batch, prompts, slots, ids, max_new_tokens, cu_seqlens)
    return state.as_batch(arrays, batch.page_size)


class NewBatch(Op):
    pages: Spec
    slots: int
    max_len: int
    page_size: int
    max_drafts: int

    _makes_constants = True

    def check(self) -> tuple[Spec, ...]:
        (pages,) = self.pages.require(INDICES, ("pages",)).shape
        sizes = self.slots, self.max_len, self.max_drafts, pages, self.page_size
        return state.new_arrays(state.batch_shapes(*sizes))

    def index_ranges(self) -> Iterator[tuple[Spec, int, int]]:
        yield self.pages, 0, MAX_INT32 // self.page_size - 1

    def plan(self, arrays: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        blocks = min(ceil_div(max(array.size for array in arrays), THREADS), MAX_FILL_BLOCKS)
        batch = state.as_batch(arrays, self.page_size)
        yield state.launch("new_batch", blocks, batch=batch, pages=self.pages)


class AddRequests(Op):
    batch: Batch
    prompts: Spec
    slots: Spec | int
    ids: Spec | int
    max_new_tokens: Spec | int
    cu_seqlens: Spec | None

    def check(self) -> tuple[Spec, ...]:
        arrays = state.check_batch(self.batch)
        (tokens,) = self.prompts.require(INDICES, ("tokens",)).shape
        check_count("the length of prompts", tokens, 0, MAX_INT32)
        if self.cu_seqlens is not None:
            (entries,) = self.cu_seqlens.require(INDICES, ("prompts + 1",)).shape
            check_count("the length of cu_seqlens", entries, 1, MAX_INT32)
        for name, value, most in self._per_prompt():
            if isinstance(value, Spec) and value.require(INDICES).ndim:
                value.require(shape=(self._count,))
            elif name != "max_new_tokens" and self._count > 1:
                raise ValueError(f"{name} is one value; expected one for each of {self._count}")
            elif not isinstance(value, Spec):
                check_count(name, value, 0, most)
        return arrays

    @property
    def _count(self) -> int:
        return 1 if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def _per_prompt(self) -> Iterator[tuple[str, Spec | int, int]]:
        """Each such option, with its greatest value."""
        yield "slots", self.slots, self.batch.tokens.shape[0] - 1
        yield "ids", self.ids, MAX_INT32
        yield "max_new_tokens", self.max_new_tokens, MAX_INT32

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        for _, value, most in self._per_prompt():
            if isinstance(value, Spec):
                yield value, None, most
        if self.cu_seqlens is not None:
            yield self.cu_seqlens, 0, self.prompts.size

    def plan(self, arrays: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        yield state.launch("add_requests", self._count, **vars(self), num_tokens=self.prompts.size)
