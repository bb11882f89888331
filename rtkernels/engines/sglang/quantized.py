"""SGLang's own quantization methods read the checkpoint. We repack it in place of their kernels."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.layers.linear import LinearBase, ReplicatedLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization import unquant
from torch import Tensor

import rtkernels as rk
from rtkernels.checkpoints import arrays_of
from rtkernels.engines import lossless, weights
from rtkernels.engines.layers import HALVES, Operand
from rtkernels.engines.sglang import scope
from rtkernels.engines.takeover import first, layer_over
from rtkernels.engines.weights import Parts

DENSE_METHODS = (
    unquant.UnquantizedLinearMethod,
    unquant.UnquantizedEmbeddingMethod,
    unquant.UnquantizedFusedMoEMethod,
)
IS_REPACKED = "rtkernels has repacked the weights, so they cannot change"  # SGLang refuses with it
CLAMPED_SWIGLU = 1.702, 7.0  # the slope and the limit that the ops have


class Matrix(NamedTuple):
    """A weight, or a stack of experts', and how its product quantizes the input."""

    weight: Operand
    input_format: rk.Format | None = None
    input_scale: Tensor | None = None


def _awq(scheme: Any, parts: Parts, widths: Any) -> Matrix:
    return Matrix(weights.integers(parts, "awq", 4, scheme.quant_config.group_size, True))


def _gptq(scheme: Any, parts: Parts, widths: Any) -> Matrix:
    config = scheme.quant_config
    return Matrix(weights.integers(parts, "gptq", config.weight_bits, config.group_size, False))


def _packed(scheme: Any, parts: Parts, widths: Any) -> Matrix:
    options = 32 // scheme.pack_factor, scheme.group_size, not scheme.symmetric
    return Matrix(weights.integers(parts, "compressed-tensors", *options))


def _packed_stack(scheme: Any, parts: Parts, widths: Any) -> Matrix:
    def transposed(name: str) -> Tensor | None:
        return None if parts(name) is None else parts(name).mT.contiguous()

    options = scheme.num_bits, scheme.group_size, not scheme.sym
    return Matrix(weights.integers(transposed, "compressed-tensors", *options))


def _eight_bits(scheme: Any, parts: Parts, widths: Any) -> Matrix:
    """FP8 or int8. Each of the joined projections keeps its own scale, so nothing is rounded."""
    codes, scales, input_scales = map(parts, ("weight", "weight_scale", "input_scale"))
    if codes.dtype in HALVES:  # `--quantization fp8` on a 16-bit checkpoint
        return Matrix(rk.quantize(codes, rk.FP8_ROW), rk.FP8_ROW)
    if _blocks(scheme):
        scales = parts("weight_scale_inv") if scales is None else scales
        groups = weights.FP8_GROUP if codes.ndim == 2 else rk.FP8_GROUP
        return Matrix(rk.Quantized(codes, scales.float(), rk.FP8_BLOCK), groups)
    rows = rk.INT8_ROW if codes.dtype == torch.int8 else rk.FP8_ROW
    weight = rk.Quantized(codes, weights.per_row(scales, codes, widths)[..., None], rows)
    if input_scales is None:
        return Matrix(weight, rows)
    return Matrix(weight, dataclasses.replace(rows, block=-1), input_scales.max())


def _mxfp4(scheme: Any, parts: Parts, widths: Any) -> Matrix:
    codes = parts("weight") if parts("weight_packed") is None else parts("weight_packed")
    return Matrix(rk.Quantized(codes, parts("weight_scale"), rk.MXFP4))


def _nvfp4(scheme: Any, parts: Parts, widths: Any) -> Matrix:
    codes, scales = parts("weight_packed"), parts("weight_scale")
    factors = weights.per_row(1 / parts("weight_global_scale"), codes, widths)
    return Matrix(rk.Quantized(codes, scales, rk.NVFP4, global_scale=factors))


