"""The paged KV cache: its slots, writes and reads."""

from rtkernels.ops.kv_cache.access import WriteKvCache, gather_kv_cache, write_kv_cache
from rtkernels.ops.kv_cache.paging import kv_slots, paged_seq_lens, token_positions

__all__ = [
    "WriteKvCache",
    "gather_kv_cache",
    "kv_slots",
    "paged_seq_lens",
    "token_positions",
    "write_kv_cache",
]
