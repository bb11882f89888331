import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, random
from tests.conformance.examples.kv_cache import nvfp4_caches


def attention(rng, tokens):
    q, k, v = (random(rng, (tokens, heads, 64)) for heads in (4, 2, 2))
    return Example(rk.attention, q, k, v, causal=True, batch_invariant=True, return_lse=True)


def paged_attention(rng, tokens):
    caches = random(rng, (8, 16, 2, 64)), random(rng, (8, 16, 2, 64))
    table = rng.integers(0, 8, (tokens, 6), np.int32)
    seq_lens = rng.integers(0, 97, tokens, np.int32)
    return Example(rk.paged_attention, random(rng, (tokens, 4, 64)), *caches, table, seq_lens)


def attention_in_a_window_on_the_device(rng, tokens):
    q, k = random(rng, (tokens, 4, 64)), random(rng, (40, 2, 64))
    return Example(rk.attention, q, k, k, window=(np.array(9, np.int32), 0), batch_invariant=True)


def attention_with_hook_and_codes(rng, tokens):
    codes, scales = (
        rng.integers(-99, 99, (40, 2, 64), np.int8),
        rng.random((40, 2), np.float32) / 50,
    )
    keys = rk.Quantized(codes, scales, rk.INT8_ROW)
    hook = rk.Hook("return score * factor + bias(key);", bias=random(rng, 40), factor=0.5)
    q = random(rng, (tokens, 4, 64))
    return Example(rk.attention, q, keys, keys, score_hook=hook, batch_invariant=True)


def int4_keys(rng, tokens):
    codes, zeros = (
        rng.integers(256, size=(40, 2, 32), dtype="uint8"),
        rng.integers(-8, 8, (2, 64), "int8"),
    )
    keys = rk.Quantized(
        codes, rng.random((2, 64), np.float32), rk.Format("int4", (-1, 1, 1)), zeros=zeros
    )
    return Example(rk.attention, random(rng, (tokens, 4, 64)), keys, keys, batch_invariant=True)


def nvfp4_keys_and_a_table_for_each_head(rng, tokens):
    table, seq_lens = (
        rng.integers(0, 16, (tokens, 2, 6), np.int32),
        rng.integers(0, 97, tokens, np.int32),
    )
    return Example(
        rk.paged_attention, random(rng, (tokens, 4, 64)), *nvfp4_caches(rng), table, seq_lens
    )


def padded_attention_in_fp8(rng, tokens):
    q, k = random(rng, (tokens, 4, 64)), random(rng, (9, 2, 64))
    starts = np.minimum([0, 1, 3], tokens).astype(np.int32), np.array([0, 4, 9], np.int32)
    options = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), starts, strict=True), batch_invariant=True)
    options.update(quant=rk.FP8_TENSOR, quant_scale=np.full(1, 0.01, np.float32))
    return Example(rk.attention, q, k, k, causal=np.array([False, True]), **options)


def merge_states(rng, tokens):
    outs, lses = random(rng, (2, tokens, 4, 128)), random(rng, (2, tokens, 4), "float32")
    return Example(rk.merge_states, outs, lses)


EXAMPLES = [
    attention,
    attention_in_a_window_on_the_device,
    attention_with_hook_and_codes,
    paged_attention,
    int4_keys,
    nvfp4_keys_and_a_table_for_each_head,
    padded_attention_in_fp8,
    merge_states,
]

_CACHE = rk.Spec((16384, 16, 8, 128), "bfloat16")
_PAGES = _CACHE, _CACHE, rk.Spec((64, 256), "int32"), rk.Spec((64,), "int32")
_CODES = rk.Quantized(rk.Spec(_CACHE.shape, "uint8"), rk.Spec((), "float32"), rk.FP8_TENSOR)
_ONE_REQUEST = rk.Spec((1, 64), "int32"), rk.Spec((1,), "int32")
_FP8 = rk.Quantized(rk.Spec((4096, 8, 128), "uint8"), rk.Spec((), "float32"), rk.FP8_TENSOR)
_BY_CHANNEL = rk.Format("int4", (-1, -1, 1, 1))
_INT4 = rk.Quantized(
    rk.Spec((16384, 16, 8, 64), "uint8"), rk.Spec((8, 128), "float32"), _BY_CHANNEL
)
_NVFP4 = rk.Quantized(_INT4.values, rk.Spec((16384, 16, 8, 8), "uint8"), rk.NVFP4)
FULL_SIZE = [
    Example(rk.paged_attention, rk.Spec((64, 32, 128), "bfloat16"), _INT4, _INT4, *_PAGES[2:]),
    Example(rk.attention, _FP8, _FP8, _FP8, causal=True),
    Example(rk.attention, rk.Spec((4096, 32, 128), "bfloat16"), _FP8, _FP8, causal=True),
    Example(rk.paged_attention, rk.Spec((1, 32, 128), "bfloat16"), _CODES, _CODES, *_ONE_REQUEST),
    Example(
        rk.paged_attention,
        rk.Spec((2048, 32, 128), "bfloat16"),
        *_PAGES,
        cu_seqlens_q=rk.Spec((65,), "int32"),
    ),
    Example(rk.paged_attention, rk.Spec((64, 32, 128), "bfloat16"), *_PAGES),
    Example(
        rk.paged_attention,
        rk.Spec((64, 32, 128), "bfloat16"),
        *_PAGES,
        rope_inv_freq=rk.Spec((64,), "float64"),
    ),
    Example(rk.paged_attention, rk.Spec((64, 32, 128), "bfloat16"), _NVFP4, _NVFP4, *_PAGES[2:]),
    *(
        Example(rk.paged_attention, rk.Spec((64, 512, 32, 128), "bfloat16"), x, x, *_PAGES[2:])
        for x in (_INT4, _NVFP4)
    ),
    Example(
        rk.merge_states, rk.Spec((2, 64, 32, 128), "bfloat16"), rk.Spec((2, 64, 32), "float32")
    ),
]
