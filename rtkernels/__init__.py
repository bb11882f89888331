"""The GPU kernels of an LLM inference engine, for CuPy, PyTorch and JAX arrays.

The public API is the names in `__all__`, those in the `__all__` of the modules among them, and
`rtkernels.compat`. Everything else in the subpackages is private.
"""

from rtkernels import comm, frameworks, serving, transformers
from rtkernels.backends import device_info
from rtkernels.ops.activation import activation, gated_activation, scaled_add
from rtkernels.ops.attention import (
    Hook,
    attention,
    cascade_attention,
    merge_states,
    pack_bits,
    paged_attention,
)
from rtkernels.ops.common.formats import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    INT4_GROUP,
    INT8_ROW,
    LOSSLESS,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
    Quantized,
)
from rtkernels.ops.hyper import (
    hyper_connection,
    hyper_gate,
    hyper_head,
    hyper_mix,
    hyper_mix_rmsnorm,
)
from rtkernels.ops.kv_cache import (
    gather_kv_cache,
    kv_slots,
    paged_seq_lens,
    token_positions,
    write_kv_cache,
)
from rtkernels.ops.linear import (
    batched_linear,
    gather_rows,
    import_weight,
    linear,
    prepare_weight,
    scatter_rows,
)
from rtkernels.ops.lora import add_lora
from rtkernels.ops.mla import concat_heads, mla_attention, write_mla_cache
from rtkernels.ops.moe import (
    fused_moe,
    grouped_linear,
    moe_combine,
    moe_route,
    moe_sort,
    router_logits,
)
from rtkernels.ops.norm import (
    add_layernorm,
    add_rmsnorm,
    gated_norm,
    l2_normalize,
    layernorm,
    rmsnorm,
)
from rtkernels.ops.quant import dequantize, hadamard_transform, quantize, swizzle_scales
from rtkernels.ops.recurrent import (
    causal_conv1d,
    gated_delta_gates,
    gated_delta_rule,
    linear_attention,
    mamba2_scan,
    split_gated_projection,
)
from rtkernels.ops.rope import project_qkv, qk_norm_rope, rope, rope_frequencies, rope_magnitude
from rtkernels.ops.sampling import (
    apply_penalties,
    apply_token_bitmask,
    filter_logits,
    filter_probs,
    sample,
    softmax,
    token_logprobs,
    top_k,
)
from rtkernels.ops.sparse import (
    compress_kv,
    indexer_select,
    indexer_select_blocks,
    sparse_attention,
)
from rtkernels.ops.speculative import (
    build_draft_tree,
    verify_draft,
    verify_draft_candidates,
    verify_draft_tree,
)
from rtkernels.runtime import Device, DType, Feature, Kernel, Launch, Op, Spec
from rtkernels.runtime.autotune import autotune
from rtkernels.runtime.dispatch import use_frameworks as _use_frameworks
from rtkernels.runtime.errors import CompileError, DeviceError
from rtkernels.runtime.imports import when_imported as _when_imported
from rtkernels.runtime.recording import precompile
from rtkernels.runtime.tree import Bundle as _Bundle

__version__ = "0.1.0"

__all__ = [
    "FP8_BLOCK",
    "FP8_GROUP",
    "FP8_ROW",
    "FP8_TENSOR",
    "INT4_GROUP",
    "INT8_ROW",
    "LOSSLESS",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "CompileError",
    "DType",
    "Device",
    "DeviceError",
    "Feature",
    "Format",
    "Hook",
    "Kernel",
    "Launch",
    "Op",
    "Quantized",
    "Spec",
    "activation",
    "add_layernorm",
    "add_lora",
    "add_rmsnorm",
    "apply_penalties",
    "apply_token_bitmask",
    "attention",
    "autotune",
    "batched_linear",
    "build_draft_tree",
    "cascade_attention",
    "causal_conv1d",
    "comm",
    "compress_kv",
    "concat_heads",
    "dequantize",
    "device_info",
    "filter_logits",
    "filter_probs",
    "fused_moe",
    "gated_activation",
    "gated_delta_gates",
    "gated_delta_rule",
    "gated_norm",
    "gather_kv_cache",
    "gather_rows",
    "grouped_linear",
    "hadamard_transform",
    "hyper_connection",
    "hyper_gate",
    "hyper_head",
    "hyper_mix",
    "hyper_mix_rmsnorm",
    "import_weight",
    "indexer_select",
    "indexer_select_blocks",
    "kv_slots",
    "l2_normalize",
    "layernorm",
    "linear",
    "linear_attention",
    "mamba2_scan",
    "merge_states",
    "mla_attention",
    "moe_combine",
    "moe_route",
    "moe_sort",
    "pack_bits",
    "paged_attention",
    "paged_seq_lens",
    "precompile",
    "prepare_weight",
    "project_qkv",
    "qk_norm_rope",
    "quantize",
    "rmsnorm",
    "rope",
    "rope_frequencies",
    "rope_magnitude",
    "router_logits",
    "sample",
    "scaled_add",
    "scatter_rows",
    "serving",
    "softmax",
    "sparse_attention",
    "split_gated_projection",
    "swizzle_scales",
    "token_logprobs",
    "token_positions",
    "top_k",
    "transformers",
    "verify_draft",
    "verify_draft_candidates",
    "verify_draft_tree",
    "write_kv_cache",
    "write_mla_cache",
]

_use_frameworks(frameworks.framework_for, frameworks.active_tracer)
_Bundle._register_pytrees = frameworks.register_pytrees
frameworks.register_pytrees()
_when_imported("jax", frameworks.prepare_jax)
_when_imported("numpy", frameworks.prepare_numpy)
_when_imported("torch", frameworks.prepare_torch)
_when_imported("transformers.modeling_utils", transformers._register)
