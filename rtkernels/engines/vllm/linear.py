"""Our products as vLLM's linear kernels. Its own quantization methods still read the checkpoint."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear as registry
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.kernels.linear.int8.base import Int8LinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.model_executor.parameter import permute_param_layout_
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

import rtkernels as rk
from rtkernels.engines import lossless
from rtkernels.engines.layers import HALVES, Linear, plain
from rtkernels.engines.vllm import scope
from rtkernels.engines.vllm.steps import Step
from rtkernels.engines.weights import FP8_GROUP, per_row

Verdict = tuple[bool, str | None]


def keep_prepared(layer: Any, name: str, weight: rk.Quantized) -> Callable[[], rk.Quantized]:
    """Repack a weight into parameters of `layer`, and give the function that finds it there.

    The codes take the place of `name`. When vLLM reloads weights, it keeps parameters' addresses.
    """
    weight = rk.prepare_weight(weight)
    names = dict(values=name, scales=f"{name}_rtkernels_scales", zeros=f"{name}_rtkernels_zeros")
    names = {field: name for field, name in names.items() if getattr(weight, field) is not None}
    for field, name in names.items():
        replace_parameter(layer, name, getattr(weight, field))
    make = functools.partial(type(weight), format=weight.format)
    return lambda: make(**{field: plain(getattr(layer, name)) for field, name in names.items()})


def release(layer: Any, *names: str | None) -> None:
    """Free parameters that were repacked."""
    for name in names:
        if name and (old := getattr(layer, name, None)) is not None:
            replace_parameter(layer, name, old.new_empty(0))


class Product:
    """What our kernels and methods share. The worker sets `layer.rtkernels_step` after loading."""

    capabilities = range(80, 1000)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        reason = scope.why_not_weights(get_current_vllm_config())
        if current_platform.get_device_capability().to_int() not in cls.capabilities:
            reason = "vLLM has a better kernel for this GPU"
        return reason is None, reason

    def linear(self, layer: Any) -> Linear:
        """The layer's product, without its bias."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.rtkernels_product = self

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        step: Step | None = getattr(layer, "rtkernels_step", None)
        return step(x, bias) if step else self.linear(layer)(x, bias=bias)


def _verdict(holds: bool) -> Verdict:
    return (True, None) if holds else (False, "rtkernels does not take this scheme")


