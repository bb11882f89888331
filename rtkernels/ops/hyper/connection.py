"""Manifold-constrained hyper-connections (mHC), as in DeepSeek V4."""

from collections.abc import Iterator
from typing import ClassVar

from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.run_product import (
    RUN,
    RUN_ROWS,
    RUN_STEP,
    STAGE_PADDING,
    WARP_TOKENS,
    room_for_stages,
)
from rtkernels.ops.common.tiling import VECTOR_BYTES, WARP_SIZE, ceil_div, round_up
from rtkernels.ops.hyper.streams import (
    Update,
    block_constants,
    check_eps,
    check_streams,
    norm_params,
    stream_constants,
    update_params,
)
from rtkernels.runtime import FLOATS, A, Array, Device, DType, Kernel, Launch, Op, Spec

MAX_WARPS = 8
MIN_KEEPING_WARPS = 4  # fewer would leave some of an SM's schedulers idle
MAX_BLOCK_TOKENS = 4  # of the collapse
COLLAPSE_THREADS = 768  # on an SM, if tokens are light
LIGHT_TOKEN_BYTES = 128  # of each thread
TERMS = {DType.bfloat16: 1, DType.float16: 2, DType.float32: 3}  # as in common/run_product.cuh
MAX_ITERATIONS = 1000


def hyper_connection(
    streams: A,
    weight: Array,
    scales: Array,
    bias: Array,
    *,
    previous: tuple[Array, Array, Array] | None = None,
    norm_weight: Array | None = None,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    iterations: int = 20,
    batch_invariant: bool = False,
    new_streams: Array | None = None,
) -> tuple[A, ...]:
    """A block's input from the streams, and the gates by which its result will join them.

    A token's logits are `scales * (weight @ rmsnorm(all its streams)) + bias`, to the precision of
    float32. Their three parts give:

    - the input: the sum of the streams, each times `sigmoid(logit) + eps`;
    - `post`: `2 * sigmoid(logit)`;
    - `comb`: each row's softmax, plus `eps`. Its columns and its rows are then divided in turn by
      their sums plus `eps` (Sinkhorn), starting and ending with the columns.

    Args:
        streams: As for `hyper_mix`; say there are `n`.
        weight: `[n + n + n * n, n * hidden]`. This and the next two may have any float dtype.
        scales: `[3]`, one for each part.
        bias: `[n + n + n * n]`.
        previous: `(y, post, comb)` of the block before. The streams then first go through
            `hyper_mix`, in place and in the same kernel.
        norm_weight: `[hidden]`. With it, the input is returned after `rmsnorm`.
        norm_eps: For both norms.
        eps: As above.
        iterations: How often the columns are divided.
        batch_invariant: A token's bits do not depend on how many tokens there are. Today's kernels
            give that without it too.
        new_streams: With `previous`, as for `hyper_mix`.

    Returns:
        The input, `[tokens, hidden]`; float32 `post` and `comb`; and with `previous`, the streams
        that were written.

    Example:
        >>> streams, weight = xp.asarray([[[2], [6]]], "float16"), xp.zeros((8, 2), "float32")
        >>> scales, bias = xp.ones(3, "float32"), xp.zeros(8, "float32")
        >>> x, post, comb = rk.hyper_connection(streams, weight, scales, bias, eps=0.0)
        >>> x.tolist(), post.tolist(), comb.tolist()
        ([[4.0]], [[1.0, 1.0]], [[[0.5, 0.5], [0.5, 0.5]]])
    """
    shared = streams, weight, scales, bias, norm_weight, norm_eps, eps, batch_invariant
    return HyperConnection.call(*shared, iterations, previous, new_streams)


def hyper_head(
    streams: A,
    weight: Array,
    scales: Array,
    bias: Array,
    *,
    norm_weight: Array | None = None,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    batch_invariant: bool = False,
) -> A:
    """The first part of `hyper_connection` alone, which ends the streams after the last layer.

    Args:
        streams: As for `hyper_mix`; say there are `n`.
        weight: `[n, n * hidden]`.
        scales: `[1]`.
        bias: `[n]`.
        norm_weight, norm_eps, eps, batch_invariant: As for `hyper_connection`.

    Returns:
        `[tokens, hidden]`.

    Example:
        >>> streams, weight = xp.asarray([[[2], [6]]], "float16"), xp.zeros((2, 2), "float32")
        >>> rk.hyper_head(streams, weight, xp.ones(1, "float32"), xp.zeros(2, "float32")).tolist()
        [[4.0]]
    """
    options = norm_weight, norm_eps, eps, batch_invariant
    return HyperHead.call(streams, weight, scales, bias, *options)[0]


