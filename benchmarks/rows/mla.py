import dataclasses
from functools import partial
from typing import Any

import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row, randn
from benchmarks.rows.attention.decode import (
    steps,
    with_fp8_caches,
    workspace,
)

LATENT_DIM, PE_DIM, MLA_PAGE_SIZE, MLA_SCALE = 512, 64, 64, 192**-0.5


def _mla_pages(batch: int, keys: int) -> tuple[torch.Tensor, torch.Tensor]:
    pages = torch.randperm(batch * keys // MLA_PAGE_SIZE, dtype=torch.int32, device="cuda")
    return pages.view(batch, -1), torch.full((batch,), keys, dtype=torch.int32, device="cuda")


def mla(heads: int, batch: int = 64, keys: int = 4096, backend: str = "fa3") -> Case:
    """FlashInfer's plan is made on the host beforehand, and is not timed."""
    width = keys // MLA_PAGE_SIZE
    table, seq_lens = _mla_pages(batch, keys)
    wrapper = peers.flashinfer().mla.BatchMLAPagedAttentionWrapper(workspace(), backend=backend)
    lists = steps(batch), steps(batch, width), table.flatten(), seq_lens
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


def fp8_queries(heads: int, batch: int = 64, keys: int = 4096) -> Case:
    """And an e4m3 cache, against our own kernel on their 16-bit values in a split cache."""
    table, seq_lens = _mla_pages(batch, keys)
    attend = partial(rk.mla_attention, block_table=table, seq_lens=seq_lens, scale=MLA_SCALE)
    scale, widths = torch.ones(1, device="cuda"), [LATENT_DIM, PE_DIM]

    def make_inputs() -> tuple[list[Any], list[Any]]:
        q, cache = (
            randn(*leading, sum(widths)).to(torch.float8_e4m3fn)
            for leading in ((batch, heads), (table.numel(), MLA_PAGE_SIZE))
        )
        q_nope, q_pe = q.split(widths, -1)
        codes = [rk.Quantized(q_nope, scale, rk.FP8_TENSOR), q_pe]
        plain = [part.bfloat16().contiguous() for x in (q, cache) for part in x.split(widths, -1)]
        return [*codes, rk.Quantized(cache, scale, rk.FP8_TENSOR)], plain

    return Case(
        make_inputs=make_inputs,
        ours=lambda quantized, _: attend(*quantized),
        baselines=[lambda _, plain: attend(*plain[:3], pe_cache=plain[3])],
        read_bytes=batch * (keys + heads) * sum(widths),
        flops=batch * heads * keys * (2 * LATENT_DIM + PE_DIM),
        tolerance=0.04,
    )


ROWS = [
    Row("mla/h16", 1.05, partial(mla, 16)),
    Row("mla/h128", 1.03, partial(mla, 128)),
    Row("mla/fp8-h128", 1.3, partial(fp8_queries, 128)),
]
