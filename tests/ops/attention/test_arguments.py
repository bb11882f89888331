"""Wrong arguments are named before anything runs."""

import numpy as np
import pytest

import rtkernels as rk
from tests.support import device, host, poisoned


def ones(*shape, dtype="float16"):
    return device(np.ones(shape), dtype)


def ints(*shape):
    return ones(*shape, dtype="int32")


def quantized(*shape, format=rk.INT8_ROW, scale_dtype="float32", **extra):
    scales = ones(*shape[:-1], max(shape[-1] // format.block[-1], 1), dtype=scale_dtype)
    return rk.Quantized(ones(*shape, dtype="int8"), scales, format, **extra)


def both(array):
    return dict(k=array, v=array)


ATTENTION = [
    (lambda: dict(q=ones(3, 4, 64, dtype="float32")), TypeError, "q has dtype float32"),
    (lambda: dict(q=ones(4, 64)), ValueError, r"q has shape \[4, 64\]"),
    (lambda: dict(q=ones(3, 3, 64)), ValueError, "k has 2 heads; expected a divisor of q's 3"),
    (lambda: dict(q=ones(3, 4, 128)[..., ::2]), ValueError, "q has strides"),
    (lambda: dict(k=ones(5, 2, 32)), ValueError, r"k has shape .*; expected \[keys, kv_heads, 64"),
    (lambda: dict(v=ones(6, 2, 64)), ValueError, "v has shape"),
    (lambda: dict(v=ones(5, 2, 520)), ValueError, "v has heads of 520; expected 1 to 512"),
    (lambda: both(ones(5, 2, 64, dtype="bfloat16")), TypeError, "k has dtype bfloat16"),
    (lambda: both(ones(5, 2, 64, dtype="int8")), TypeError, "k has dtype int8"),
    (lambda: dict(cu_seqlens_q=ints(2)), ValueError, "both are needed"),
    (lambda: dict(cu_seqlens_q=ints(2), cu_seqlens_k=ints(3)), ValueError, "cu_seqlens_k has"),
    (lambda: dict(cu_seqlens_q=ints(0), cu_seqlens_k=ints(0)), ValueError, "cu_seqlens_q is empty"),
    (lambda: dict(kv_start=ints(2)), ValueError, "kv_start has shape"),
    (lambda: dict(kv_end=6), ValueError, "kv_end is 6; expected 0 to 5"),
    (lambda: dict(scale=float("nan")), ValueError, "scale is nan"),
    (lambda: dict(softcap=0.0), ValueError, "softcap is 0.0"),
    (lambda: dict(window=(-1, 0)), ValueError, r"window is \(-1, 0\)"),
    (lambda: dict(window=128), TypeError, "window is 128"),
    (lambda: dict(sinks=ints(4)), TypeError, "sinks has dtype int32"),
    (lambda: dict(causal=ints(2)), ValueError, r"causal has shape \[2\]; expected \[1\]"),
    (lambda: dict(causal=ones(1)), TypeError, "causal has dtype float16"),
    (lambda: dict(quant=rk.FP8_TENSOR), ValueError, "expected rk.FP8_TENSOR with a scale"),
    (lambda: dict(quant=rk.INT8_ROW, quant_scale=1.0), ValueError, "expected rk.FP8_TENSOR"),
    (lambda: dict(quant=rk.FP8_TENSOR, quant_scale=0.0), ValueError, "quant_scale is 0.0"),
    (lambda: dict(quant=rk.FP8_TENSOR, quant_scale=1.0), TypeError, "expected a Quantized"),
    (lambda: dict(quant_scale=1.0), ValueError, "quant is None"),
    (lambda: dict(score_hook=rk.Hook("score *= 2;")), ValueError, "source has no return"),
    (lambda: dict(alibi_slopes=ones(2, dtype="float32")), ValueError, "alibi_slopes has shape"),
    (lambda: dict(mask=ints(3, 5)), TypeError, "mask has dtype int32"),
    (lambda: dict(mask=ones(2, 5)), ValueError, r"broadcasts to \[4, 3, columns\]"),
    (lambda: dict(mask=ones(3, 4)), ValueError, "mask has 4 columns; expected 5"),
    (lambda: dict(mask=ones(3, 5, dtype="uint8")), ValueError, "mask has 40 columns; expected 8"),
    (lambda: dict(mask_new_keys=True), ValueError, "there is no mask"),
    (lambda: dict(max_seqlen_k=-1), ValueError, "max_seqlen_k is -1"),
    (lambda: dict(out_dtype="bfloat16"), TypeError, "out_dtype is bfloat16"),
    (lambda: dict(score_hook="return 0;"), TypeError, "score_hook is .*; expected a Hook"),
    (lambda: dict(score_hook=rk.Hook(None)), TypeError, "score_hook's source is None"),
    (lambda: dict(mask_hook=rk.Hook("", key=1)), ValueError, "mask_hook has an argument 'key'"),
    (lambda: dict(mask_hook=rk.Hook("", **{"a;": 1})), ValueError, "expected a C name"),
    (lambda: dict(mask_hook=rk.Hook("", a="1")), TypeError, "expected an array or a number"),
    (lambda: dict(mask_hook=rk.Hook("", a=ones(0))), ValueError, "none empty"),
    (lambda: dict(k=quantized(5, 2, 64)), TypeError, "only one of k and v is Quantized"),
    (lambda: dict(q=quantized(3, 4, 64)), TypeError, "q is Quantized, but k is not"),
    (
        lambda: both(quantized(5, 2, 64, format=rk.Format("int8", (1, 32)))),
        ValueError,
        "k has blocks of .*; expected scales per tensor, head or token",
    ),
    (lambda: both(quantized(5, 2, 64, global_scale=2.0)), ValueError, "k has a global_scale"),
    (lambda: both(quantized(5, 2, 64, format=rk.Format("int2"))), TypeError, "k has int2 codes"),
]

PAGED_ATTENTION = [
    (lambda: dict(k_cache=ones(5, 16, 2, 32)), ValueError, "k_cache has shape"),
    (lambda: dict(v_cache=ones(5, 8, 2, 64)), ValueError, "v_cache has shape"),
    (lambda: dict(block_table=ints(2, 4)), ValueError, r"block_table has .*expected \[3, width\]"),
    (lambda: dict(block_table=ones(3, 4)), TypeError, "block_table has dtype float16"),
    (lambda: dict(seq_lens=ints(2)), ValueError, "seq_lens has shape"),
    (lambda: dict(cu_seqlens_q=ints(3)), ValueError, r"seq_lens has shape \[3\]; expected \[2\]"),
    (lambda: dict(page_indptr=ints(4)), ValueError, r"block_table has .*expected \[entries\]"),
    (lambda: dict(layout="DNH"), ValueError, "layout is 'DNH'"),
    (lambda: dict(layer=0), ValueError, r"k_cache has .*expected \[layers"),
]


@pytest.mark.parametrize(("wrong", "error", "message"), ATTENTION)
def test_attention(wrong, error, message):
    out = poisoned((3, 4, 64), "float16")
    with pytest.raises(error, match=message):
        rk.attention(**{"q": ones(3, 4, 64), **both(ones(5, 2, 64)), **wrong()}, out=out)
    assert np.isnan(host(out)).all()


@pytest.mark.parametrize(("wrong", "error", "message"), PAGED_ATTENTION)
def test_paged_attention(wrong, error, message):
    cache, out = ones(5, 16, 2, 64), poisoned((3, 4, 64), "float16")
    arguments = dict(q=ones(3, 4, 64), k_cache=cache, v_cache=cache, block_table=ints(3, 4))
    with pytest.raises(error, match=message):
        rk.paged_attention(**{**arguments, "seq_lens": ints(3), **wrong()}, out=out)
    assert np.isnan(host(out)).all()


@pytest.mark.parametrize(("tokens", "keys"), [(2**28 + 1, 1), (1, 2**29 + 1)])
def test_sizes_past_the_limits(tokens, keys):
    q, k = rk.Spec((tokens, 4, 64), "float16"), rk.Spec((keys, 2, 64), "float16")
    with pytest.raises(ValueError, match="the limit is"):
        rk.precompile(rk.attention, q, k, k)
