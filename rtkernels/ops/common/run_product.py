"""Products whose operands go straight to registers (common/run_product.cuh)."""

from rtkernels.ops.common.tiling import ceil_div
from rtkernels.runtime import Device, Feature
from rtkernels.runtime.device import PORTABLE_SHARED_BYTES

RUN, RUN_STEP, RUN_ROWS = 8, 32, 8
WARP_TOKENS = 2 * RUN_ROWS
STAGE_PADDING = 64  # the most bytes that common/run_stage.cuh adds to a row
WARPS_PER_SM = 32  # a few times as many as run at once, so that the last wave counts for little
INVARIANT_SPLITS = 16


def room_for_stages(device: Device) -> int:
    """The shared memory that a block may take."""
    return device.shared_bytes if Feature.wgmma in device.features else PORTABLE_SHARED_BYTES


def split_depth(
    depth: int, warps: int, most_splits: int, device: Device, batch_invariant: bool
) -> int:
    """How much of the depth a warp takes, so that the card is full. `warps` share each split."""
    filling = ceil_div(WARPS_PER_SM * device.multiprocessors, max(warps, 1))
    splits = INVARIANT_SPLITS if batch_invariant else min(filling, most_splits)
    return max(ceil_div(ceil_div(depth, RUN_STEP), splits), 1) * RUN_STEP
