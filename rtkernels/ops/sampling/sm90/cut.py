"""A cluster finds a row's cut, in a batch that would leave SMs idle (find_cut_sm90.cu).

For top-p on rows of 128,256 on an H100, 1, 2 and 8 blocks took 62, 41 and 24 µs with one row,
70, 48 and 38 with 16, 76, 55 and 60 with 32, and 177, 159 and 190 with 128.
"""

from rtkernels.ops.sampling.chunks import RowJob
from rtkernels.runtime import Device, Feature, Implementation, Launch

MAX_CLUSTER = 8
MIN_CHUNKS = 128


def refusal(job: RowJob, device: Device) -> str | None:
    if job.rows.chunks < MIN_CHUNKS:
        return "the rows are too short to share"
    if job.rows.results > device.multiprocessors:
        return "a block for each row already fills the GPU"
    return None


def launch(job: RowJob, device: Device) -> Launch:
    cluster = MAX_CLUSTER if job.rows.results * MAX_CLUSTER <= device.multiprocessors else 2
    return job.rows.per_row("sampling/sm90/find_cut_sm90.cu", job.params, cluster)


IMPLEMENTATION = Implementation("a cluster for each row", launch, Feature.large_clusters, refusal)
