"""Block-sparse attention, and the compressor and indexers of sparse models."""

from rtkernels.ops.sparse.block_indexer import indexer_select_blocks
from rtkernels.ops.sparse.blocks import sparse_attention
from rtkernels.ops.sparse.compressor import compress_kv
from rtkernels.ops.sparse.indexer import indexer_select

__all__ = ["compress_kv", "indexer_select", "indexer_select_blocks", "sparse_attention"]
