"""How the recurrent and the chunked kernel divide their work.

Times are for 32 heads of 128 x 128.
"""

from typing import NamedTuple

from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2
from rtkernels.runtime.device import KIB, PORTABLE_SHARED_BYTES, Device

MAX_RECURRENT_TOKENS = 8
KEY_VECTOR = 8
THREAD_ROWS = 16
RECURRENT_THREADS = 128

SIDE = 16  # as in fragments.cuh
CHUNK = 32  # as in chunk.cuh
MAX_CHUNKED_KEY_DIM = 128  # a warp's strip of the state takes half as many registers
WARPGROUP_WARPS = 4
MAX_WARPS = 12  # leaves 168 registers for each thread
ROOMY_WARPS = 8  # leaves 255, which saved a decay per channel 6% on an H100
MAX_STAGES = 8
WAVES = 4  # more blocks than that would mostly find no long request, and delay the others


def choose_groups(key_dim: int, vectors: int) -> tuple[int, int]:
    """How many groups of threads share the rows of a state, and how many threads each has.

    Decoding 128 requests on an H200 took 134 us with groups of 16 threads, 139 with 32 and 144
    with 8. With 8 rows a thread, four tokens a request took 35% longer.
    """
    groups = next_power_of_2(ceil_div(key_dim, THREAD_ROWS))
    threads = min(next_power_of_2(vectors) * groups, RECURRENT_THREADS)
    return groups, max(threads, WARP_SIZE) // groups


def choose_prefetch(blocks: int, block_bytes: int, device: Device) -> tuple[int, int]:
    """How many blocks ahead a decode prefetches, and the shared memory that leaves two on an SM.

    On an H100 that took 128 requests from 186 us to 181, changed nothing for 16 and cost 5% for 8.
    With more blocks at once, or further ahead, it lost up to 15%.
    """
    if device.hopper and block_bytes == 32 * KIB and blocks >= 8 * device.multiprocessors:
        return device.multiprocessors, 2 * device.shared_bytes // 5
    return 0, 1


def can_chunk(key_dim: int, value_dim: int) -> bool:
    return key_dim % SIDE == value_dim % SIDE == 0 and key_dim <= MAX_CHUNKED_KEY_DIM


class ChunkTiles(NamedTuple):
    hopper: bool
    state_warps: int
    stages: int
    grid: tuple[int, int]


def choose_chunk_tiles(
    tokens: int,
    requests: int,
    heads: int,
    key_dim: int,
    value_dim: int,
    per_channel: bool,
    device: Device,
) -> ChunkTiles:
    """Narrow blocks while all fit at once, else wide ones, which prepare each chunk less often.

    On an H100 the portable kernel took 219 us for 8,192 tokens with 2 state warps and 420 with 8,
    but 248 and 134 if they were eight requests. A decay per channel makes preparing the bound, so
    Hopper's blocks of 64 columns gain nothing there.
    """
    requests = min(requests, tokens // (MAX_RECURRENT_TOKENS + 1))
    strips = value_dim // SIDE
    hopper = device.hopper and strips % WARPGROUP_WARPS == 0 and not per_channel
    options = [WARPGROUP_WARPS] if hopper else [n for n in (2, 4, 8) if strips % n == 0] or [1]
    fitting = (n for n in options if requests * heads * strips // n <= device.multiprocessors)
    state_warps = next(fitting, options[-1])

    columns = (2 + per_channel) * key_dim + 2 * CHUNK + state_warps * SIDE
    stage_bytes = 2 * CHUNK * columns + KIB  # a Chunk, whose floats take the last KiB
    shared_bytes = device.shared_bytes if device.hopper else PORTABLE_SHARED_BYTES
    warps = ROOMY_WARPS if per_channel and state_warps <= 2 else MAX_WARPS
    stages = min(shared_bytes // stage_bytes, warps - state_warps, MAX_STAGES)

    blocks = heads * strips // state_warps
    rows = min(requests, ceil_div(WAVES * device.multiprocessors, blocks))
    return ChunkTiles(hopper, state_warps, stages, (blocks, rows))
