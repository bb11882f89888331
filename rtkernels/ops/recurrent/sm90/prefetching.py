"""A decode whose blocks have TMA bring a later block's state into L2.

With 32 heads of 128 x 128 on an H100, that took 128 requests from 186 us to 181, changed nothing
for 16 and cost 5% for 8. With more blocks at once, or further ahead, it lost up to 15%.
"""

from rtkernels.ops.recurrent.tiles import Prefetch, States
from rtkernels.runtime import HOPPER, Device, Implementation
from rtkernels.runtime.device import KIB

BLOCK_BYTES = 32 * KIB
MIN_WAVES = 8


def refusal(states: States, device: Device) -> str | None:
    if not states.is_plain_decode:
        return "it takes one token a request, on dense states that are updated in place"
    if states.block_bytes != BLOCK_BYTES:
        return "a block's part of a state is not 32 KB"
    if states.blocks < MIN_WAVES * device.multiprocessors:
        return "it gains nothing with so few requests"
    return None


def _a_wave_ahead(states: States, device: Device) -> Prefetch:
    two_on_an_sm = 2 * device.shared_bytes // 5
    return Prefetch(device.multiprocessors, two_on_an_sm)


IMPLEMENTATION = Implementation("prefetching", _a_wave_ahead, HOPPER, refusal)
