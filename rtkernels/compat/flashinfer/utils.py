"""What callers ask about the GPU, and helpers that run on the host."""

import dataclasses
import enum
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import FP8_FORMATS, as_dtype, offsets_of
from rtkernels.compat.flashinfer._layouts import SHUFFLE_WAYS, shuffle_block
from rtkernels.compat.flashinfer._scores import alibi_slopes

PosEncodingMode = enum.Enum("PosEncodingMode", "NONE ROPE_LLAMA ALIBI", start=0)
MaskMode = enum.Enum("MaskMode", "NON_CAUSAL CAUSAL CUSTOM MULTIITEMSCORING", start=0)
TensorLayout = enum.Enum("TensorLayout", "NHD HND", start=0)

canonicalize_torch_dtype = as_dtype
get_shuffle_block_size = shuffle_block


@dataclasses.dataclass(eq=False)
class FP4Tensor:
    """NVFP4 codes, whose scales start at a row of tiles of 128 x 4."""

    data: Tensor
    scale: Tensor
    scale_start_index: int = 0
    original_shape: tuple[int, ...] | None = None
    dtype = "nvfp4"

    def __post_init__(self) -> None:
        first, rows = self.scale_start_index, self.scale.shape[0]
        if rows % 128 or not 0 <= first <= rows - self.data.shape[0]:
            raise ValueError(
                f"scale has {rows} rows; expected a multiple of 128 that holds"
                f" {self.data.shape[0]} from row {first} on"
            )


def get_compute_capability(device: Any = None) -> tuple[int, int]:
    """The GPU's own. The probes of single architectures tell the truth too."""
    return divmod(_fact("capability", device), 10)


def is_sm90a_supported(device: Any = None) -> bool:
    return get_compute_capability(device)[0] == 9


def is_sm100a_supported(device: Any = None) -> bool:
    return get_compute_capability(device)[0] == 10


def is_sm110a_supported(device: Any = None) -> bool:
    return get_compute_capability(device)[0] == 11


def is_sm120a_supported(device: Any = None) -> bool:
    return get_compute_capability(device) == (12, 0)


def is_sm121a_supported(device: Any = None) -> bool:
    return get_compute_capability(device) == (12, 1)


def device_support_pdl(device: Any = None) -> bool:
    return get_compute_capability(device)[0] >= 9


def get_device_sm_count(device: Any = None) -> int:
    return _fact("multiprocessors", device)


@torch.compiler.assume_constant_result
def _fact(name: str, device: Any) -> int:
    return getattr(rk.device_info(device if device is None else torch.device(device).index), name)


def _takes_any(*problem: Any, **options: Any) -> bool:
    """Every backend takes every problem, since the kernels are the same."""
    return True


is_fa3_backend_supported = is_cutlass_backend_supported = _takes_any
is_fa3_prefill_head_dim_supported = _takes_any


def determine_attention_backend(device: Any, *problem: Any, **options: Any) -> str:
    return "fa3" if is_sm90a_supported(device) else "fa2"


determine_mla_backend = determine_attention_backend


def determine_gemm_backend(device: Any) -> str:
    return "sm90" if is_sm90a_supported(device) else "sm80"


def get_trtllm_gen_multi_ctas_kv_counter_bytes(
    batch_size: int, num_qo_heads: int, sm_count: int
) -> int:
    """0, since that buffer is never touched."""
    return 0


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def next_positive_power_of_2(x: int) -> int:
    """The least power of two that is not below `x`, and at least 1."""
    return 1 << (max(x, 1) - 1).bit_length()


def calculate_tile_tokens_dim(num_tokens: int, num_experts: int, top_k: int) -> int:
    """An expert's even share of the choices, as a power of two from 8 to 64."""
    return min(max(next_positive_power_of_2(num_tokens * top_k // num_experts), 8), 64)


def is_float8(x: Tensor) -> bool:
    return x.dtype in FP8_FORMATS


def get_indptr(x: Tensor) -> Tensor:
    """Where segments of these lengths start, and where the last ends."""
    return offsets_of(x.long())


def get_alibi_slopes(n_heads: int) -> Tensor:
    return alibi_slopes(n_heads, torch.device("cpu")).clone()


def get_shuffle_matrix_a_row_indices(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """The row that `shuffle_matrix_a` puts in each place."""
    block, rows = shuffle_block(epilogue_tile_m), input_tensor.shape[0]
    if input_tensor.ndim != 2 or rows % block:
        raise ValueError(
            f"input_tensor has shape {list(input_tensor.shape)};"
            f" expected a matrix with a multiple of {block} rows"
        )
    return torch.arange(rows).view(-1, 8, SHUFFLE_WAYS[block]).mT.flatten()


def get_shuffle_matrix_sf_a_row_indices(
    input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> Tensor:
    """Scales are shuffled as their rows are."""
    return get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m)
