import torch

import rtkernels as rk
from benchmarks.harness import Case, Row, randn
from benchmarks.rows.attention.decode import HEAD_DIM, HEADS, KV_HEADS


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


ROWS = [Row("sparse/block-10pct", 7.5, sparse)]
