"""Attention over a paged cache, with its rope and its cache write.

Our kernels deal out their own tiles, so the lists of tiles and the sizes of partitions are accepted
and have nothing to do.
"""

from typing import Any

from paddle import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat.fastdeploy_ops import _caches, signals
from rtkernels.compat.fastdeploy_ops._kernels import launch
from rtkernels.compat.fastdeploy_ops._tensors import indices, join_heads, split_heads
from rtkernels.compat.fastdeploy_ops._weights import in_float32
from rtkernels.compat.fastdeploy_ops.products import dequant_int8

COMPUTE_DTYPES = dict(bf16="bfloat16", fp16="float16")

# A mask is among the new tokens of a decode, of which the first is never hidden.
_IS_IN_TREE = """
const int row = query - cached(request), column = key - cached(request);
const bool is_covered = column > 0 && column < hidden.size(2) && row < hidden.size(1);
return prompts(request) > 0 || !is_covered || !hidden(request, row, column);
"""


def append_attention(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    batch_id_per_token: Tensor,
    cu_seqlens_q: Tensor,
    block_tables: Tensor,
    encoder_batch_ids: Tensor,
    encoder_tile_ids_per_batch: Tensor,
    encoder_num_blocks: Tensor,
    kv_batch_ids: Tensor,
    kv_tile_ids_per_batch: Tensor,
    kv_num_blocks: Tensor,
    decoder_batch_ids: Tensor,
    decoder_tile_ids_per_batch: Tensor,
    decoder_num_blocks: Tensor,
    set_max_lengths: Tensor,
    max_len_kv: Tensor,
    rotary_embs: Tensor | None,
    attn_mask: Tensor | None,
    qkv_bias: Tensor | None,
    qkv_out_scales: Tensor | None,
    cache_k_quant_scales: Tensor | None,
    cache_v_quant_scales: Tensor | None,
    cache_k_dequant_scales: Tensor | None,
    cache_v_dequant_scales: Tensor | None,
    cache_k_zp: Tensor | None,
    cache_v_zp: Tensor | None,
    out_linear_shifts: Tensor | None,
    out_linear_smooths: Tensor | None,
    kv_signal_data: Tensor | None,
    compute_dtype: str,
    cache_quant_type_str: str,
    use_neox_rotary_style: bool,
    rope_3d: bool,
    max_input_length: int,
    quant_max_bound: float,
    quant_min_bound: float,
    out_linear_in_scale: float,
    encoder_block_shape_q: int,
    decoder_block_shape_q: int,
    max_partition_size: int,
    encoder_max_partition_size: int,
    speculate_max_draft_token_num: int,
    causal: bool,
    speculate_decoder: bool,
) -> list[Tensor]:
    """The result, and the rotated `qkv`. That is the argument, unless it holds int32 sums."""
    tree = None if attn_mask is None else _tree(attn_mask, seq_lens_encoder, seq_lens_decoder)
    if qkv_bias is not None and qkv_out_scales is None:
        refuse("append_attention", "qkv_bias without qkv_out_scales", "add it in the projection")
    if out_linear_in_scale > 0 and quant_max_bound not in (127, 448):
        raise ValueError(f"quant_max_bound is {quant_max_bound}; expected 127 or 448")
    element = _caches.element_of(cache_quant_type_str)
    k_scales = cache_k_quant_scales, cache_k_dequant_scales, cache_k_zp
    v_scales = cache_v_quant_scales, cache_v_dequant_scales, cache_v_zp
    new_keys, keys = _caches.quantized(key_cache, element, *k_scales)
    new_values, values = _caches.quantized(value_cache, element, *v_scales)
    if qkv_out_scales is not None:
        qkv = dequant_int8(qkv, qkv_out_scales, COMPUTE_DTYPES.get(compute_dtype, compute_dtype))
        qkv = qkv if qkv_bias is None else _add_to_rows(qkv, qkv_bias)

    head_dim = _caches.head_dim_of(key_cache, element)
    places = _caches.place_tokens(
        *(len(qkv), cu_seqlens_q, block_tables, key_cache.shape[2]),
        cached=seq_lens_decoder,
        needed=seq_lens_this_time,
        rotary_embs=rotary_embs,
        has_table_per_slot=rope_3d,
        head_dim=head_dim,
    )
    q, k, v = _split(qkv, key_cache.shape[1], head_dim)
    _rotate_and_write(q, k, v, new_keys, new_values, places, use_neox_rotary_style)
    most_queries, longest_prompt, _, most_keys, *_ = set_max_lengths.tolist()
    if longest_prompt > 0:
        signals.announce_layer(key_cache, kv_signal_data)

    out = rk.paged_attention(
        *(q, keys, values, places.block_table, places.seq_lens),
        cu_seqlens_q=places.cu_seqlens_q,
        causal=causal,
        layout="HND",
        mask_hook=tree,
        max_seqlen_q=most_queries or None,
        max_seqlen_k=most_keys or None,
    )
    out = join_heads(out)
    if out_linear_in_scale <= 0:
        return [out, qkv]
    scale = 1 / (quant_max_bound * out_linear_in_scale)
    if quant_max_bound == 448:
        return [rk.quantize(out, rk.FP8_TENSOR, scale=scale).values, qkv]
    out = out if out_linear_shifts is None else _add_to_rows(out, out_linear_shifts)
    codes = rk.quantize(out, rk.Format("int8", -1), scale=scale, smoothing=out_linear_smooths)
    return [codes.values, qkv]


