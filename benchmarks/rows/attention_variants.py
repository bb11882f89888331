import dataclasses
from functools import partial

import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row, randn
from benchmarks.rows.decode import (
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    PAGE_SIZE,
    WORKSPACE_BYTES,
    Pages,
    with_fp8_caches,
)

LATENT_DIM, PE_DIM, MLA_PAGE_SIZE, MLA_SCALE = 512, 64, 64, 192**-0.5


def _workspace() -> torch.Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _steps(count: int, step: int = 1) -> torch.Tensor:
    return torch.arange(count + 1, dtype=torch.int32, device="cuda") * step


def _mla_pages(batch: int, keys: int) -> tuple[torch.Tensor, torch.Tensor]:
    pages = torch.randperm(batch * keys // MLA_PAGE_SIZE, dtype=torch.int32, device="cuda")
    return pages.view(batch, -1), torch.full((batch,), keys, dtype=torch.int32, device="cuda")


def mla(heads: int, batch: int = 64, keys: int = 4096) -> Case:
    """FlashInfer's plan is made on the host beforehand, and is not timed."""
    width = keys // MLA_PAGE_SIZE
    table, seq_lens = _mla_pages(batch, keys)
    wrapper = peers.flashinfer().mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
    lists = _steps(batch), _steps(batch, width), table.flatten(), seq_lens
    sizes = heads, LATENT_DIM, PE_DIM, MLA_PAGE_SIZE
    wrapper.plan(*lists, *sizes, False, MLA_SCALE, torch.bfloat16, torch.bfloat16)

    def ours(*inputs: torch.Tensor) -> torch.Tensor:
        *others, pe_cache = inputs
        return rk.mla_attention(*others, table, seq_lens, pe_cache=pe_cache, scale=MLA_SCALE)

    return Case(
        make_inputs=lambda: [
            randn(*leading, dim)
            for leading in ((batch, heads), (batch * width, MLA_PAGE_SIZE))
            for dim in (LATENT_DIM, PE_DIM)
        ],
        ours=ours,
        baselines=[wrapper.run],
        read_bytes=2 * batch * (keys + heads) * (LATENT_DIM + PE_DIM),
        flops=2 * batch * heads * keys * (2 * LATENT_DIM + PE_DIM),
        tolerance=0.04,
    )


def fp8_mla(heads: int, batch: int, keys: int) -> Case:
    """A joined cache, since only that can be quantized."""
    split = mla(heads, batch, keys)
    table, seq_lens = _mla_pages(batch, keys)

    def make_inputs() -> tuple[torch.Tensor, ...]:
        q_nope, q_pe, *caches = split.make_inputs()
        return q_nope, q_pe, torch.cat(caches, dim=-1)

    ours = partial(rk.mla_attention, block_table=table, seq_lens=seq_lens, scale=MLA_SCALE)
    return with_fp8_caches(dataclasses.replace(split, make_inputs=make_inputs, ours=ours), 1)


def cascade(batch: int = 64, shared_keys: int = 16384, own_keys: int = 256) -> Case:
    pages = Pages([shared_keys] + [own_keys] * batch)
    tables = [pages.table[:1], pages.table[1:, : own_keys // PAGE_SIZE].contiguous()]
    seq_lens = [pages.seq_lens[:1], pages.seq_lens[1:].clone()]
    groups = [_steps(1, batch), None]
    wrapper = peers.flashinfer().MultiLevelCascadeAttentionWrapper(2, _workspace(), "NHD")
    wrapper.plan(
        [groups[0], _steps(batch)],
        [_steps(*table.shape) for table in tables],
        [table.flatten() for table in tables],
        [torch.full_like(lengths, PAGE_SIZE) for lengths in seq_lens],
        *(HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE),
        q_data_type=torch.bfloat16,
    )
    return Case(
        make_inputs=lambda: (
            randn(batch, HEADS, HEAD_DIM),
            pages.random_cache(),
            pages.random_cache(),
        ),
        ours=lambda *qkv: rk.cascade_attention(*qkv, tables, seq_lens, cu_seqlens_q=groups),
        baselines=[lambda q, *caches: wrapper.run(q, caches)],
        read_bytes=2 * 2 * (shared_keys + batch * own_keys) * KV_HEADS * HEAD_DIM,
        flops=4 * batch * HEADS * HEAD_DIM * (shared_keys + own_keys),
        tolerance=0.04,
    )


def sparse(tokens: int = 16384, block: int = 128, share: float = 0.1) -> Case:
    blocks = tokens // block
    kept = torch.randperm(blocks**2, device="cuda").view(blocks, blocks) < share * blocks**2

    def reference(*qkv: torch.Tensor) -> torch.Tensor:
        mask = kept.repeat_interleave(block, 0).repeat_interleave(block, 1)
        return rk.attention(*qkv, mask=mask)

    return Case(
        make_inputs=lambda: [randn(tokens, n, HEAD_DIM) for n in (HEADS, KV_HEADS, KV_HEADS)],
        ours=lambda *qkv: rk.sparse_attention(*qkv, kept, block_size=(block, block)),
        baselines=[rk.attention],
        reference=reference,
        read_bytes=2 * tokens * (HEADS + 2 * KV_HEADS) * HEAD_DIM,
        flops=4 * int(kept.sum()) * block**2 * HEADS * HEAD_DIM,
    )


ROWS = [
    Row("mla/h16", 1.05, partial(mla, 16)),
    Row("mla/h128", 1.03, partial(mla, 128)),
    Row("cascade/shared-prefix", 1.1, cascade),
    Row("sparse/block-10pct", 7.5, sparse),
]
