"""Quantizing and dequantizing, alone and as the last step of other row kernels."""

from rtkernels.ops.quant.act_order import ReorderedWeight, permute_launch
from rtkernels.ops.quant.dequantizing import dequantize, swizzle_scales
from rtkernels.ops.quant.fusion import check_result, plan_result
from rtkernels.ops.quant.hadamard import hadamard_transform
from rtkernels.ops.quant.lossless import LosslessWeight, check_lossless, list_params
from rtkernels.ops.quant.quantizing import Source, quantize
from rtkernels.ops.quant.request import Request, Results, as_quantized, has_global_scale

__all__ = [
    "LosslessWeight",
    "ReorderedWeight",
    "Request",
    "Results",
    "Source",
    "as_quantized",
    "check_lossless",
    "check_result",
    "dequantize",
    "hadamard_transform",
    "has_global_scale",
    "list_params",
    "permute_launch",
    "plan_result",
    "quantize",
    "swizzle_scales",
]