def _modelopt_nvfp4(scheme: Any, parts: Parts, widths: Any) -> Matrix:
    codes, scales = parts("weight"), parts("weight_scale")
    factors = weights.per_row(parts("weight_scale_2"), codes, widths)
    return Matrix(rk.Quantized(codes, scales, rk.NVFP4, global_scale=factors))


FP4 = (_mxfp4, _nvfp4, _modelopt_nvfp4)
Reader = Callable[[Any, Parts, Any], Matrix]
# By the class of a layer's scheme, or of its method where it has none.
READERS: dict[str, Reader] = {
    **dict.fromkeys(("AWQLinearScheme", "AWQMarlinLinearScheme", "AWQMoEScheme"), _awq),
    **dict.fromkeys(("GPTQMarlinLinearScheme", "GPTQMarlinMoEScheme"), _gptq),
    **dict.fromkeys(("Fp8LinearMethod", "Fp8MoEMethod"), _eight_bits),
    **dict.fromkeys(("ModelOptFp8LinearMethod", "ModelOptFp8MoEMethod"), _eight_bits),
    "ModelOptFp4LinearMethod": _modelopt_nvfp4,
    "CompressedTensorsWNA16": _packed,
    "CompressedTensorsWNA16MoE": _packed_stack,
    "CompressedTensorsWNA16TritonMoE": _packed_stack,
    "CompressedTensorsW8A8Fp8": _eight_bits,
    "CompressedTensorsW8A8Fp8MoE": _eight_bits,
    "CompressedTensorsW8A8Int8": _eight_bits,
    "CompressedTensorsW4A16Mxfp4": _mxfp4,
    "Mxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A16Fp4": _nvfp4,
    "CompressedTensorsW4A16Nvfp4MoE": _nvfp4,
}


def _scheme(layer: Any) -> Any:
    return getattr(layer, "scheme", None) or layer.quant_method


def _blocks(scheme: Any) -> Any:
    return getattr(scheme, "weight_block_size", None)


def _why_not_scheme(scheme: Any) -> str | None:
    name, config = type(scheme).__name__, getattr(scheme, "quant_config", None)
    reader, capability = READERS.get(name), rk.device_info().capability
    is_act_order = getattr(config, "desc_act", False) or getattr(scheme, "has_g_idx", False)
    is_act_order |= getattr(scheme, "actorder", None) in ("group", "dynamic")
    blocks = _blocks(scheme) and (getattr(scheme, "w2_weight_block_size", None) or _blocks(scheme))
    has_better = ("Fp8" in name and capability < 89) or (reader in FP4 and capability >= 100)
    return first(
        (reader is None, f"no kernel for {name}"),
        (is_act_order, "its columns are in act-order"),
        (blocks and {*blocks, *_blocks(scheme)} != {128}, f"the scales' blocks are {blocks}"),
        (getattr(scheme, "is_fp4_expert", False), "FP4 experts are among FP8 layers"),
        (not getattr(scheme, "input_symmetric", True), "its input has zero points"),
        (getattr(config, "is_awq", False), "its input is smoothed"),
        (has_better, "SGLang has a better kernel for this GPU"),
    )


def is_clamped(layer: Any) -> bool:
    """Whether these are gpt-oss's experts."""
    return getattr(layer, "swiglu_alpha", None) is not None


def _why_not_experts(layer: Any, arguments: Any) -> str | None:
    method, clamp = layer.quant_method, (layer.swiglu_alpha, layer.swiglu_clamp_limit)
    is_published = type(method).__name__ == "Mxfp4MoEMethod" and clamp == CLAMPED_SWIGLU
    return scope.why_not_experts(arguments) or first(
        (getattr(method, "w13_swiglu_interleaved", False), "their rows are interleaved"),
        (is_clamped(layer) and not is_published, "they are gpt-oss's, but not as published"),
        (layer.moe_runner_config.swiglu_limit, "the activation is clamped"),
    )


def why_not(layer: Any, arguments: Any) -> str | None:
    """For a linear layer, the head or experts."""
    reason = _why_not_experts(layer, arguments) if isinstance(layer, FusedMoE) else None
    if reason or type(layer.quant_method) in DENSE_METHODS:
        return reason
    return _why_not_scheme(_scheme(layer)) or scope.why_not_repacking(arguments)


