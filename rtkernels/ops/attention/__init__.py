"""Attention over dense, ragged and paged keys.

`functions` has the public calls and `declarations` their checks. Both ops become one `Problem`,
which `dispatch` gives to the `portable` or the Hopper kernel.
"""

from rtkernels.ops.attention.functions import attention, paged_attention
from rtkernels.ops.attention.hooks import Hook
from rtkernels.ops.attention.merge import merge_states

__all__ = ["Hook", "attention", "merge_states", "paged_attention"]
