"""Which entries of a block table a call reads, for `RTKERNELS_CHECK=1`."""

from typing import NamedTuple

from rtkernels.ops.attention.options import MAX_LENGTH, Options
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.runtime import Array, Spec
from rtkernels.runtime.index_check import Read


class PageUse(NamedTuple):
    options: Options
    block_table: Spec
    seq_lens: Spec
    page_indptr: Spec | None
    page_size: int
    key_tokens: int

    def capacities(self, read: Read) -> Array:
        """How many tokens each request's entries have room for."""
        entries = self.block_table.shape[-1]
        if self.page_indptr is not None:
            starts = read(self.page_indptr)
            entries = starts[1:] - starts[:-1]
        return (entries * self.page_size + 1) * self.key_tokens - 1

    def entries(self, read: Read) -> Array:
        """True where a page has a key that some query's window reaches."""
        import numpy as np  # here, to keep the package quick to import

        options, lengths = self.options, read(self.seq_lens) // self.key_tokens
        if options.cu_seqlens_q is None:
            queries = np.full_like(lengths, options.q.shape[1] if len(options.q.shape) == 4 else 1)
        else:
            queries = np.diff(read(options.cu_seqlens_q))
        left, _ = options.window or (None, None)
        if isinstance(left, Spec):
            left = read(left).item() % 2**64
        first_keys = lengths - queries - (MAX_LENGTH if left is None else min(left, MAX_LENGTH))
        is_used = np.zeros(self.block_table.shape, bool)
        rows = np.split(is_used, read(self.page_indptr))[1:] if self.page_indptr else is_used
        for request in queries.nonzero()[0]:
            first = max(first_keys[request], 0) // self.page_size
            rows[request][..., first : ceil_div(lengths[request], self.page_size)] = True
        return is_used
