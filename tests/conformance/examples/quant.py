import rtkernels as rk
from tests.conformance.examples import Example, random

SWIZZLED_NVFP4 = rk.Format("e2m1", (1, 16), "e4m3", scale_layout="swizzled_128x4")
ASYMMETRIC_INT4 = rk.Format("int4", (1, 32), "float16", zero_point=True)


def _mxfp4(rng, tokens):
    codes = rng.integers(256, size=(tokens, 64), dtype="uint8")
    return rk.Quantized(codes, rng.integers(120, 130, (tokens, 4), "uint8"), rk.MXFP4)


def quantize(rng, tokens):
    return Example(rk.quantize, random(rng, (tokens, 256)), rk.FP8_TENSOR)


def dequantize(rng, tokens):
    return Example(rk.dequantize, _mxfp4(rng, tokens), dtype="bfloat16")


def swizzle_scales(rng, tokens):
    return Example(rk.swizzle_scales, _mxfp4(rng, tokens), "swizzled_128x4")


def hadamard_transform(rng, tokens):
    return Example(
        rk.hadamard_transform, random(rng, (tokens, 128)), size=32, quant=ASYMMETRIC_INT4
    )


EXAMPLES = [quantize, dequantize, swizzle_scales, hadamard_transform]

_X = rk.Spec((64, 8192), "bfloat16")
_Q = rk.Quantized(rk.Spec((64, 8192), "uint8"), rk.Spec((64, 256), "uint8"), rk.MXFP8)
FULL_SIZE = [
    Example(rk.quantize, _X, SWIZZLED_NVFP4),
    Example(rk.dequantize, _Q, dtype="bfloat16"),
    Example(rk.swizzle_scales, _Q, "swizzled_128x4"),
    Example(rk.hadamard_transform, _X, quant=rk.FP8_ROW),
    Example(rk.rmsnorm, _X, quant=rk.FP8_GROUP),
    Example(rk.gated_activation, _X, quant=ASYMMETRIC_INT4),
]
