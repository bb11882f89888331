"""Two Llama layers, split over two processes, give what one process gives.

Each rank holds half of the heads and half of the MLP, so a layer needs two all-reduces, each fused
with the norm after it. The weights are random. The ranks share a GPU if there is only one.
Run it as `python -m examples.tensor_parallel`; without a GPU, with RTKERNELS_SIMULATE=1.
"""

import concurrent.futures
import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import rtkernels as rk
from examples.llm.arrays import SIMULATED, upload, xp

LAYERS, TOKENS, WIDTH, HEADS, HEAD_DIM, INNER = 2, 5, 640, 4, 64, 256


def shard_of_layer(rng: np.random.Generator, rank: int, size: int) -> list[Any]:
    """Products that start a block are split by their rows, and those that end it by columns."""

    def shard(*shape: int, axis: int) -> Any:
        whole = rng.standard_normal(shape) * shape[-1] ** -0.5
        own = np.split(whole, size, axis)[rank]
        return upload(own.reshape(-1, own.shape[-1]), "float16")

    return [
        shard(3, HEADS * HEAD_DIM, WIDTH, axis=1),
        shard(WIDTH, HEADS * HEAD_DIM, axis=1),
        shard(2, INNER, WIDTH, axis=1),
        shard(WIDTH, INNER, axis=1),
    ]


def forward(comm: rk.comm.Communicator) -> np.ndarray:
    rng = np.random.default_rng(0)
    residual = upload(rng.standard_normal((TOKENS, WIDTH)), "float16")
    x = rk.rmsnorm(residual)
    for _ in range(LAYERS):
        qkv_weight, out_weight, gate_up, down = shard_of_layer(rng, comm.rank, comm.size)
        qkv = rk.linear(x, qkv_weight).reshape(TOKENS, 3, -1, HEAD_DIM)
        heads = rk.attention(qkv[:, 0], qkv[:, 1], qkv[:, 2], causal=True)
        partial = rk.linear(heads.reshape(TOKENS, -1), out_weight)
        x, residual = comm.all_reduce_add_rmsnorm(partial, residual)
        partial = rk.linear(rk.gated_activation(rk.linear(x, gate_up)), down)
        x, residual = comm.all_reduce_add_rmsnorm(partial, residual)
    return np.array(x.tolist())


def run_rank(rank: int, pipe: Connection) -> np.ndarray:
    """An engine would pass its torch.distributed group in place of `all_gather`."""

    def all_gather(message: bytes) -> list[bytes]:
        pipe.send_bytes(message)
        return [message, pipe.recv_bytes()] if rank == 0 else [pipe.recv_bytes(), message]

    if not SIMULATED:
        xp.cuda.Device(rank % xp.cuda.runtime.getDeviceCount()).use()
    with rk.comm.Communicator(all_gather) as comm:
        return forward(comm)


def main() -> list[np.ndarray]:
    with rk.comm.Communicator(lambda message: [message]) as alone:
        whole = forward(alone)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(2, context) as processes:
        first, second = processes.map(run_rank, range(2), context.Pipe())
    print(f"the two ranks differ from each other by {abs(first - second).max():g}")
    print(f"and from one rank by {abs(first - whole).max():.2g}, in values of size 1")
    return [whole, first, second]


if __name__ == "__main__":
    main()