def gqa_rope_write_cache(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    rotary_embs: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    batch_id_per_token: Tensor,
    block_tables: Tensor,
    kv_batch_ids: Tensor,
    kv_tile_ids: Tensor,
    kv_num_blocks: Tensor,
    cache_batch_ids: Tensor,
    cache_tile_ids: Tensor,
    cache_num_blocks: Tensor,
    cache_k_quant_scales: Tensor | None,
    cache_v_quant_scales: Tensor | None,
    cache_k_dequant_scales: Tensor | None,
    cache_v_dequant_scales: Tensor | None,
    cache_k_zp: Tensor | None,
    cache_v_zp: Tensor | None,
    kv_signal_data: Tensor | None,
    kv_token_num: int,
    max_seq_len: int,
    cache_quant_type: str,
) -> list[Tensor]:
    """The q, k and v of a dense attention, and a rotated copy of `qkv`.

    Each slot's cached keys come before its new ones, which have not been through the cache's codes.
    """
    element = _caches.element_of(cache_quant_type)
    k_scales = cache_k_quant_scales, cache_k_dequant_scales, cache_k_zp
    v_scales = cache_v_quant_scales, cache_v_dequant_scales, cache_v_zp
    new_keys, keys = _caches.quantized(key_cache, element, *k_scales)
    new_values, values = _caches.quantized(value_cache, element, *v_scales)
    head_dim, pages = _caches.head_dim_of(key_cache, element), (block_tables, key_cache.shape[2])
    places = _caches.place_tokens(
        *(len(qkv), cu_seqlens_q, *pages),
        cached=seq_lens_decoder,
        needed=seq_lens_this_time,
        cu_seqlens_k=cu_seqlens_k,
        rotary_embs=rotary_embs,
        head_dim=head_dim,
    )
    rotated = qkv.clone()
    q, k, v = _split(rotated, key_cache.shape[1], head_dim)
    _rotate_and_write(q, k, v, new_keys, new_values, places, is_neox=False)
    signals.announce_layer(key_cache, kv_signal_data)

    whole = _caches.place_tokens(
        int(kv_token_num), cu_seqlens_k, *pages, cached=None, needed=seq_lens_this_time
    )
    gathered = rk.gather_kv_cache(keys, values, whole.slots, layout="HND", dtype=qkv.dtype)
    if element is not None:
        for new, every in zip((k, v), gathered, strict=True):
            rk.scatter_rows(join_heads(new), places.key_rows, join_heads(every))
    return [q.contiguous(), *gathered, rotated]


def _tree(mask: Tensor, prompts: Tensor, cached: Tensor) -> rk.Hook:
    if rk.DType(mask.dtype) != "bool" or mask.ndim != 3:
        raise ValueError(
            f"attn_mask is {mask.dtype} of shape {list(mask.shape)}; expected bool of [slots,"
            " tokens, tokens], in which True hides a key"
        )
    return rk.Hook(_IS_IN_TREE, hidden=mask, prompts=prompts.flatten(), cached=cached.flatten())


