"""The public attention calls."""

from typing import Any, Literal, Unpack, overload

from rtkernels.ops.attention.declarations import Attention, PagedAttention
from rtkernels.ops.attention.hooks import Hook
from rtkernels.ops.attention.keywords import DenseKeywords, PagedKeywords
from rtkernels.ops.common.formats import Format, Quantized
from rtkernels.runtime import A, Array


# fmt: off
@overload
def attention(q: A | Quantized[A], k: Array, v: Array, *, quant: None = None,
    return_lse: Literal[False] = False, **options: Unpack[DenseKeywords]) -> A: ...
@overload
def attention(q: A | Quantized[A], k: Array, v: Array, *, quant: None = None,
    return_lse: Literal[True], **options: Unpack[DenseKeywords]) -> tuple[A, A]: ...
@overload
def attention(q: A | Quantized[A], k: Array, v: Array, *, quant: Format,
    return_lse: Literal[False] = False, **options: Unpack[DenseKeywords]) -> Quantized[A]: ...
@overload
def attention(q: A | Quantized[A], k: Array, v: Array, *, quant: Format, return_lse: Literal[True],
    **options: Unpack[DenseKeywords]) -> tuple[Quantized[A], A]: ...
@overload
def attention(q: Array, k: Array, v: Array, *, quant: Format | None = None, return_lse: bool,
    **options: Unpack[DenseKeywords]) -> Any: ...
