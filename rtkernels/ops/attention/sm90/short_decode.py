"""When and how a Hopper GPU does split-KV decoding in one launch of clusters (short_decode.cu).

Clusters save the 2 to 5 us of finding shares and merging splits, but cannot even out requests.
Figures are from an H200, and an H100 agrees, with 32/8 heads of 128 in bfloat16.
"""

import dataclasses
from collections.abc import Iterator

from rtkernels.ops.attention import portable
from rtkernels.ops.attention.problem import Problem
from rtkernels.ops.attention.tiles import FRAGMENT, Tiles, tiles_for
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.runtime import Device, Feature, Implementation, Launch

# Key tiles of one block. With half the SMs idle, clusters tie with stream-K at 8 (batch 1, 4096
# keys: 10.5 us). With all busy they still win at 32 (batch 16, 4096 keys: 64.6 us against 69.0);
# past that, one long request among short ones would cost too much.
MAX_STEPS_WITH_IDLE_SMS = 8
MAX_STEPS = 32


@dataclasses.dataclass(frozen=True)
class Clusters:
    size: int
    tiles: Tiles


def choose_clusters(count: int, keys: int, tiles: Tiles, sms: int) -> Clusters | None:
    """For `count` clusters with so many keys each. None where stream-K is faster."""
    if count > sms:
        return None
    # Only pairs pack two blocks on each SM (batch 8, 1024 keys: 12.4 us in pairs, 16.3 in fours).
    size = next((size for size in (8, 4) if size * count <= sms), 2)
    load = size * count
    if 2 * load <= sms:  # Batch 1, 4096 keys: 8.5 us with twice the warps, against 10.5.
        tiles = dataclasses.replace(tiles, key_warps=2 * tiles.key_warps, blocks_per_sm=1)
        load *= 2
    limit = MAX_STEPS if load >= 0.9 * sms else MAX_STEPS_WITH_IDLE_SMS
    return Clusters(size, tiles) if ceil_div(keys, size * tiles.keys) <= limit else None


def _clusters_for(problem: Problem, device: Device) -> Clusters | None:
    return choose_clusters(
        problem.num_requests * problem.kv_heads,
        problem.likely_max_keys,
        tiles_for(problem, problem.likely_max_queries * problem.group),
        device.multiprocessors,
    )


def refusal(problem: Problem, device: Device) -> str | None:
    if problem.likely_max_queries * problem.group > FRAGMENT:
        return "a request has more than 16 rows for a KV head"
    if problem.options.batch_invariant:
        return "its split of the keys depends on the batch"
    if _clusters_for(problem, device) is None:
        return "with so many requests or keys, stream-K is faster"
    return None


def launches(problem: Problem, device: Device) -> Iterator[Launch]:
    clusters = _clusters_for(problem, device)
    assert clusters is not None
    file = "attention/sm90/short_decode.cu"
    yield Launch(
        portable.kernel(file, problem, clusters.tiles, CLUSTER=clusters.size),
        grid=(clusters.size, problem.kv_heads, problem.num_requests),
        params=portable.params(problem),
        cluster=clusters.size,
    )


IMPLEMENTATION = Implementation(
    "short decode in clusters", launches, Feature.large_clusters, refusal
)
