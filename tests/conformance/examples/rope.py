import rtkernels as rk
from tests.conformance.examples import Example, distinct, random


def rope(rng, tokens):
    q, k = random(rng, (tokens, 4, 64)), random(rng, (tokens, 2, 64))
    positions = rng.integers(100, size=tokens, dtype="int32")
    return Example(rk.rope, q, k, positions, inv_freq=random(rng, 32, "float32"))


def qk_norm_rope(rng, tokens):
    positions = rng.integers(100, size=(3, tokens), dtype="int32")
    caches = [random(rng, (16, 16, 1, 32)) for _ in "kv"]
    arrays = random(rng, (tokens, 4, 32)), positions, *caches, distinct(rng, tokens, 256)
    angles = dict(cos_sin=random(rng, (100, 32), "float32"), sections=(4, 6, 6))
    return Example(rk.qk_norm_rope, *arrays, k_weight=random(rng, 32), **angles)


def project_qkv(rng, tokens):
    x, weight = random(rng, (tokens, 64)), random(rng, (4 * 32, 64))
    positions = rng.integers(100, size=tokens, dtype="int32")
    caches = [random(rng, (16, 16, 1, 32)) for _ in "kv"]
    arrays = x, weight, positions, *caches, distinct(rng, tokens, 256)
    return Example(rk.project_qkv, *arrays, cos_sin=random(rng, (100, 32), "float32"))


EXAMPLES = [rope, qk_norm_rope, project_qkv]

_ARRAYS = [*(rk.Spec((64, heads, 128), "bfloat16") for heads in (32, 8)), rk.Spec((64,), "int32")]
_QKV, _WEIGHT = rk.Spec((64, 48, 128), "bfloat16"), rk.Spec((128,), "bfloat16")
_CACHE = rk.Quantized(
    rk.Spec((4096, 16, 8, 128), "uint8"), rk.Spec((4096, 16, 8), "float32"), rk.FP8_ROW
)
_ONE, _POOL = rk.Spec((1,), "int32"), rk.Spec((4096, 16, 8, 128), "bfloat16")
_FP8 = rk.Quantized(rk.Spec((6144, 4096), "uint8"), rk.Spec((48, 32), "float32"), rk.FP8_BLOCK)
FULL_SIZE = [
    *(
        Example(
            rk.project_qkv,
            *(rk.Spec((1, 4096), "bfloat16"), weight, _ONE, _POOL, _POOL, _ONE),
            **dict(norm_weight=rk.Spec((4096,), "bfloat16"), inv_freq=rk.Spec((64,), "float32")),
        )
        for weight in (rk.Spec((6144, 4096), "bfloat16"), _FP8)
    ),
    Example(
        rk.qk_norm_rope,
        *(_QKV, _ARRAYS[2], _CACHE, _CACHE, _ARRAYS[2]),
        **dict(q_weight=_WEIGHT, k_weight=_WEIGHT, inv_freq=rk.Spec((64,), "float32")),
    ),
    Example(rk.rope, *_ARRAYS, cos_sin=rk.Spec((131072, 128), "float32")),
    Example(rk.rope, *_ARRAYS, inv_freq=rk.Spec((32,), "float64"), interleaved=True),
]