class HyperConnection(Op):
    streams: Spec
    weight: Spec
    scales: Spec
    bias: Spec
    norm_weight: Spec | None
    norm_eps: float
    eps: float
    batch_invariant: bool
    iterations: int = 1
    previous: tuple[Spec, Spec, Spec] | None = None
    new_streams: Spec | None = None

    in_place = {"new_streams": "streams"}
    is_head: ClassVar[bool] = False

    def check(self) -> tuple[Spec, ...]:
        tokens, count, hidden = check_streams(self.streams)
        gates = [] if self.is_head else [(tokens, count), (tokens, count, count)]
        features = count if self.is_head else count * (2 + count)
        self.weight.require(FLOATS, (features, count * hidden))
        self.scales.require(FLOATS, (1 + len(gates),))
        self.bias.require(FLOATS, (features,))
        if self.norm_weight is not None:
            self.norm_weight.require(FLOATS, (hidden,))
        check_eps("norm_eps", self.norm_eps)
        check_eps("eps", self.eps)
        check_range("iterations", self.iterations, 1, MAX_ITERATIONS)
        x = Spec((tokens, hidden), self.streams.dtype)
        results = x, *(Spec(shape, DType.float32) for shape in gates)
        if self.previous is not None:
            return *results, Update(*self.previous).check(self.streams, self.new_streams)
        if self.new_streams is not None:
            raise ValueError("new_streams is given, but there is no previous block to add")
        return results

    def plan(self, results: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        tokens, _, hidden = self.streams.shape
        warps, keeps_weight = self._choose_warps(device)
        splits = ceil_div(hidden, warps * RUN_STEP)
        partials = Spec((tokens, splits, self.bias.size + 1), DType.float32)
        written = results[-1] if self.previous else None
        yield self._projection(written, partials, warps, keeps_weight, device)
        yield self._collapse(written or self.streams, partials, results, device)

    def _choose_warps(self, device: Device) -> tuple[int, bool]:
        """How many the projection has room for, and whether with the weight's terms."""
        (_, count, hidden), features = self.streams.shape, self.bias.size
        slices = round_up(ceil_div(features, RUN_ROWS) * TERMS[self.weight.dtype], 2)
        weight_bytes = count * slices * RUN_ROWS * RUN_STEP * DType.bfloat16.itemsize
        row_bytes = (count + 1) * RUN_STEP * self.streams.dtype.itemsize + 4 * (features + 1)
        room = room_for_stages(device) - WARP_TOKENS * (count + 1) * (STAGE_PADDING + 4 * count)
        with_weight = room // (WARP_TOKENS * row_bytes + weight_bytes)
        keeps_weight = with_weight >= MIN_KEEPING_WARPS
        without = room // (WARP_TOKENS * row_bytes + WARP_SIZE * VECTOR_BYTES)
        warps = with_weight if keeps_weight else without
        return min(warps, MAX_WARPS, ceil_div(hidden, RUN_STEP)), keeps_weight

    def _projection(
        self, written: Spec | None, partials: Spec, warps: int, keeps_weight: bool, device: Device
    ) -> Launch:
        tokens, splits, _ = partials.shape
        teams = min(ceil_div(tokens, WARP_TOKENS), max(device.multiprocessors // splits, 1))
        update = Update(*self.previous) if self.previous else None
        y, _, comb = update or (None, None, None)
        kernel = Kernel(
            "hyper/hyper_project.cu",
            THREADS=warps * WARP_SIZE,
            Weight=self.weight.dtype,
            FEATURES=self.bias.size,
            UPDATES=update is not None,
            KEEPS_WEIGHT=keeps_weight,
            **stream_constants(self.streams, self.weight, y, written, comb=comb),
        )
        params = dict(
            streams=self.streams,
            update=update_params(update, written),
            weight=self.weight,
            partials=partials,
            tokens=tokens,
            hidden=self.streams.shape[2],
        )
        return Launch(kernel, grid=(splits, teams), params=params)

    def _collapse(
        self, streams: Spec, partials: Spec, results: tuple[Spec, ...], device: Device
    ) -> Launch:
        post, comb = (None, None) if self.is_head else results[1:3]
        tokens, sms = streams.shape[0], device.multiprocessors
        constants = block_constants(streams, self.norm_weight)
        threads = constants["THREADS"]
        token_bytes = constants["TILES"] * streams.shape[1] * RUN * streams.dtype.itemsize
        blocks = min(COLLAPSE_THREADS // threads, 8) if token_bytes <= LIGHT_TOKEN_BYTES else 1
        most_tokens = min(threads // WARP_SIZE, MAX_BLOCK_TOKENS)
        block_tokens = max(min(ceil_div(tokens, blocks * sms), most_tokens), 1)
        roles = 2 if tokens <= sms and not self.is_head else 1  # which saves a decode 1 us
        kernel = Kernel(
            "hyper/hyper_collapse.cu",
            FEATURES=self.bias.size,
            **stream_constants(streams, self.norm_weight, results[0]),
            MIN_BLOCKS=blocks,
            **constants,
        )
        params = dict(
            streams=streams,
            partials=partials,
            scales=self.scales,
            bias=self.bias,
            norm=norm_params(self.norm_weight, self.norm_eps),
            x=results[0],
            post=post,
            comb=comb,
            hidden=streams.shape[2],
            tokens=tokens,
            block_tokens=block_tokens,
            splits=partials.shape[1],
            iterations=self.iterations,
            eps=self.eps,
        )
        return Launch(kernel, grid=(ceil_div(tokens, block_tokens), roles), params=params)


class HyperHead(HyperConnection):
    is_head = True
