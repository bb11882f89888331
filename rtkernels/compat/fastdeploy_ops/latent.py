"""Multi-head latent attention, on one cache of `[blocks, 1, block_size, nope_size + pe_size]`."""

from paddle import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat.fastdeploy_ops._caches import Places, place_tokens
from rtkernels.compat.fastdeploy_ops._tensors import join_heads, split_heads


def prefill_mla_write_cache(
    kv_nope: Tensor,
    kv_pe: Tensor,
    kv_cache: Tensor,
    seq_lens: Tensor,
    seq_lens_decoder: Tensor,
    batch_id_per_token: Tensor,
    cu_seqlens_q: Tensor,
    block_tables: Tensor,
    cache_quant_type_str: str,
    max_seq_len: int,
) -> list[Tensor]:
    """Write the tokens of the slots whose `seq_lens` is not 0, after their cached ones."""
    step = len(kv_nope), cu_seqlens_q, block_tables, kv_cache.shape[2]
    places = place_tokens(*step, cached=seq_lens_decoder, needed=seq_lens)
    return _write(kv_nope, kv_pe, _latents(kv_cache, cache_quant_type_str), places)


def decode_mla_write_cache(
    kv_nope: Tensor,
    kv_pe: Tensor,
    kv_cache: Tensor,
    seq_lens: Tensor,
    seq_lens_encoder: Tensor,
    batch_id_per_token: Tensor,
    cu_seqlens_q: Tensor,
    block_tables: Tensor,
    cache_quant_type_str: str,
    max_seq_len: int,
    speculate_decoder: bool,
) -> list[Tensor]:
    """Write the tokens of the slots that have `seq_lens` cached: with `speculate_decoder` of all,
    and else of those that do not prefill."""
    step = len(kv_nope), cu_seqlens_q, block_tables, kv_cache.shape[2]
    barred = None if speculate_decoder else seq_lens_encoder
    places = place_tokens(*step, cached=seq_lens, needed=seq_lens, barred=barred)
    return _write(kv_nope, kv_pe, _latents(kv_cache, cache_quant_type_str), places)


def multi_head_latent_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    cu_seqlens_q: Tensor,
    batch_id_per_token: Tensor,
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
    decoder_num_blocks_cpu: Tensor,
    max_enc_len_this_time: Tensor,
    max_dec_len_this_time: Tensor,
    max_len_kv: Tensor,
    attn_mask: Tensor | None,
    query_bias: Tensor | None,
    query_out_scales: Tensor | None,
    cache_k_quant_scales: Tensor | None,
    cache_v_quant_scales: Tensor | None,
    cache_k_dequant_scales: Tensor | None,
    cache_v_dequant_scales: Tensor | None,
    cache_k_zp: Tensor | None,
    cache_v_zp: Tensor | None,
    out_linear_shifts: Tensor | None,
    out_linear_smooths: Tensor | None,
    compute_dtype: str,
    cache_quant_type_str: str,
    nope_size: int,
    max_input_length: int,
    softmax_scale: float,
    quant_max_bound: float,
    quant_min_bound: float,
    out_linear_in_scale: float,
    speculate_max_draft_token_num: int,
    causal: bool,
    speculate_decoder: bool,
) -> list[Tensor]:
    """Attention for the slots that decode. The rows of a prefill are zeros."""
    ignored = attn_mask, query_bias, query_out_scales, out_linear_shifts, out_linear_smooths
    if any(x is not None for x in ignored) or out_linear_in_scale > 0:
        refuse(
            "multi_head_latent_attention",
            "attn_mask, query_bias, query_out_scales or out_linear_*",
            "FastDeploy ignores them; leave them out",
        )
    if value_cache.data_ptr() != key_cache.data_ptr():
        refuse("multi_head_latent_attention", "a value_cache of its own", "pass key_cache twice")
    cache = _latents(key_cache, cache_quant_type_str)
    places = place_tokens(
        *(len(query), cu_seqlens_q, block_tables, key_cache.shape[2]),
        cached=seq_lens_decoder,
        needed=seq_lens_this_time,
        barred=seq_lens_encoder,
    )
    q = split_heads(query, cache.shape[2])
    out = rk.mla_attention(
        *(q[:, :, :nope_size], q[:, :, nope_size:], cache, places.block_table, places.seq_lens),
        scale=softmax_scale,
        cu_seqlens_q=places.cu_seqlens_q,
        causal=causal,
    )
    return [join_heads(out)]


def _latents(cache: Tensor, quant_type: str) -> Tensor:
    if quant_type != "none" or cache.shape[1] != 1:
        refuse(
            "*_mla_write_cache, multi_head_latent_attention",
            "a cache that is quantized or has several heads",
            "see rk.mla_attention",
        )
    return cache[:, 0]


def _write(kv_nope: Tensor, kv_pe: Tensor, cache: Tensor, places: Places) -> list[Tensor]:
    rk.write_mla_cache(join_heads(kv_nope), join_heads(kv_pe), cache, places.slots)
    return []
