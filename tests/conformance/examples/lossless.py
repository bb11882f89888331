import rtkernels as rk
from rtkernels.ops.quant import lossless
from tests.conformance.examples import Example, random


def _packed(weight):
    """As `quantize` packs a weight that needs no list, but without waiting to learn that."""
    surveys, _ = lossless.MeasureRows.call(weight)
    return lossless.pack(weight, surveys, 0)


def _there_and_back(x, weight):
    return rk.linear(x, rk.dequantize(_packed(weight), dtype="bfloat16"))


def _linear(x, weight, **options):
    return rk.linear(x, _packed(weight), **options)


def lossless_values(rng, tokens):
    return Example(_there_and_back, random(rng, (tokens, 64)), random(rng, (48, 64)))


def lossless_linear(rng, tokens):
    return Example(_linear, random(rng, (tokens, 64)), random(rng, (48, 64)))


EXAMPLES = [lossless_values, lossless_linear]

_WEIGHT = rk.Spec((28672, 4096), "bfloat16")
_ARRAYS = rk.Spec((4096, 6144), "uint8"), rk.Spec((4096, 4), "int32"), rk.Spec((900,), "int32")
_PACKED = lossless.LosslessWeight(*_ARRAYS[:2], rk.LOSSLESS, escapes=_ARRAYS[2])
FULL_SIZE = [
    Example(rk.dequantize, _PACKED, dtype="bfloat16"),
    *(Example(_linear, rk.Spec((tokens, 4096), "bfloat16"), _WEIGHT) for tokens in (1, 4096)),
    Example(rk.linear, rk.Spec((1, 4096), "bfloat16"), _PACKED, constant_weight=True),
]