def head_of(model: Any) -> Any:
    """None if another stage of the pipeline has it."""
    head = model.lm_head if hasattr(model, "lm_head") else model.model.embed_tokens
    return head if hasattr(head, "quant_method") else None


def why_not_head(model: Any) -> str | None:
    processor = model.logits_processor
    return first(
        (type(head_of(model).quant_method) not in DENSE_METHODS, "it is quantized"),
        (processor.use_fp32_lm_head or processor.use_fp32_lm_head_output, "it is in float32"),
    )


def shrink(model: Any, arguments: Any) -> None:
    """The 16-bit weights that will be ours, apart from routers and other small layers."""
    if reason := scope.why_not_repacking(arguments):
        raise ValueError(f"RTKERNELS_LOSSLESS is set, but {reason}")
    model._derived_weight_cache_error = IS_REPACKED
    for name, layer in model.named_modules():
        is_small = isinstance(layer, ReplicatedLinear) or name.endswith("conv1d")
        if is_small or name.endswith(lossless.READ_DIRECTLY):
            continue
        is_dense = (
            isinstance(layer, LinearBase | FusedMoE) and type(layer.quant_method) in DENSE_METHODS
        )
        if is_dense and why_not(layer, arguments) is None:
            for prefix in _prefixes(layer):
                lossless.shrink(layer, f"{prefix}weight")
    if head_of(model) and why_not_head(model) is None:
        has_drafts = bool(resolving_view(arguments).speculative_algorithm)
        lossless.shrink_head(model, head_of(model), has_drafts)


def matrices(layer: Any) -> list[Matrix]:
    """Of a layer that is ours: one, or for experts two."""
    if hasattr(layer, "rtkernels_matrices"):
        return layer.rtkernels_matrices
    return [Matrix(lossless.weight_of(layer, f"{prefix}weight")) for prefix in _prefixes(layer)]


def _prefixes(layer: Any) -> tuple[str, ...]:
    return weights.STACKS if isinstance(layer, FusedMoE) else ("",)


@contextlib.contextmanager
def taken_over(arguments: Any) -> Iterator[None]:
    """Within this, new quantized layers become ours before SGLang repacks them for its kernels."""

    def on_new_child(parent: Any, name: str, layer: Any) -> None:
        if isinstance(layer, LinearBase | FusedMoE):
            is_dense = type(layer.quant_method) in DENSE_METHODS
            if not is_dense and why_not(layer, arguments) is None:
                layer_over(layer.quant_method, Method)

    with torch.nn.modules.module.register_module_module_registration_hook(on_new_child):
        yield


class Method:
    """Overrides for one of SGLang's methods, which still makes and loads the parameters."""

    def process_weights_after_loading(self, layer: Any) -> None:
        if is_clamped(layer):
            for name, rows in weights.gates_then_ups(layer).items():
                getattr(layer, name).data = rows
        elif type(self).__name__ == "Mxfp4MoEMethod" and not layer.w13_weight.any():
            raise ValueError(  # it skips `weight_packed`, for which it has no parameter
                "SGLang has not loaded the codes of these MXFP4 experts; serve them with vLLM"
            )
        scheme, widths = _scheme(layer), getattr(layer, "logical_widths", None)
        read = READERS[type(scheme).__name__]
        found = [read(scheme, weights.parts_of(layer, p), widths) for p in _prefixes(layer)]
        layer.rtkernels_matrices = [m._replace(weight=rk.prepare_weight(m.weight)) for m in found]
        _release_unused(layer)


def _release_unused(layer: Any) -> None:
    layer._derived_weight_cache_error = IS_REPACKED
    arrays = (arrays_of(matrix.weight).values() for matrix in layer.rtkernels_matrices)
    used = {array.data_ptr() for group in arrays for array in group}
    for name, parameter in layer.named_parameters(recurse=False):
        if "bias" not in name and parameter.data_ptr() not in used:
            parameter.data = parameter.new_empty(0)
