"""MLA decode, against FlashMLA and FlashAttention-3."""

from functools import partial
from typing import NamedTuple

import torch

import rtkernels as rk
from benchmarks.harness import Row, randn
from benchmarks.rows.attention.decode import steps
from benchmarks.rows.mla import LATENT_DIM, MLA_PAGE_SIZE, MLA_SCALE, PE_DIM
from benchmarks.rows.versus import Calls, Heat, Race

WIDTHS = [LATENT_DIM, PE_DIM]
SPLITS = 0, 1, 32  # what vLLM gives FlashAttention-3: when eager, for large batches, in graphs


class Inputs(NamedTuple):
    """Each row of `q` and `cache` is a latent and its rotary part."""

    q: torch.Tensor
    cache: torch.Tensor
    table: torch.Tensor
    seq_lens: torch.Tensor


def flash_mla(inputs: Inputs) -> Calls:
    from vllm.v1.attention.ops.flashmla import flash_mla_with_kvcache, get_mla_metadata

    q, cache, table, seq_lens = inputs
    plan, _ = get_mla_metadata()  # the first call fills it
    arguments = q[:, None], cache[:, :, None], table, seq_lens, LATENT_DIM, plan
    return {"FlashMLA": lambda: flash_mla_with_kvcache(*arguments, softmax_scale=MLA_SCALE)[0]}


def flash_attention(inputs: Inputs, splits: int) -> Calls:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    q, cache, table, seq_lens = inputs
    batch, heads, _ = q.shape
    (q_nope, q_pe), (latents, pe) = q.split(WIDTHS, -1), cache[:, :, None].split(WIDTHS, -1)
    shared = dict(
        max_seqlen_q=1,
        max_seqlen_k=table.shape[1] * MLA_PAGE_SIZE,
        cu_seqlens_q=steps(batch),
        causal=True,
        num_splits=splits,
    )
    plan = get_scheduler_metadata(
        batch_size=batch,
        num_heads_q=heads,
        num_heads_kv=1,
        headdim=PE_DIM,
        headdim_v=LATENT_DIM,
        cache_seqlens=seq_lens,
        qkv_dtype=q.dtype,
        page_size=MLA_PAGE_SIZE,
        **shared,
    )
    call = partial(
        flash_attn_varlen_func,
        *(q_pe, pe, latents),
        q_v=q_nope,
        seqused_k=seq_lens,
        block_table=table,
        softmax_scale=MLA_SCALE,
        scheduler_metadata=plan,
        fa_version=3,
        **shared,
    )
    return {f"FlashAttention-3 with num_splits={splits}": call}


def _float32(inputs: Inputs) -> torch.Tensor:
    keys = inputs.cache[inputs.table].flatten(1, 2).float()
    return (MLA_SCALE * inputs.q.float() @ keys.mT).softmax(-1) @ keys[..., :LATENT_DIM]


def mla(heads: int, batch: int = 64, keys: int = 4096) -> Race:
    """Ours keeps the rotary parts apart, as in `mla/`. The peers' plans are not timed."""
    pages, width = batch * keys // MLA_PAGE_SIZE, sum(WIDTHS)

    def make_heat() -> Heat:
        q, cache = randn(batch, heads, width), randn(pages, MLA_PAGE_SIZE, width)
        table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(batch, -1)
        inputs = Inputs(q, cache, table, table.new_full((batch,), keys))
        *parts, pe = (part.contiguous() for x in (q, cache) for part in x.split(WIDTHS, -1))
        ours = partial(
            rk.mla_attention, *parts, table, inputs.seq_lens, pe_cache=pe, scale=MLA_SCALE
        )
        peers = flash_mla(inputs)
        for splits in SPLITS:
            peers |= flash_attention(inputs, splits)
        return Heat(ours, peers, partial(_float32, inputs))

    flops = 2 * batch * heads * keys * (width + LATENT_DIM)
    return Race(make_heat, 2 * batch * (keys + heads) * width, flops)


ROWS = [Row("versus/mla-h128", 1.08, partial(mla, 128))]
