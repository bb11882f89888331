from functools import partial

import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row
from benchmarks.rows.decode import LLAMA, Heads


def rope(tokens: int, heads: Heads = LLAMA) -> Case:
    """In place. Each token reads a row of its own from a float32 table."""
    apply_rope = peers.flashinfer().apply_rope_with_cos_sin_cache_inplace
    inv_freq = torch.tensor(rk.rope_frequencies(heads.dim, theta=5e5), device="cuda")
    angles = torch.outer(torch.arange(tokens, device="cuda"), inv_freq)
    table = torch.cat([angles.cos(), angles.sin()], dim=-1).float()

    def make_inputs() -> tuple[torch.Tensor, ...]:
        q, k = heads.random_q(tokens), heads.random_kv(tokens)
        return q, k, torch.arange(tokens, dtype=torch.int32, device="cuda"), table.clone()

    def baseline(
        q: torch.Tensor, k: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor
    ) -> object:
        apply_rope(positions, q.flatten(1), k.flatten(1), heads.dim, cos_sin)
        return q, k

    head_bytes = 2 * tokens * (heads.q + heads.kv) * heads.dim
    return Case(
        make_inputs=make_inputs,
        ours=lambda q, k, positions, table: rk.rope(q, k, positions, cos_sin=table, out=(q, k)),
        baselines=[baseline],
        read_bytes=head_bytes + table.nbytes,
        written_bytes=head_bytes,
    )


ROWS = [Row("rope/64", 1.0, partial(rope, 64)), Row("rope/16384", 1.08, partial(rope, 16384))]
