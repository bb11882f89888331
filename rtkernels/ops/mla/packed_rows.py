"""The engines' FP8 cache for MLA: rows of bytes, as attention/packed_rows.cuh describes them."""

from typing import NamedTuple

from rtkernels.ops.attention import Operand, as_one_head
from rtkernels.ops.common.formats import FP8_ROW, Quantized
from rtkernels.ops.common.tiling import VECTOR_BYTES
from rtkernels.runtime import DType, Spec

LATENT_DIM, GROUP = 512, 128
GROUPS = LATENT_DIM // GROUP
ROTARY_START = LATENT_DIM + GROUPS * DType.float32.itemsize
PE_STEP = VECTOR_BYTES // 2


class PackedRows(NamedTuple):
    cache: Spec
    dtype: DType  # of the rotary parts
    pe_dim: int

    @staticmethod
    def of(cache: Operand, dtype: DType, latent_dim: int, pe_dim: int) -> "PackedRows | None":
        """None unless the cache is an array of bytes."""
        if not isinstance(cache, Spec) or cache.dtype != DType.uint8:
            return None
        if latent_dim != LATENT_DIM or pe_dim % PE_STEP or dtype.itemsize != 2:
            raise ValueError(
                f"cache has packed rows, for {latent_dim} + {pe_dim} channels of {dtype}; expected"
                f" {LATENT_DIM} + a multiple of {PE_STEP}, of float16 or bfloat16"
            )
        cache.require(shape=(..., "pages", "page_size", ROTARY_START + 2 * pe_dim))
        return PackedRows(cache, dtype, pe_dim)

    def stand_in(self) -> Spec:
        """A joined cache of the same pages, to check a call on."""
        return Spec((*self.cache.shape[:-1], LATENT_DIM + self.pe_dim), self.dtype, name="cache")

    def rotary(self) -> Spec:
        return as_one_head(self._as(self.dtype), ROTARY_START // 2)

    def latents(self) -> Spec:
        """As the attention kernels take them: from the codes on, and as wide as they widen to."""
        return as_one_head(self._as(self.dtype), 0, LATENT_DIM)

    def groups(self) -> Quantized:
        """The latents as a KV cache, with a head for each group."""
        floats = self._as(DType.float32)
        *pages, _ = floats.shape
        codes = self.cache.view((*pages, GROUPS, GROUP), (*self.cache.strides[:-1], GROUP, 1))
        scales = floats.view((*pages, GROUPS, 1), (*floats.strides, 1), LATENT_DIM // 4)
        return Quantized(codes, scales, FP8_ROW)

    def _as(self, dtype: DType) -> Spec:
        if self.cache.strides[-1] != 1 or self.cache.row_alignment != VECTOR_BYTES:
            raise ValueError("cache has packed rows; expected them dense, and aligned to 16 bytes")
        return self.cache.bytes_as(dtype)
