"""Softmax with one read, by a cluster that holds the row in its registers (softmax_sm90.cu)."""

from collections.abc import Iterator
from typing import Any

from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2
from rtkernels.ops.sampling.chunks import RowJob
from rtkernels.runtime import Device, Feature, Implementation, Kernel, Launch

MAX_CLUSTER = 8
MIN_WARP_CHUNKS, MAX_WARP_CHUNKS = 4, 20


def choose_tiles(chunks: int) -> dict[str, Any] | None:
    """The tiles with which a cluster holds a row in its registers, if one can.

    Small blocks leave the most registers to the rows: for 64 rows of 128,256 on an H200, 128
    threads took 20.6 µs, 256 took 22.1 and 1024 took 31.8.
    """
    for threads in (128, 256):
        warps = threads // WARP_SIZE
        cluster = min(next_power_of_2(ceil_div(chunks, MIN_WARP_CHUNKS * warps)), MAX_CLUSTER)
        if (warp_chunks := ceil_div(chunks, cluster * warps)) <= MAX_WARP_CHUNKS:
            return dict(THREADS=threads, CLUSTER=cluster, WARP_CHUNKS=warp_chunks)
    return None


def refusal(job: RowJob, device: Device) -> str | None:
    return None if choose_tiles(job.rows.chunks) else "a row does not fit a cluster's registers"


def launches(job: RowJob, device: Device) -> Iterator[Launch]:
    tiles = choose_tiles(job.rows.chunks)
    assert tiles is not None
    yield Launch(
        Kernel("sampling/sm90/softmax_sm90.cu", **tiles, **job.rows.constants),
        grid=job.rows.results * tiles["CLUSTER"],
        cluster=tiles["CLUSTER"],
        params=dict(job.params, distributions=job.rows.distributions),
    )


IMPLEMENTATION = Implementation("one kernel of clusters", launches, Feature.large_clusters, refusal)
