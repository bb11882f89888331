"""The Hopper GEMM's tiles for a grouped product, and whether x is gathered ahead of it."""

from collections.abc import Iterator

from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div
from rtkernels.ops.common.tma import has_map
from rtkernels.ops.linear import Groups, Problem, groups_params, sm90
from rtkernels.ops.moe.batched import Batched
from rtkernels.runtime import HOPPER, Device, Implementation, Kernel, Launch, Spec

MAX_GATHERED_STRIDE_BYTES = 2**32
GATHER_WARPS = 8
# Peers take a tile of twice the height, whose last one a routed group leaves mostly empty.
MIN_PEER_TILES = 4

# For prepared 4-bit weights. A tile costs only as much as its group fills of it, so the tall one
# suits any larger group. H200, gpt-oss-20b at 1024 tokens: 12% quicker than 256 by 128.
SHORT_TILES = sm90.Tiles(48, 128, weights_are_a=True)
TALL_TILES = sm90.Tiles(160, 192, weights_are_a=True)


def _usable(batched: Batched, device: Device) -> Iterator[sm90.Tiles]:
    problem = batched.problem
    if sm90.has_nibbles(problem):
        yield SHORT_TILES if problem.tokens <= SHORT_TILES.tokens else TALL_TILES
    for tiles in sm90.configs(problem, device, is_grouped=True):
        is_small = batched.is_routed and problem.tokens < MIN_PEER_TILES * tiles.tokens
        if is_small and tiles.token_peers > 1:
            continue
        if not (batched.gathers and tiles.feature_peers > 1):
            yield tiles


def refusal(batched: Batched, device: Device) -> str | None:
    x = batched.problem.x.values
    if batched.gathers and x.strides[1] * x.dtype.itemsize >= MAX_GATHERED_STRIDE_BYTES:
        return "it gathers only rows that are less than 4 GB apart"
    if reason := sm90.refusal(batched.problem, device, is_grouped=True):
        return reason
    return None if any(_usable(batched, device)) else "all its tiles multicast, to no purpose here"


def choose(batched: Batched, device: Device) -> sm90.Tiles:
    return next(_usable(batched, device))


IMPLEMENTATION = Implementation("wgmma", choose, HOPPER, refusal)


def gathers_ahead(tiles: object, problem: Problem) -> bool:
    """Whether a sorted copy of x pays: the helpers gather such tall tiles too slowly."""
    x = problem.x
    is_plain = x.element is None and not x.has_global_per_row and has_map(x.values)
    return is_plain and tiles == TALL_TILES


def gather_launch(x: Spec, copy: Spec, groups: Groups) -> Launch:
    return Launch(
        Kernel("moe/sm90/gather_groups.cu", THREADS=GATHER_WARPS * WARP_SIZE, T=x.dtype),
        grid=(groups.capacity, ceil_div(groups.tile_tokens, GATHER_WARPS)),
        params=dict(x=x, y=copy, groups=groups_params(groups), width=x.shape[-1]),
    )
