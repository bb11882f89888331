"""Rotary position embedding (RoPE), alone and fused with its neighbours."""

from rtkernels.ops.rope.fused import qk_norm_rope
from rtkernels.ops.rope.parameters import rope_frequencies, rope_magnitude
from rtkernels.ops.rope.projection import project_qkv
from rtkernels.ops.rope.rotate import rope

__all__ = ["project_qkv", "qk_norm_rope", "rope", "rope_frequencies", "rope_magnitude"]