class PackedIntegers(Product, MPLinearKernel):
    """AWQ, GPTQ, and compressed-tensors' W4A16 and W8A16."""

    @classmethod
    def get_min_capability(cls) -> int:
        return cls.capabilities.start

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        types = scalar_types
        codes = (
            (types.uint4, types.uint8) if config.zero_points else (types.uint4b8, types.uint8b128)
        )
        depth, features = config.partition_weight_shape
        group = depth if config.group_size == -1 else min(config.group_size, depth)
        return _verdict(
            config.weight_type in codes
            and config.act_type in HALVES
            and config.out_type in (None, config.act_type)
            and depth % group == group % 32 == features % 8 == 0
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        def features_first(parameter: Any, **packing: int) -> Tensor:
            permute_param_layout_(parameter, input_dim=1, output_dim=0, **packing)
            return plain(parameter).contiguous()

        config, (codes, scales, zeros) = self.config, self._get_weight_params(layer)
        scales = features_first(scales)
        weight = rk.import_weight(
            features_first(codes, packed_dim=1),
            scales,
            source="compressed-tensors",
            bits=config.weight_type.size_bits,
            zeros=features_first(zeros, packed_dim=0) if config.zero_points else None,
            group_size=config.partition_weight_shape[0] // scales.shape[1],
        )
        self._weight = keep_prepared(layer, self.w_q_name, weight)
        release(layer, self.w_s_name, self.w_zp_name)
        super().process_weights_after_loading(layer)

    def linear(self, layer: Any) -> Linear:
        return Linear(self._weight(), self.config.act_type)


def _by_rows(codes: Tensor, scales: Tensor, element: str) -> rk.Quantized:
    block = -1 if scales.numel() == 1 else (1, -1)
    return rk.Quantized(codes, scales.view(-1, 1), rk.Format(element, block))


class Fp8(Product, Fp8LinearKernel):
    """Weights with a scale per tensor or channel; inputs with a static scale, or one per token."""

    capabilities = range(89, 1000)
    INPUTS = {keys.kFp8StaticTensorSym: rk.FP8_TENSOR, keys.kFp8DynamicTokenSym: rk.FP8_ROW}

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        shape = config.weight_quant_key.scale.group_shape
        return _verdict(
            config.activation_quant_key in cls.INPUTS
            and config.weight_quant_key.dtype == torch.float8_e4m3fn
            and not (shape.row > 1 or shape.col > 1)
            and config.out_dtype in HALVES
        )

    def linear(self, layer: Any) -> Linear:
        transposed, scales, input_scale, limit = map(plain, self._get_layer_params(layer))
        input_format = self.INPUTS[self.config.activation_quant_key]
        is_static = input_format == rk.FP8_TENSOR
        return Linear(
            _by_rows(transposed.t(), scales, "e4m3"),
            self.config.out_dtype,
            input_format=input_format,
            input_scale=input_scale.view(()) if is_static else None,
            input_limit=None if is_static or limit is None else limit.view(()),
        )

    apply_scaled_mm = None  # apply_weights is whole


class Fp8Blocks(Product, Fp8BlockLinearKernel):
    """DeepSeek's scheme: weights in blocks of 128 x 128, and inputs in groups of 128."""

    capabilities = Fp8.capabilities

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return _verdict(
            config.activation_quant_key == keys.kFp8Dynamic128Sym
            and config.weight_quant_key == keys.kFp8Static128BlockSym
            and not config.activation_scale_ue8m0
            and config.out_dtype in HALVES
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        found = self._get_layer_params(layer)
        replace_parameter(layer, found.block_scale_attr, found.block_scale.float())
        super().process_weights_after_loading(layer)

    def linear(self, layer: Any) -> Linear:
        found = self._get_layer_params(layer)
        weight = rk.Quantized(plain(found.weight), plain(found.block_scale), rk.FP8_BLOCK)
        return Linear(weight, self.config.out_dtype, input_format=FP8_GROUP)

    apply_block_scaled_mm = None  # apply_weights is whole


class Int8(Product, Int8LinearKernel):
    """W8A8 without zero points."""

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return _verdict(config.input_symmetric)

    def process_weights_after_loading(self, layer: Any) -> None:
        _, scales_name, input_scale_name, *_ = self.layer_param_names
        codes, scales, input_scale, *_ = map(plain, self._get_layer_params(layer))
        if not self.config.is_channelwise:
            replace_parameter(layer, scales_name, per_row(scales, codes, layer.logical_widths))
        if self.config.is_static_input_scheme:
            replace_parameter(layer, input_scale_name, input_scale.max())
        super().process_weights_after_loading(layer)

    def linear(self, layer: Any) -> Linear:
        codes, scales, input_scale, *_ = map(plain, self._get_layer_params(layer))
        is_static = self.config.is_static_input_scheme
        return Linear(
            _by_rows(codes, scales, "int8"),
            layer.params_dtype,
            input_format=rk.Format("int8", -1) if is_static else rk.INT8_ROW,
            input_scale=input_scale if is_static else None,
        )


class Fp4(Product):
    """Weights only, as vLLM itself serves them on GPUs without FP4 tensor cores."""

    capabilities = range(80, 100)
    format: rk.Format

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return _verdict(True)

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = rk.Quantized(plain(layer.weight), plain(layer.weight_scale), self.format)
        self._weight = keep_prepared(layer, "weight", weight)
        super().process_weights_after_loading(layer)

    def linear(self, layer: Any) -> Linear:
        return Linear(self._weight(), layer.params_dtype)


class Mxfp4(Fp4, MxFp4LinearKernel):
    format = rk.MXFP4


class Nvfp4(Fp4, NvFp4LinearKernel):
    format = rk.NVFP4

    def linear(self, layer: Any) -> Linear:
        scale = plain(layer.weight_global_scale).view(())
        return Linear(dataclasses.replace(self._weight(), global_scale=scale), layer.params_dtype)


class Dense(Product):
    """Overrides for vLLM's unquantized methods, of linear layers and of the head."""

    def linear(self, layer: Any) -> Linear:
        router_dtype = getattr(layer, "out_dtype", None)
        return Linear(lossless.weight_of(layer), router_dtype or layer.weight.dtype)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.apply_weights(layer, x, bias)


@functools.cache
def register() -> None:
    """vLLM takes the first kernel that fits, and `register_linear_kernel` would append ours."""
    for kernel, lists in (
        (PackedIntegers, registry._POSSIBLE_KERNELS),
        (Fp8, registry._POSSIBLE_FP8_KERNELS),
        (Fp8Blocks, registry._POSSIBLE_FP8_BLOCK_KERNELS),
        (Int8, registry._POSSIBLE_INT8_KERNELS),
        (Mxfp4, registry._POSSIBLE_MXFP4_KERNELS),
        (Nvfp4, registry._POSSIBLE_NVFP4_KERNELS),
    ):
        lists.setdefault(current_platform._enum, []).insert(0, kernel)
