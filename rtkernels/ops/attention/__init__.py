"""Attention over dense, ragged and paged keys.

`functions` has the public calls and `declarations` their checks. Both ops become one `Problem`,
which `dispatch` gives to the best kernel that takes it.
"""

from rtkernels.ops.attention import dispatch, portable
from rtkernels.ops.attention.calls import as_one_head, cache_as_one_head, declare, without_channels
from rtkernels.ops.attention.cascade import cascade_attention
from rtkernels.ops.attention.declarations import Attention, PagedAttention
from rtkernels.ops.attention.functions import attention, paged_attention
from rtkernels.ops.attention.hooks import Hook
from rtkernels.ops.attention.keywords import MaskKeywords, SoftmaxKeywords
from rtkernels.ops.attention.masks import pack_bits
from rtkernels.ops.attention.merge import merge_states
from rtkernels.ops.attention.operands import Operand, check_operand
from rtkernels.ops.attention.options import MAX_COMPRESS_RATIO, MAX_HEAD_DIM, MAX_LENGTH, Results
from rtkernels.ops.attention.problem import Keys, Problem, Spans
from rtkernels.ops.attention.splits import NO_SPLITS, Splits
from rtkernels.ops.attention.tiles import tiles_for

__all__ = [
    "MAX_COMPRESS_RATIO",
    "MAX_HEAD_DIM",
    "MAX_LENGTH",
    "NO_SPLITS",
    "Attention",
    "Hook",
    "Keys",
    "MaskKeywords",
    "Operand",
    "PagedAttention",
    "Problem",
    "Results",
    "SoftmaxKeywords",
    "Spans",
    "Splits",
    "as_one_head",
    "attention",
    "cache_as_one_head",
    "cascade_attention",
    "check_operand",
    "declare",
    "dispatch",
    "merge_states",
    "pack_bits",
    "paged_attention",
    "portable",
    "tiles_for",
    "without_channels",
]