def _split(qkv: Tensor, kv_heads: int, head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    x = split_heads(qkv, head_dim)
    return x[:, : -2 * kv_heads], x[:, -2 * kv_heads : -kv_heads], x[:, -kv_heads:]


def _rotate_and_write(
    q: Tensor, k: Tensor, v: Tensor, keys: Any, values: Any, places: _caches.Places, is_neox: bool
) -> None:
    if places.cos_sin is None:
        rk.write_kv_cache(k, v, keys, values, places.slots, layout="HND")
        return
    rk.qk_norm_rope(
        *((q, k, v), places.angle_rows, keys, values, places.slots),
        cos_sin=places.cos_sin,
        interleaved=not is_neox,
        layout="HND",
        out=(q, k),
    )


def _add_to_rows(x: Tensor, row: Tensor) -> Tensor:
    row = in_float32(row)
    if len(row) != x.shape[1]:
        raise ValueError(f"a bias or shift has {len(row)} elements; expected {x.shape[1]}")
    return rk.scaled_add(x, row.as_strided(x.shape, [0, 1]), out=x)


def fused_rotary_position_encoding(
    query: Tensor,
    key: Tensor,
    position_ids: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
) -> None:
    q, k = split_heads(query, head_size), split_heads(key, head_size)
    rk.rope(q, k, position_ids, cos_sin=cos_sin_cache, interleaved=not is_neox, out=(q, k))


# The lists of tiles, for FastDeploy's own kernels. Like the originals, these wait for the counts.


def get_block_shape_and_split_kv_block(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    encoder_block_shape_q: int,
    decoder_block_shape_q: int,
    group_size: int,
    block_size: int,
    decoder_step_token_num: int,
) -> list[Tensor]:
    """For prefills, cache writes and decodes: each tile's slot, its number, and how many there are.

    Then `max_len_kv` and `set_max_lengths`. Counts and lengths are on the host.
    """
    tiles, starts, totals = _measure(locals())
    longest_prompt, _, most_keys, longest_decode = totals[7:11].tolist()
    kinds = (
        (longest_prompt, -(-most_keys * group_size // encoder_block_shape_q)),
        (longest_prompt, -(-most_keys // block_size)),
        (longest_decode, -(-decoder_step_token_num * group_size // decoder_block_shape_q)),
    )
    lists = []
    for kind, (is_there, most_tiles) in enumerate(kinds):
        lists += _list_tiles(tiles[kind], starts[kind], most_tiles if is_there else 0)
        lists += [totals[kind : kind + bool(is_there)].clone()]
    return [*lists, totals[5:6].clone(), totals[6:].clone()]


def pre_cache_len_concat(
    seq_lens_decoder: Tensor, seq_lens_this_time: Tensor, max_dec_len: int, block_size: int
) -> list[Tensor]:
    """`cu_seqlens_k`, the list of cached blocks, and on the host the counts of blocks and keys."""
    unused = dict(encoder_block_shape_q=1, decoder_block_shape_q=1, group_size=1)
    tiles, starts, totals = _measure(locals() | unused)
    lists = _list_tiles(tiles[3], starts[3], -(-int(max_dec_len) // block_size))
    return [starts[4], *lists, totals[3:4].clone(), totals[4:5].clone()]


def _measure(step: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The results that measure_step.cu describes, with the totals on the host."""
    like = step["seq_lens_this_time"]
    slots = len(like)
    tiles, starts = indices(like, 5, slots), indices(like, 5, slots + 1, fill=0)
    totals = indices(like, 14, fill=0)
    launch("measure_step", step, tiles=tiles, starts=starts, totals=totals, slots=slots)
    return tiles, starts, totals.cpu()


def _list_tiles(tiles: Tensor, starts: Tensor, most_per_slot: int) -> list[Tensor]:
    """A tile is to its slot as a token to its request."""
    return [*rk.token_positions(tiles, cu_seqlens_q=starts, num_tokens=len(tiles) * most_per_slot)]
