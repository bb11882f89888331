"""Block-sparse attention, and the indexer of DeepSeek's sparse attention."""

from rtkernels.ops.sparse.blocks import sparse_attention
from rtkernels.ops.sparse.indexer import indexer_select

__all__ = ["indexer_select", "sparse_attention"]
