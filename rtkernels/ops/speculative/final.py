"""The bonus or recovered token after the accepted drafts, for chains and trees alike.

A walk over the draft reads single probabilities, and leaves where it stopped. Only that row is then
read whole.
"""

from collections.abc import Iterator
from typing import TypeAlias

from rtkernels.ops.common.tiling import WARP_SIZE, round_up
from rtkernels.ops.common.views import with_trailing_axes
from rtkernels.ops.sampling import Chunking, Input, check_seeds, seeds
from rtkernels.runtime import ALL_FLOATS, DType, Kernel, Launch, Spec

MAX_DRAFTS = 1024
STOP_WORDS = 2  # as in speculative/stop.cuh

Seed: TypeAlias = Spec | int | None
Uniforms: TypeAlias = tuple[Spec, Spec | None] | None


def check_randomness(
    seed: Seed, offset: Seed, uniforms: Uniforms, drafts: Spec, exponentials: Spec | None = None
) -> None:
    if uniforms is None:
        check_seeds(seed, offset, drafts.shape[0])
        return
    if seed is not None or offset is not None:
        raise ValueError("uniforms is given; expected seed and offset to be None then")
    given, final = uniforms
    given.require(ALL_FLOATS, drafts.shape)
    if final is None and exponentials is None:
        raise TypeError("uniforms[1] is None; expected an array, to draw the final token with")
    if final is not None and exponentials is not None:
        raise ValueError("exponentials is given; expected uniforms[1] to be None then")
    if final is not None:
        final.require(ALL_FLOATS, drafts.shape[:1])


def float_table(array: Spec | None) -> dict[str, object]:
    """The `FloatTable` of speculative/float_table.cuh."""
    if array is None:
        return dict(elements=None, strides=(0, 0, 0))
    return dict(elements=array.view((2,), (1,)), strides=with_trailing_axes(array, 3).strides)


def coins(seed: Seed, offset: Seed, uniforms: Uniforms) -> dict[str, object]:
    """The `Coins` of speculative/coins.cuh."""
    given, final = uniforms or (None, None)
    return dict(seeds=seeds(seed, offset), given=float_table(given), given_final=final)


def new_stops(batch: int, max_rejected: int) -> Spec:
    return Spec((batch, STOP_WORDS + round_up(max_rejected, STOP_WORDS)), DType.int32)


def draw_final(
    target: Spec,
    draft: Spec | None,
    stops: Spec,
    exponentials: Spec | None = None,
    **params: object,
) -> Iterator[Launch]:
    """`params` are the coins, and the tokens and their count as the walk left them."""
    batch, _, vocabulary = target.shape
    chunking = Chunking(target, Input.probs, batch, draft, exponentials)
    chunking.constants["RACES"] = exponentials is not None
    shared = dict(
        residuals=dict(
            target=target,
            draft=draft,
            exponentials=exponentials,
            stops=stops,
            vocabulary=vocabulary,
        ),
        masses=Spec((batch, chunking.chunks), DType.float32),
    )
    yield chunking.spread("speculative/weigh_residual.cu", shared)
    kernel = Kernel("speculative/draw_final.cu", THREADS=WARP_SIZE, **chunking.constants)
    yield Launch(kernel, grid=batch, params={**shared, **params})
