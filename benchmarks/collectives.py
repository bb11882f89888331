"""Device time of the collectives between GPUs, with our peer kernels and with NCCL.

    torchrun --standalone --nproc-per-node 8 -m benchmarks.collectives

The shapes are those of DeepSeek-V3. Each time is the slowest rank's.
"""

import argparse
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

import rtkernels as rk
from benchmarks.harness import randn

HIDDEN, TOP_K, RANK_EXPERTS = 7168, 8, 32
CALLS_PER_GRAPH, REPLAYS = 10, 5


def workloads(comm: rk.comm.Communicator, tokens: int) -> dict[str, Callable[[], object]]:
    x, residual, experts = randn(tokens, HIDDEN), randn(tokens, HIDDEN), RANK_EXPERTS * comm.size
    weights, ids = rk.moe_route(randn(tokens, experts), top_k=TOP_K)
    parts = x.view(-1)[: x.numel() // comm.size * comm.size]

    def there_and_back() -> None:
        sent = comm.dispatch(x, weights, ids, num_experts=experts)
        comm.combine(sent.x, sent)

    return {
        "all_reduce": lambda: comm.all_reduce(x),
        "all_reduce_add_rmsnorm": lambda: comm.all_reduce_add_rmsnorm(x, residual),
        "reduce_scatter + all_gather": lambda: comm.all_gather(comm.reduce_scatter(parts)),
        "dispatch + combine": there_and_back,
    }


def time_us(work: Callable[[], object]) -> float:
    """Every rank must replay equally often, so the count cannot follow the time."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            work()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # which also brings the ranks into step
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    us = torch.tensor(1000 * start.elapsed_time(end) / (REPLAYS * CALLS_PER_GRAPH))
    dist.all_reduce(us, dist.ReduceOp.MAX)
    return us.item()


def measure(engine: str, token_counts: list[int]) -> dict[tuple[str, int], float]:
    with rk.comm.Communicator(dist.group.WORLD, engine=engine) as comm:
        return {
            (name, tokens): time_us(work)
            for tokens in token_counts
            for name, work in workloads(comm, tokens).items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.collectives", description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 128, 512, 2048])
    parser.add_argument("--engines", nargs="+", choices=["peer", "nccl"], default=["peer", "nccl"])
    arguments = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    columns = [measure(engine, arguments.tokens) for engine in arguments.engines]
    table = Table("call", "tokens", *(f"{engine} us" for engine in arguments.engines), box=None)
    for name, tokens in sorted(columns[0]):
        table.add_row(name, str(tokens), *(f"{column[name, tokens]:.1f}" for column in columns))
    if dist.get_rank() == 0:
        machine = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        Console(width=120).print(table, f"{dist.get_world_size()} ranks on {machine}", sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
