"""The chunked rule with a warpgroup on each 64 columns of a state (delta_chunked_sm90.cu)."""

from rtkernels.ops.common import wgmma
from rtkernels.ops.recurrent.chunked import CHUNK, SIDE, Problem, portable
from rtkernels.runtime import HOPPER, Device, Implementation, Launch

WARPGROUP_WARPS = 4


def refusal(problem: Problem, device: Device) -> str | None:
    if problem.value_dim % (WARPGROUP_WARPS * SIDE):
        return "value_dim is no multiple of 64"
    if problem.is_deep:
        return "the state and its rounded copy do not fit the registers"
    if problem.per_channel:
        return "with a decay per channel, preparing the chunks is the bound"
    return None


def launch(problem: Problem, device: Device) -> Launch:
    dtype = problem.constants["T"]
    headers = wgmma.headers(*(wgmma.Form(n, dtype, dtype) for n in (2 * CHUNK, problem.key_dim)))
    file = "recurrent/sm90/delta_chunked_sm90.cu"
    return problem.launch(file, WARPGROUP_WARPS, device.shared_bytes, device, headers)


def _with_more_stages(problem: Problem, device: Device) -> Launch:
    return portable(problem, device, device.shared_bytes)


WGMMA = Implementation("wgmma", launch, HOPPER, refusal)
MORE_STAGES = Implementation("mma.sync, staged for Hopper", _with_more_stages, HOPPER)
