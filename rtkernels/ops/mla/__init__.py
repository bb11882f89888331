"""Multi-head latent attention (MLA), stated as `Problem`s of the attention kernels."""

from rtkernels.ops.mla.cache import concat_heads, write_mla_cache
from rtkernels.ops.mla.latent import mla_attention

__all__ = ["concat_heads", "mla_attention", "write_mla_cache"]
