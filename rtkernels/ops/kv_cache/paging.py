"""Positions, slots and lengths in a paged cache, computed on the device."""

from collections.abc import Iterator

from rtkernels.ops.common.offsets import offsets
from rtkernels.ops.common.ranges import MAX_INT32, check_range
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.runtime import INDICES, A, Array, Device, DType, Kernel, Launch, Op, Spec
from rtkernels.runtime.index_check import IndexRange, offsets_range

THREADS = 128


def token_positions(
    seq_lens: A, *, cu_seqlens_q: Array | None = None, num_tokens: int | None = None
) -> tuple[A, A]:
    """Each token's request and its position in it, for `rope` and `kv_slots`.

    This step's tokens are the last of their request, as in `paged_attention`.

    Args:
        seq_lens: `[batch]`: each request's tokens, this step's included.
        cu_seqlens_q: `[batch + 1]`, where each request's tokens start. None is one token each.
        num_tokens: With `cu_seqlens_q`, the length of the results. It may include padding.

    Returns:
        Requests and positions, each `[num_tokens]` int32. Both are -1 for padding, and for a token
        that its request is too short to have: a length of 0 leaves a decode row idle.

    Example:
        >>> seq_lens, starts = xp.asarray([2, 8]), xp.asarray([0, 2, 3])
        >>> requests, positions = rk.token_positions(seq_lens, cu_seqlens_q=starts, num_tokens=4)
        >>> requests.tolist(), positions.tolist()
        ([0, 0, 1, -1], [0, 1, 7, -1])
    """
    return TokenPositions.call(seq_lens, cu_seqlens_q, num_tokens)


def kv_slots(
    block_table: A,
    requests: Array,
    positions: Array,
    *,
    page_size: int,
    page_indptr: Array | None = None,
) -> A:
    """Each token's slot in a paged cache, for `write_kv_cache` and `gather_kv_cache`.

    Args:
        block_table: `[batch, width]`: each request's pages in order.
        requests: `[tokens]`, as from `token_positions`.
        positions: `[tokens]`, likewise.
        page_size: Tokens per page.
        page_indptr: `[batch + 1]`, where each request's pages start in a flat `block_table`.

    Returns:
        `[tokens]`, in the table's dtype: `page * page_size + position % page_size`. It is -1 where
        the request, position or page is negative, the table has no such entry, or it does not fit.

    Example:
        >>> table, requests = xp.asarray([[5, 2]]), xp.asarray([0, 0, -1])
        >>> rk.kv_slots(table, requests, xp.asarray([1, 17, -1]), page_size=16).tolist()
        [81, 33, -1]
    """
    return KvSlots.call(block_table, requests, positions, page_size, page_indptr)


def paged_seq_lens(page_indptr: A, last_page_len: Array, *, page_size: int) -> A:
    """`seq_lens` for `paged_attention`, from a flat page table and the fill of each last page.

    Args:
        page_indptr: `[batch + 1]`, where each request's pages start.
        last_page_len: `[batch]`, from 1 to `page_size`. It is not read for a request without pages.
        page_size: Tokens per page.

    Returns:
        `[batch]`, int32.

    Example:
        >>> rk.paged_seq_lens(xp.asarray([0, 3, 3]), xp.asarray([4, 0]), page_size=16).tolist()
        [36, 0]
    """
    return PagedSeqLens.call(page_indptr, last_page_len, page_size)


class TokenPositions(Op):
    seq_lens: Spec
    cu_seqlens_q: Spec | None
    num_tokens: int | None

    def check(self) -> tuple[Spec, Spec]:
        (tokens,) = (batch,) = self.seq_lens.require(INDICES, ("batch",)).shape
        if (self.cu_seqlens_q is None) != (self.num_tokens is None):
            raise ValueError(
                "only one of cu_seqlens_q and num_tokens is given; expected both or none"
            )
        if self.cu_seqlens_q is not None and self.num_tokens is not None:
            self.cu_seqlens_q.require(INDICES, (batch + 1,))
            tokens = self.num_tokens
            check_range("num_tokens", tokens, 0, MAX_INT32)
        return Spec((tokens,), DType.int32), Spec((tokens,), DType.int32)

    def index_ranges(self) -> Iterator[IndexRange]:
        yield self.seq_lens, 0, MAX_INT32
        yield from offsets_range(self.cu_seqlens_q, self.num_tokens)

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        requests, positions = results
        params = dict(
            seq_lens=self.seq_lens,
            cu_seqlens_q=offsets(self.cu_seqlens_q, requests.size),
            requests=requests,
            positions=positions,
            num_requests=self.seq_lens.size,
            num_tokens=requests.size,
        )
        kernel = Kernel("kv_cache/token_positions.cu", THREADS=THREADS)
        yield Launch(kernel, grid=ceil_div(requests.size, THREADS), params=params)


class KvSlots(Op):
    block_table: Spec
    requests: Spec
    positions: Spec
    page_size: int
    page_indptr: Spec | None

    def check(self) -> Spec:
        check_range("page_size", self.page_size, 1, MAX_INT32)
        if self.page_indptr is None:
            self.block_table.require(INDICES, ("batch", "width"))
        else:
            self.block_table.require(INDICES, ("pages",))
            self.page_indptr.require(INDICES, ("batch + 1",))
        tokens = self.requests.require(INDICES, ("tokens",)).shape
        self.positions.require(INDICES, tokens)
        return Spec(tokens, self.block_table.dtype)

    @property
    def _batch(self) -> int:
        return self.page_indptr.size - 1 if self.page_indptr else self.block_table.shape[0]

    def index_ranges(self) -> Iterator[IndexRange]:
        width = self.block_table.shape[-1]
        yield self.requests, None, self._batch - 1
        yield self.positions, None, width * self.page_size - 1
        yield from offsets_range(self.page_indptr, width)

    def plan(self, slots: Spec, device: Device) -> Iterator[Launch]:
        params = dict(
            block_table=self.block_table,
            entries=offsets(self.page_indptr, self.block_table.shape[-1]),
            requests=self.requests,
            positions=self.positions,
            slots=slots,
            num_requests=self._batch,
            num_tokens=slots.size,
            page_size=self.page_size,
        )
        kernel = Kernel("kv_cache/kv_slots.cu", THREADS=THREADS, Index=self.block_table.dtype)
        yield Launch(kernel, grid=ceil_div(slots.size, THREADS), params=params)


class PagedSeqLens(Op):
    page_indptr: Spec
    last_page_len: Spec
    page_size: int

    def check(self) -> Spec:
        check_range("page_size", self.page_size, 1, MAX_INT32)
        (batch,) = self.last_page_len.require(INDICES, ("batch",)).shape
        self.page_indptr.require(INDICES, (batch + 1,))
        return Spec((batch,), DType.int32)

    def index_ranges(self) -> Iterator[tuple[Spec, int, int]]:
        yield self.last_page_len, 0, self.page_size

    def plan(self, seq_lens: Spec, device: Device) -> Iterator[Launch]:
        params = dict(
            page_indptr=self.page_indptr,
            last_page_len=self.last_page_len,
            seq_lens=seq_lens,
            num_requests=seq_lens.size,
            page_size=self.page_size,
        )
        kernel = Kernel("kv_cache/paged_seq_lens.cu", THREADS=THREADS)
        yield Launch(kernel, grid=ceil_div(seq_lens.size, THREADS), params=params)
