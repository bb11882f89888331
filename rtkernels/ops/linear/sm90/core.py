"""The Hopper GEMM (linear/sm90/linear_sm90.cu): its tiles, and their launch."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.common import wgmma
from rtkernels.ops.common.formats import Element
from rtkernels.ops.common.tiling import ceil_div, divisor
from rtkernels.ops.common.tma import has_map
from rtkernels.ops.linear.groups import Groups, groups_params
from rtkernels.ops.linear.problem import Problem
from rtkernels.ops.linear.sm90.methods import (
    GATE_GROUP,
    LINE_BYTES,
    Method,
    as_loaded,
    copy_launch,
    has_nibbles,
    keeps_units,
    method_for,
    scales_adjoin,
)
from rtkernels.runtime import Device, DType, Kernel, Launch, Spec, TensorMap
from rtkernels.runtime.device import RESERVED_SHARED_BYTES

WGMMA_ROWS = 64
WARP_ROWS = 16
MAX_SLICE_ROWS = 128
MAX_PANEL_SIDE = 64
MIN_PANEL_SIZE = 256  # what one stmatrix stores
# For prepared 4-bit weights. H200, gpt-oss-20b's experts at 128 tokens: 260 us with two blocks on
# an SM, and 234 with steps of two lines as well.
MAX_PAIRED_TOKENS = 48
MAX_TWO_LINE_TOKENS = 128
SHORT_PARTS, TALL_PARTS = 2, 4  # with more, ptxas serializes the products
BAND_TOKENS = 2048  # H200, 8192 cubed: 1024 to 4096 are within 0.1% of each other


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A block's tile and its cluster, in the terms of linear/sm90/tiles.cuh."""

    tokens: int
    features: int
    weights_are_a: bool = False
    peers: int = 1
    splits: int = 1
    shares_x: bool = False

    def __post_init__(self) -> None:
        assert self.a_rows % WGMMA_ROWS == 0, "the kernel would wait for ever"

    @property
    def a_rows(self) -> int:
        return self.features if self.weights_are_a else self.tokens

    @property
    def b_rows(self) -> int:
        return self.tokens if self.weights_are_a else self.features

    @property
    def slice_rows(self) -> int:
        """Of B, in one of the promoted method's products."""
        return self.b_rows // ceil_div(self.b_rows, MAX_SLICE_ROWS)

    def scale_span(self, gated: bool) -> int:
        """How many outputs must share each of the weight's scales, if x is quantized too."""
        if gated:
            return self.features // 2
        is_sliced = self.slice_rows < self.b_rows
        return math.gcd(self.features, MAX_SLICE_ROWS) if is_sliced else self.features

    @property
    def token_peers(self) -> int:
        """Blocks that load the weights between them."""
        return 1 if self.shares_x else self.peers

    @property
    def feature_peers(self) -> int:
        """Blocks that load x between them."""
        return self.peers if self.shares_x else 1

    @property
    def cluster(self) -> int:
        return self.peers * self.splits

    def counts(self, tokens: int, features: int) -> tuple[int, int]:
        """How many clusters' tiles cover the tokens, and the features."""
        return (
            ceil_div(tokens, self.tokens * self.token_peers),
            ceil_div(features, self.features * self.feature_peers),
        )

    def _step_lines(self, problem: Problem) -> int:
        return 2 if has_nibbles(problem) and self.tokens <= MAX_TWO_LINE_TOKENS else 1

    def _steps(self, problem: Problem) -> int:
        return ceil_div(count_lines(problem), self._step_lines(problem))

    def _residents(self, problem: Problem, count: int, device: Device) -> int:
        """Blocks on an SM. With short tiles, one alone has too few warps to hide its decoding."""
        is_short = self.tokens <= MAX_PAIRED_TOKENS and self.a_rows <= 2 * WGMMA_ROWS
        may_pair = has_nibbles(problem) and is_short and self.cluster == 1
        return 2 if may_pair and count > device.multiprocessors else 1

    def _token_parts(self, problem: Problem, groups: Groups | None) -> int:
        if groups is None or not has_nibbles(problem):
            return 1
        return SHORT_PARTS if self.tokens <= MAX_PAIRED_TOKENS else TALL_PARTS

    def launches(
        self, problem: Problem, device: Device, groups: Groups | None = None
    ) -> Iterator[Launch]:
        given, problem = problem, as_loaded(problem)
        if problem is not given:
            yield copy_launch(given, problem.x)
        gathers = groups is not None and groups.gathers
        schedule = self._schedule(problem, groups)
        count = schedule["count"]
        residents = self._residents(problem, count, device)
        room = residents * device.multiprocessors // self.cluster
        clusters = count if self.splits > 1 else min(count, room)
        parts = self._token_parts(problem, groups)
        x_map, out_map = self._x_map(problem, parts), self._out_map(problem)
        kernel = Kernel(
            "linear/sm90/linear_sm90.cu",
            RESIDENTS=residents,
            SHARED_BYTES=device.shared_bytes_per_sm // residents - RESERVED_SHARED_BYTES,
            STORES_PANELS=out_map is not None,
            GROUPED=groups is not None,
            GATHERS=gathers,
            **self._constants(problem, parts),
        )
        params = dict(
            x=None if gathers else x_map,
            weights=self._weight_map(problem),
            out=out_map,
            problem=problem.params(),
            schedule=schedule,
            early_steps=self._steps(problem) // self.splits if problem.constant_weight else 0,
            x_rows=0 if gathers else x_map.box[1] * self.feature_peers,
        )
        yield Launch(kernel, grid=clusters * self.cluster, cluster=self.cluster, params=params)

    def _schedule(self, problem: Problem, groups: Groups | None) -> dict[str, Any]:
        token_tiles, feature_tiles = self.counts(problem.tokens, problem.features)
        batches, batch_rows, band_rows = problem.batches, token_tiles, token_tiles
        if groups is not None:
            batches, batch_rows, band_rows = 1, groups.capacity, groups.band_tiles
        band_height = min(BAND_TOKENS // (self.tokens * self.token_peers), band_rows)
        return dict(
            count=batches * batch_rows * feature_tiles,
            token_tiles=groups.group_tiles if groups else token_tiles,
            feature_tiles=feature_tiles,
            batch_tiles=divisor(batch_rows * feature_tiles),
            band_tiles=divisor(band_height * feature_tiles),
            band_height=divisor(band_height),
            weight_batches=problem.weight.values.shape[0],
            steps=self._steps(problem),
            last_first_token=max(problem.tokens - self.tokens, 0),
            last_first_output=self._last_first_output(problem),
            groups=groups_params(groups),
            layer=problem.layer_params(),
        )

    def _constants(self, problem: Problem, parts: int) -> dict[str, Any]:
        method = method_for(problem)
        x, weight = problem.x.element, problem.weight.element
        types = (x.dtype, weight.dtype) if x and weight else (problem.mma_dtype,) * 2
        if method == Method.recoded:
            types = types[0], DType.int8 if x == Element.int8 else DType.float8_e4m3fn
        columns = self.slice_rows if method in (Method.promoted, Method.recoded) else self.b_rows
        a, b = types[::-1] if self.weights_are_a else types
        forms = (wgmma.Form(columns // parts * (i + 1), a, b) for i in range(parts))
        partial = DType.int32 if x == Element.int8 else DType.float32
        consumers = self.a_rows // WGMMA_ROWS
        panel_tokens, panel_outputs = self._panel(problem)
        return problem.constants() | dict(
            THREADS=(consumers + 1) * wgmma.WARPGROUP_SIZE,
            headers=wgmma.headers(*forms),
            METHOD=method,
            KEEPS_UNITS=method == Method.decoded and keeps_units(problem),
            SCALES_ADJOIN=scales_adjoin(problem),
            OperandA=a,
            OperandB=b,
            Partial=partial,
            Sum=partial if method == Method.direct else DType.float32,
            CONSUMERS=consumers,
            B_ROWS=self.b_rows,
            WEIGHTS_ARE_A=self.weights_are_a,
            PEERS=self.peers,
            SHARES_X=self.shares_x,
            SPLITS=self.splits,
            TOKEN_PARTS=parts,
            STEP_LINES=self._step_lines(problem),
            PANEL_TOKENS=panel_tokens,
            PANEL_OUTPUTS=panel_outputs,
        )

    def _last_first_output(self, problem: Problem) -> int:
        """A tile must not straddle blocks of scales, stores whole vectors, and adds each once."""
        has_blocks = problem.x.element and problem.weight.group
        grain = self.scale_span(problem.gated) if has_blocks else GATE_GROUP
        if problem.accumulates or problem.outputs % grain:
            return problem.outputs
        return max(problem.outputs - self.features // (2 if problem.gated else 1), 0)

    def _x_map(self, problem: Problem, parts: int) -> TensorMap:
        """A box that reaches past the last token takes longer than a full one."""
        rows = self.tokens // parts // self.feature_peers
        if self.feature_peers == 1:
            rows = min(rows, problem.tokens)
        return TensorMap(problem.x.values, (1, rows, _line_depth(problem)))

    def _weight_map(self, problem: Problem) -> TensorMap:
        values, rows = problem.weight.values, self.features // self.token_peers
        step_bytes = self._step_lines(problem) * _line_depth(problem) * problem.weight.bits // 8
        columns = step_bytes // values.dtype.itemsize
        if not problem.gated:
            return _swizzled(values, (1, rows, columns))
        (batches, _, width), (batch_stride, stride, _) = values.shape, values.strides
        interleaved = values.view(
            (batches, problem.outputs // GATE_GROUP, 2, GATE_GROUP, width),
            (
                batch_stride,
                GATE_GROUP * stride,
                problem.outputs * stride,
                stride,
                values.strides[-1],
            ),
        )
        return _swizzled(interleaved, (1, rows // (2 * GATE_GROUP), 2, GATE_GROUP, columns))

    def _panel(self, problem: Problem) -> tuple[int, int]:
        """The tokens and outputs that a warp stores at once."""
        tokens = self.tokens if self.weights_are_a else WARP_ROWS
        features = WARP_ROWS if self.weights_are_a else self.features
        outputs = features // 2 if problem.gated else features
        return math.gcd(tokens, MAX_PANEL_SIDE), math.gcd(outputs, MAX_PANEL_SIDE)

    def _out_map(self, problem: Problem) -> TensorMap | None:
        """None where results must be stored one by one."""
        out, (tokens, outputs) = problem.out, self._panel(problem)
        if out.dtype.itemsize != 2 or tokens * outputs < MIN_PANEL_SIZE or not has_map(out):
            return None
        return _swizzled(out, (1, tokens, outputs))


def _swizzled(array: Spec, box: tuple[int, ...]) -> TensorMap:
    row_bytes = box[-1] * array.dtype.itemsize
    return TensorMap(array, box, row_bytes if row_bytes in (32, 64, 128) else 0)


def _line_depth(problem: Problem) -> int:
    return LINE_BYTES * 8 // problem.x.bits


def count_lines(problem: Problem) -> int:
    return ceil_div(problem.depth, _line_depth(problem))
