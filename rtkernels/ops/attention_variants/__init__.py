"""Latent, shared-prefix and sparse attention, each stated as `Problem`s of the attention core."""

from rtkernels.ops.attention_variants.cascade import cascade_attention
from rtkernels.ops.attention_variants.indexer import indexer_select
from rtkernels.ops.attention_variants.mla import mla_attention
from rtkernels.ops.attention_variants.mla_cache import concat_heads, write_mla_cache
from rtkernels.ops.attention_variants.sparse import sparse_attention

__all__ = [
    "cascade_attention",
    "concat_heads",
    "indexer_select",
    "mla_attention",
    "sparse_attention",
    "write_mla_cache",
]
