import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, distinct, random


def write_kv_cache(rng, tokens):
    k, v = (random(rng, (tokens, 2, 64)) for _ in "kv")
    caches = [random(rng, (2, 16, 16, 2, 64)) for _ in "kv"]
    slots = distinct(rng, tokens, 256)
    return Example(rk.write_kv_cache, k, v, *caches, slots, layer=np.array(1, "int32"))


def _int8_caches(rng):
    codes, scales = (16, 16, 2, 64), (16, 16, 2, 1)
    return [
        rk.Quantized(
            rng.integers(-128, 128, codes, "int8"), rng.random(scales, "float32"), rk.INT8_ROW
        )
        for _ in "kv"
    ]


def _write_quantized(*arguments):
    """Without the keys' scales, which only pass through."""
    k_cache, v_cache = rk.write_kv_cache(*arguments)
    return k_cache.values, k_cache.zeros, v_cache


def write_quantized_kv_cache(rng, tokens):
    k, v = (random(rng, (tokens, 2, 64)) for _ in "kv")
    slots = distinct(rng, tokens, 256)
    codes, zeros = np.zeros((16, 16, 2, 32), "uint8"), rng.integers(-8, 8, (2, 64), "int8")
    by_channel = rk.Format("int4", (-1, -1, 1, 1))
    k_cache = rk.Quantized(codes, rng.random((2, 64), "float32"), by_channel, zeros=zeros)
    return Example(_write_quantized, k, v, k_cache, _int8_caches(rng)[1], slots)


def nvfp4_caches(rng):
    def cache():
        codes, scales = (rng.integers(0, 64, (16, 16, 2, n), "uint8") for n in (32, 4))
        return rk.Quantized(codes, scales, rk.NVFP4, global_scale=0.5)

    return cache(), cache()


def write_nvfp4_kv_cache(rng, tokens):
    k, v = (random(rng, (tokens, 2, 64)) for _ in "kv")
    return Example(rk.write_kv_cache, k, v, *nvfp4_caches(rng), distinct(rng, tokens, 256))


def gather_kv_cache(rng, tokens):
    slots = rng.integers(256, size=tokens, dtype="int32")
    return Example(rk.gather_kv_cache, *_int8_caches(rng), slots, dtype="bfloat16")


EXAMPLES = [write_kv_cache, write_quantized_kv_cache, write_nvfp4_kv_cache, gather_kv_cache]

_K, _CACHE = rk.Spec((64, 8, 128), "bfloat16"), rk.Spec((4096, 16, 8, 128), "bfloat16")
_FP8 = rk.Quantized(rk.Spec(_CACHE.shape, "uint8"), rk.Spec((4096, 16, 8), "float32"), rk.FP8_ROW)
_SLOTS = rk.Spec((64,), "int64")
FULL_SIZE = [
    *(Example(rk.write_kv_cache, _K, _K, cache, cache, _SLOTS) for cache in (_CACHE, _FP8)),
    *(Example(rk.gather_kv_cache, c, c, _SLOTS, dtype="bfloat16") for c in (_CACHE, _FP8)),
]