# fmt: on
def attention(
    q: Array | Quantized,
    k: Array | Quantized,
    v: Array | Quantized,
    *,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    kv_start: Array | int | None = None,
    kv_end: Array | int | None = None,
    causal: bool | Array = False,
    scale: float | None = None,
    window: tuple[Array | int | None, Array | int | None] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    alibi_slopes: Array | None = None,
    mask: Array | None = None,
    mask_new_keys: bool = False,
    score_hook: Hook | None = None,
    mask_hook: Hook | None = None,
    rope_inv_freq: Array | None = None,
    rope_interleaved: bool = False,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out_dtype: Any = None,
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    out: Array | Quantized | None = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for each head, by FlashAttention's online softmax.

    A query's position is that of the key it aligns with: a request's last query aligns with its
    last key. Scores go through `scale`, `softcap`, `alibi_slopes`, `mask` and the hooks in this
    order. A row that sees no key gives zeros, and a log-sum-exp of -inf.

    Heads have any size up to 512. A request has at most 2**29 keys, and tokens times
    query heads per KV head are at most 2**29. `k` and `v`, or all of `q`, `k` and `v`, may be
    `Quantized` to e4m3, e5m2 or int8, with positive float32 scales per tensor, head or token.
    `k` and `v` may also be int4, and have scales per channel and zero points (docs/attention.md),
    or both be `rk.NVFP4`.

    Args:
        q: `[tokens, heads, head_dim]` or `[batch, tokens, heads, head_dim]`; float16 or bfloat16.
        k: `[keys, kv_heads, head_dim]`, with a batch axis if `q` has one. `kv_heads` divides
            `heads`; consecutive query heads share a KV head (GQA, MQA).
        v: Like `k`, with any head size.
        cu_seqlens_q: `[batch + 1]`, where each request's tokens start in a 3-D `q`. Rows at or
            past the last entry are padding: never read, zeros in a new result, untouched in `out`.
        cu_seqlens_k: The same for `k` and `v`. Give both or neither.
        kv_start: `[batch]` or a number: a request's keys before this one are left padding.
        kv_end: `[batch]` or a number: its keys from this one on are unused.
        causal: Whether a query sees no key after its position: a bool, or `[batch]` of bool,
            int32 or int64 for each request.
        scale: Not negative; `1 / sqrt(head_dim)` by default.
        window: `(left, right)`: how many keys a query sees before and after its position, beside
            the one at it, for sliding-window attention. None is unbounded. A side may be a device
            scalar, which is unbounded if it is negative; tiles are then chosen as for no window.
        softcap: Positive; scores become `softcap * tanh(score / softcap)`.
        sinks: `[heads]`, in any float dtype: one more logit in each softmax, without a value.
        alibi_slopes: Likewise: subtracts `slope * abs(position - key)`.
        mask: `[..., heads, tokens, columns]`, where leading axes may be 1 or missing and column j
            is the request's key j. bool (True attends), uint8 (the same, eight to a byte, low
            bit first) or a float dtype (added). Keys past the last column are not seen.
        mask_new_keys: Column 0 is instead the key of the request's first query, and the mask
            leaves earlier keys alone, as draft trees need.
        score_hook: CUDA that gives a new score.
        mask_hook: CUDA that says whether a query sees a key.
        rope_inv_freq: `[head_dim / 2]`, as `rope`'s `inv_freq`: rotate `q` and `k` by position as
            they are read. `head_dim` is then even. Calling `rope` first is faster.
        rope_interleaved: As `rope`'s `interleaved`.
        max_seqlen_q: A hint: the most queries that a request has. It never affects correctness.
        max_seqlen_k: The same for keys.
        batch_invariant: A token's bits do not depend on the batch, padding, hints or how its
            prompt is chunked. Split-KV is then off, so a few long requests are slower.
        return_lse: Also give the natural log-sum-exp of each row's scores and sink.
        out_dtype: float16 or bfloat16, for a quantized `q`; bfloat16 by default.
        quant: `rk.FP8_TENSOR`, to quantize the result as `quantize` would, in the same kernel.
        quant_scale: The `scale` of `quantize`, which `quant` needs: a number or one value.
        out: Where to write the result. With `quant`, its `scales` may be `quant_scale`.

    Returns:
        An array like `q` with `v`'s head size, or with `quant` a `Quantized`; with
        `return_lse`, also float32 `q.shape[:-1]`.

    Example:
        >>> q = k = xp.ones((3, 1, 64), "float16")
        >>> v = xp.asarray([[[0.0] * 64], [[2.0] * 64], [[4.0] * 64]], "float16")
        >>> rk.attention(q, k, v, causal=True)[:, 0, 0]
        array([0., 1., 2.], dtype=float16)
    """
    results = Attention.call(
        *(q, causal, scale, window, softcap, sinks, alibi_slopes, mask, mask_new_keys),
        *(score_hook, mask_hook, max_seqlen_q, max_seqlen_k, batch_invariant, return_lse),
        *(out_dtype, out, cu_seqlens_q, rope_inv_freq, rope_interleaved),
        *(k, v, cu_seqlens_k, kv_start, kv_end, quant, quant_scale),
    )
    return results if quant is None else _with_codes(results, quant, out)


# fmt: off
@overload
def paged_attention(q: A | Quantized[A], k_cache: Array, v_cache: Array, block_table: Array,
    seq_lens: Array, *, quant: None = None, return_lse: Literal[False] = False,
    **options: Unpack[PagedKeywords]) -> A: ...
@overload
def paged_attention(q: A | Quantized[A], k_cache: Array, v_cache: Array, block_table: Array,
    seq_lens: Array, *, quant: None = None, return_lse: Literal[True],
    **options: Unpack[PagedKeywords]) -> tuple[A, A]: ...
@overload
def paged_attention(q: A | Quantized[A], k_cache: Array, v_cache: Array, block_table: Array,
    seq_lens: Array, *, quant: Format, return_lse: Literal[False] = False,
    **options: Unpack[PagedKeywords]) -> Quantized[A]: ...
@overload
def paged_attention(q: A | Quantized[A], k_cache: Array, v_cache: Array, block_table: Array,
    seq_lens: Array, *, quant: Format, return_lse: Literal[True],
    **options: Unpack[PagedKeywords]) -> tuple[Quantized[A], A]: ...
@overload
def paged_attention(q: Array, k_cache: Array, v_cache: Array, block_table: Array, seq_lens: Array,
    *, quant: Format | None = None, return_lse: bool, **options: Unpack[PagedKeywords]) -> Any: ...
# fmt: on
def paged_attention(
    q: Array | Quantized,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    block_table: Array,
    seq_lens: Array,
    *,
    cu_seqlens_q: Array | None = None,
    page_indptr: Array | None = None,
    causal: bool | Array = True,
    layout: str = "NHD",
    layer: Array | int | None = None,
    scale: float | None = None,
    window: tuple[Array | int | None, Array | int | None] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    alibi_slopes: Array | None = None,
    mask: Array | None = None,
    mask_new_keys: bool = False,
    score_hook: Hook | None = None,
    mask_hook: Hook | None = None,
    rope_inv_freq: Array | None = None,
    rope_interleaved: bool = False,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out_dtype: Any = None,
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    out: Array | Quantized | None = None,
) -> Any:
    """`attention` over a paged cache, for any mix of decodes, draft tokens and prefill chunks.

    The options that are not listed here, the limits and the results are those of `attention`.

    Args:
        q: `[batch, heads, head_dim]`, one query per request; `[tokens, heads, head_dim]` with
            `cu_seqlens_q`; or `[batch, tokens, heads, head_dim]`.
        k_cache: `[pages, page_size, kv_heads, head_dim]`, already holding this step's keys.
        v_cache: Like `k_cache`, with any head size.
        block_table: `[batch, width]`: each request's pages in order. Entries for keys that no
            query's window reaches, and those past `seq_lens`, are not read. No query sees the
            keys of a page number that lies outside the cache. With `[batch, kv_heads, width]`,
            each KV head has pages of its own.
        seq_lens: `[batch]`: each request's keys, this step's included. It may be 0.
        cu_seqlens_q: `[batch + 1]`, where each request's tokens start in `q`.
        page_indptr: `[batch + 1]`, where each request's pages start in a flat `block_table`.
        layout: "NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`.
        layer: An int or a device scalar that indexes a further, leading axis of the caches.

    Example:
        >>> k_cache, v_cache = xp.zeros((2, 4, 16, 1, 64), "float16")
        >>> v_cache[3], v_cache[1] = 1.0, 6.0
        >>> table, seq_lens = xp.asarray([[3, 1]]), xp.asarray([20])
        >>> q = xp.ones((1, 2, 64), "float16")
        >>> rk.paged_attention(q, k_cache, v_cache, table, seq_lens)[0, :, 0]
        array([2., 2.], dtype=float16)
    """
    results = PagedAttention.call(
        *(q, causal, scale, window, softcap, sinks, alibi_slopes, mask, mask_new_keys),
        *(score_hook, mask_hook, max_seqlen_q, max_seqlen_k, batch_invariant, return_lse),
        *(out_dtype, out, cu_seqlens_q, rope_inv_freq, rope_interleaved),
        *(k_cache, v_cache, block_table, seq_lens, page_indptr, layout, layer, quant, quant_scale),
    )
    return results if quant is None else _with_codes(results, quant, out)


def _with_codes(results: tuple[Array, ...], format: Format, out: Any) -> Any:
    codes, scale, *lse = results
    quantized = Quantized(codes, scale, format) if out is None else out
    return (quantized, *lse) if lse else quantized
