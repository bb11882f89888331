from functools import partial

import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row, randn
from benchmarks.rows.attention.decode import LLAMA, Heads

Q_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128


def cos_sin_table(rows: int, rotary_dim: int) -> torch.Tensor:
    inv_freq = torch.tensor(rk.rope_frequencies(rotary_dim, theta=5e5), device="cuda")
    angles = torch.outer(torch.arange(rows, device="cuda"), inv_freq)
    return torch.cat([angles.cos(), angles.sin()], dim=-1).float()


def rope(tokens: int, heads: Heads = LLAMA) -> Case:
    """In place. Each token reads a row of its own from a float32 table."""
    apply_rope = peers.flashinfer().apply_rope_with_cos_sin_cache_inplace
    table = cos_sin_table(tokens, heads.dim)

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


def qk_norm_rope(tokens: int, *, against_floor: bool = False) -> Case:
    """Into shuffled pages of 16. The baseline is the four ops of ours that it replaces."""
    table, pages = cos_sin_table(tokens, HEAD_DIM), -(-tokens // 16)

    def make_inputs() -> tuple[torch.Tensor, ...]:
        caches = [randn(pages, 16, KV_HEADS, HEAD_DIM) for _ in "kv"]
        positions = torch.arange(tokens, device="cuda")
        slots = 16 * torch.randperm(pages, device="cuda")[positions // 16] + positions % 16
        qkv = randn(tokens, Q_HEADS + 2 * KV_HEADS, HEAD_DIM)
        return randn(HEAD_DIM), table.clone(), qkv, positions.int(), *caches, slots.int()

    def ours(weight: torch.Tensor, cos_sin: torch.Tensor, *arrays: torch.Tensor) -> object:
        return rk.qk_norm_rope(*arrays, q_weight=weight, k_weight=weight, cos_sin=cos_sin)

    def separate(weight: torch.Tensor, cos_sin: torch.Tensor, *arrays: torch.Tensor) -> object:
        qkv, positions, *caches_and_slots = arrays
        q, k, v = qkv.split([Q_HEADS, KV_HEADS, KV_HEADS], dim=1)
        q, k = rk.rope(rk.rmsnorm(q, weight), rk.rmsnorm(k, weight), positions, cos_sin=cos_sin)
        return q, *rk.write_kv_cache(k, v, *caches_and_slots)

    head_bytes = 2 * tokens * (Q_HEADS + 2 * KV_HEADS) * HEAD_DIM
    return Case(
        make_inputs=make_inputs,
        ours=ours,
        baselines=[] if against_floor else [separate],
        reference=separate,
        read_bytes=head_bytes + table.nbytes,
        written_bytes=head_bytes,
    )


ROWS = [
    Row("rope/64", 1.0, partial(rope, 64)),
    Row("rope/16384", 1.08, partial(rope, 16384)),
    Row("qk_norm_rope/1", 0, partial(qk_norm_rope, 1)),
    Row("qk_norm_rope/64", 0, partial(qk_norm_rope, 64)),
    Row("qk_norm_rope/8192", 0.9, partial(qk_norm_rope, 8192, against_floor=True)),
]
