"""Summaries and draws in one kernel (sample_sm90.cu), if there is enough reading to hide the draws.

On an H100, with top-p, 256 float32 rows of 128,256 took 69 µs against 73, and 1024 took 220
against 244. It lost 3% at 256 with top-k, 25% in bfloat16, and 5% on 512 rows of 65,792.
"""

from collections.abc import Iterator

from rtkernels.ops.sampling.chunks import RowJob
from rtkernels.runtime import Device, DType, Feature, Implementation, Launch

CLUSTER, WARP_CHUNKS = 4, 4
MIN_CHUNKS, MAX_CHUNKS = 448, 2048


def refusal(job: RowJob, device: Device) -> str | None:
    rows = job.rows
    if rows.constants["T"] is not DType.float32:
        return "it is slower with 16-bit rows"
    if job.params["filters"]["top_k"] not in (0, -1):
        return "it is slower with top_k"
    if not MIN_CHUNKS <= rows.chunks <= MAX_CHUNKS:
        return "it takes rows of 114,433 to 524,288 tokens"
    if rows.results * rows.chunks * rows.chunk_bytes <= device.l2_bytes:
        return "the batch fits in L2, where two kernels are faster"
    return None


def launches(job: RowJob, device: Device) -> Iterator[Launch]:
    file = "sampling/sm90/sample_sm90.cu"
    yield job.rows.per_row(file, job.params, CLUSTER, WARP_CHUNKS=WARP_CHUNKS)


IMPLEMENTATION = Implementation("one kernel of clusters", launches, Feature.large_clusters, refusal)
