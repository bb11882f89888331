import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row, randn
from benchmarks.rows.attention.decode import (
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    PAGE_SIZE,
    Pages,
    steps,
    workspace,
)


def cascade(batch: int = 64, shared_keys: int = 16384, own_keys: int = 256) -> Case:
    pages = Pages([shared_keys] + [own_keys] * batch)
    tables = [pages.table[:1], pages.table[1:, : own_keys // PAGE_SIZE].contiguous()]
    seq_lens = [pages.seq_lens[:1], pages.seq_lens[1:].clone()]
    groups = [steps(1, batch), None]
    wrapper = peers.flashinfer().MultiLevelCascadeAttentionWrapper(2, workspace(), "NHD")
    wrapper.plan(
        [groups[0], steps(batch)],
        [steps(*table.shape) for table in tables],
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


ROWS = [Row("cascade/shared-prefix", 1.1, cascade)]
