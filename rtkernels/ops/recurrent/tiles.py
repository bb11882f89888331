"""How the recurrent kernel divides its work. Times are for 32 heads of 128 x 128."""

from typing import NamedTuple

from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2
from rtkernels.runtime import Implementation

MAX_RECURRENT_TOKENS = 8
KEY_VECTOR = 8
THREAD_ROWS = 16
RECURRENT_THREADS = 128


def choose_groups(key_dim: int, vectors: int) -> tuple[int, int]:
    """How many groups of threads share the rows of a state, and how many threads each has.

    Decoding 128 requests on an H200 took 134 us with groups of 16 threads, 139 with 32 and 144
    with 8. With 8 rows a thread, four tokens a request took 35% longer.
    """
    groups = next_power_of_2(ceil_div(key_dim, THREAD_ROWS))
    threads = min(next_power_of_2(vectors) * groups, RECURRENT_THREADS)
    return groups, max(threads, WARP_SIZE) // groups


class States(NamedTuple):
    """How the blocks divide the states."""

    blocks: int
    block_bytes: int
    is_plain_decode: bool


class Prefetch(NamedTuple):
    """How many blocks ahead each prefetches, and the shared memory that keeps others off its SM."""

    ahead: int = 0
    min_shared_bytes: int = 1


NO_PREFETCH: Implementation[States, Prefetch] = Implementation("plain", lambda *_: Prefetch())
