import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, random
from tests.reference.quant import quantize


def linear(rng, tokens):
    x, weight = random(rng, (tokens, 64)), random(rng, (48, 64))
    return Example(rk.linear, x, weight, bias=random(rng, 48))


def linear_int4(rng, tokens):
    weight = quantize(random(rng, (16, 128)), rk.INT4_GROUP)
    options = dict(norm_weight=random(rng, 128), residual=random(rng, (tokens, 8)))
    return Example(
        rk.linear, random(rng, (tokens, 128)), weight, activation="silu", gated=True, **options
    )


def linear_of_a_layer(rng, tokens):
    x, stack = random(rng, (tokens, 64)), random(rng, (3, 48, 64))
    return Example(rk.linear, x, stack, bias=random(rng, (3, 48)), layer=np.array(2, np.int32))


def batched_linear(rng, tokens):
    return Example(rk.batched_linear, random(rng, (tokens, 2, 64)), random(rng, (2, 8, 64)))


def prepare_weight(rng, tokens):
    return Example(rk.prepare_weight, quantize(random(rng, (tokens + 2, 256)), rk.INT4_GROUP))


EXAMPLES = [linear, linear_int4, linear_of_a_layer, batched_linear, prepare_weight]


def _halves(*shape):
    return rk.Spec(shape, "bfloat16")


def _quantized(rows, depth, format, bits):
    scales = rk.Spec((rows // format.block[0], depth // format.block[1]), format.scale_dtype)
    return rk.Quantized(rk.Spec((rows, depth * bits // 8), "uint8"), scales, format)


FULL_SIZE = [
    Example(rk.linear, _halves(1, 4096), _halves(32, 6144, 4096), layer=rk.Spec((), "int32")),
    Example(rk.linear, _halves(512, 4096), _halves(32, 6144, 4096), layer=rk.Spec((), "int32")),
    Example(rk.linear, _halves(1, 7168), _halves(256, 7168), out_dtype="float32"),
    Example(rk.linear, _halves(4096, 4096), _halves(28672, 4096), activation="silu", gated=True),
    *(
        Example(
            rk.linear,
            _halves(rows, 4096),
            _halves(4096, 4096),
            norm_weight=_halves(4096),
            residual=_halves(rows, 4096),
        )
        for rows in (1, 64)
    ),
    Example(
        rk.linear,
        *(_halves(1, 4096), _quantized(28672, 4096, rk.INT4_GROUP, 4)),
        **dict(norm_weight=_halves(4096), activation="silu", gated=True),
    ),
    Example(rk.linear, _halves(16, 4096), _quantized(28672, 4096, rk.NVFP4, 4)),
    Example(
        rk.linear, _quantized(16, 4096, rk.FP8_GROUP, 8), _quantized(28672, 4096, rk.FP8_BLOCK, 8)
    ),
    Example(rk.linear, _halves(4096, 4096), _quantized(28672, 4096, rk.INT4_GROUP, 4)),
    Example(
        rk.linear, _quantized(4096, 7168, rk.FP8_GROUP, 8), _quantized(4096, 7168, rk.FP8_BLOCK, 8)
    ),
    Example(rk.linear, _quantized(256, 4096, rk.MXFP8, 8), _quantized(28672, 4096, rk.MXFP4, 4)),
    Example(rk.prepare_weight, _quantized(28672, 4096, rk.INT4_GROUP, 4)),
]
