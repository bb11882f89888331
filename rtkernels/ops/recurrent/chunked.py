"""The launch of the chunked rule (chunk_pipeline.cuh). Times are for 32 heads of 128 x 128."""

from typing import Any, NamedTuple

from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div
from rtkernels.runtime import Device, Implementation, Kernel, Launch
from rtkernels.runtime.device import KIB, PORTABLE_SHARED_BYTES

SIDE = 16  # as in fragments.cuh
CHUNK = 32  # as in chunk.cuh
MAX_KEY_DIM = 128  # a warp's strip of the state takes half as many registers
MAX_SELECTIVE_KEY_DIM = 256  # Falcon-H1's, which fits only ROOMY_WARPS
MAX_WARPS = 12  # leaves 168 registers for each thread
ROOMY_WARPS = 8  # leaves 255, which saved a decay per channel 6% on an H100
MAX_STAGES = 8
WAVES = 4  # more blocks than that would mostly find no long request, and delay the others


class Problem(NamedTuple):
    """`requests` is the most that can be long enough for chunks."""

    requests: int
    heads: int
    key_dim: int
    value_dim: int
    per_channel: bool
    constants: dict[str, Any]
    params: dict[str, Any]

    @property
    def is_deep(self) -> bool:
        return self.key_dim > MAX_KEY_DIM

    def count_blocks(self, state_warps: int) -> int:
        """For one request."""
        return self.heads * (self.value_dim // SIDE) // state_warps

    def launch(
        self,
        file: str,
        state_warps: int,
        shared_bytes: int,
        device: Device,
        headers: dict[str, str] | None = None,
    ) -> Launch:
        """With as many stages, each prepared by a warp, as there is room for."""
        columns = (2 + self.per_channel) * self.key_dim + 2 * CHUNK + state_warps * SIDE
        stage_bytes = 2 * CHUNK * columns + KIB  # a Chunk, whose floats take the last KiB
        needs_room = self.is_deep or (self.per_channel and state_warps <= 2)
        warps = ROOMY_WARPS if needs_room else MAX_WARPS
        stages = min(shared_bytes // stage_bytes, warps - state_warps, MAX_STAGES)
        kernel = Kernel(
            file,
            THREADS=(state_warps + stages) * WARP_SIZE,
            headers=headers,
            STATE_WARPS=state_warps,
            STAGES=stages,
            **self.constants,
        )
        blocks = self.count_blocks(state_warps)
        rows = min(self.requests, ceil_div(WAVES * device.multiprocessors, blocks))
        return Launch(kernel, grid=(blocks, rows), params=self.params)


def takes(key_dim: int, value_dim: int, is_selective: bool) -> bool:
    most = MAX_SELECTIVE_KEY_DIM if is_selective else MAX_KEY_DIM
    return key_dim % SIDE == value_dim % SIDE == 0 and key_dim <= most


def portable(problem: Problem, device: Device, shared_bytes: int = PORTABLE_SHARED_BYTES) -> Launch:
    """Narrow blocks while all fit at once, else wide ones, which prepare each chunk less often.

    On an H100 this took 219 us for 8,192 tokens with 2 state warps and 420 with 8, but 248 and 134
    if they were eight requests.
    """
    counts = (2, 4) if problem.is_deep else (2, 4, 8)
    options = [n for n in counts if problem.value_dim // SIDE % n == 0] or [1]
    sms = device.multiprocessors
    fitting = (n for n in options if problem.requests * problem.count_blocks(n) <= sms)
    state_warps = next(fitting, options[-1])
    return problem.launch("recurrent/delta_chunked.cu", state_warps, shared_bytes, device)


PORTABLE = Implementation("mma.sync", portable)
