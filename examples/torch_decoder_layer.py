"""A Llama decoder layer on a paged cache, as one graph under `torch.compile`.

Without a GPU, run it with RTKERNELS_SIMULATE=1.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import rtkernels as rk

WIDTH, INNER, HEADS, KV_HEADS, HEAD_DIM = 256, 512, 4, 2, 64
PAGE_SIZE, PAGES_PER_REQUEST = 16, 4


class Batch(NamedTuple):
    """Where each request's new token stands."""

    positions: Tensor
    slots: Tensor
    block_table: Tensor
    seq_lens: Tensor


def random_weight(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter((torch.randn(rows, columns) / columns**0.5).bfloat16())


class DecoderLayer(nn.Module):
    def __init__(self, pages: int) -> None:
        super().__init__()
        self.attention_norm = nn.Parameter(torch.ones(WIDTH))
        self.qkv = random_weight((HEADS + 2 * KV_HEADS) * HEAD_DIM, WIDTH)
        self.output = random_weight(WIDTH, HEADS * HEAD_DIM)
        self.mlp_norm = nn.Parameter(torch.ones(WIDTH))
        self.gate_up = random_weight(2 * INNER, WIDTH)
        self.down = random_weight(WIDTH, INNER)
        self.inv_freq = nn.Buffer(torch.tensor(rk.rope_frequencies(HEAD_DIM, theta=10000.0)))
        self.k_cache = nn.Buffer(torch.zeros(pages, PAGE_SIZE, KV_HEADS, HEAD_DIM).bfloat16())
        self.v_cache = nn.Buffer(torch.zeros_like(self.k_cache))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = rk.linear(rk.rmsnorm(x, self.attention_norm), self.qkv)
        q, k, v = qkv.unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        q, k = rk.rope(q, k, batch.positions, inv_freq=self.inv_freq)
        rk.write_kv_cache(k, v, self.k_cache, self.v_cache, batch.slots)
        heads = rk.paged_attention(q, self.k_cache, self.v_cache, batch.block_table, batch.seq_lens)
        hidden, residual = rk.add_rmsnorm(
            x, rk.linear(heads.flatten(1), self.output), self.mlp_norm
        )
        return residual + rk.linear(rk.gated_activation(rk.linear(hidden, self.gate_up)), self.down)


def batch_at(position: int, requests: int) -> Batch:
    block_table = torch.arange(requests * PAGES_PER_REQUEST).view(requests, -1)
    positions = torch.full((requests,), position)
    slots = block_table[:, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
    return Batch(positions, slots, block_table, positions + 1)


@torch.inference_mode()
def main(requests: int = 3, steps: int = 4) -> None:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        eager = DecoderLayer(requests * PAGES_PER_REQUEST)
        twin = DecoderLayer(requests * PAGES_PER_REQUEST)
        inputs = [
            (torch.randn(requests, WIDTH).bfloat16(), batch_at(i, requests)) for i in range(steps)
        ]
    twin.load_state_dict(eager.state_dict())
    compiled = torch.compile(twin, fullgraph=True)
    for position, (x, batch) in enumerate(inputs):
        difference = (compiled(x, batch) - eager(x, batch)).abs().max()
        print(f"position {position}: compiled and eager differ by {difference:g}")


if __name__ == "__main__":
    main()
