"""bfloat16 weights in 12 bits each, with no loss. quant/lossless/format.cuh has the layout."""

import dataclasses
import math
from collections.abc import Iterator

from rtkernels.ops.common.formats import LOSSLESS, Quantized
from rtkernels.ops.common.ranges import MAX_INT32
from rtkernels.ops.common.rows import row_grid
from rtkernels.ops.common.tiling import WARP_SIZE
from rtkernels.runtime import HALVES, Array, Device, DType, Kernel, Launch, Op, Spec
from rtkernels.runtime.spec import ShapePattern

UNIT, UNIT_BYTES = 64, 96
HEADER_WORDS = 4
SURVEY_WORDS = 3
MAX_WIDTH = 63 * 1024  # 16 bits hold an escape's column, and the end of a product's last step
WEIGHTS_PER_LIST_ENTRY = 256  # at the least, since escapes are decoded one at a time
SCAN_THREADS = 1024
UNPACK_THREADS = 128


@dataclasses.dataclass(frozen=True, eq=False)
class LosslessWeight(Quantized):
    """Codes, a header for each row in `scales`, and a list of `escapes`.

    Of a weight that was kept as it is, `values` is that weight and the other two are None.
    """

    escapes: Array | None = dataclasses.field(kw_only=True)

    @property
    def is_packed(self) -> bool:
        return self.escapes is not None

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, stored = self.values.shape
        return (*leading, stored // UNIT_BYTES * UNIT if self.is_packed else stored)


def compress(x: Array) -> Quantized:
    """Waits for the device, since the values decide how large the result is."""
    surveys, list_size = MeasureRows.call(x)
    if surveys is not None:
        size = 0 if isinstance(list_size, Spec) else int(list_size)
        if size <= min(math.prod(x.shape) // WEIGHTS_PER_LIST_ENTRY, MAX_INT32 - 1):
            return pack(x, surveys, size)
    return LosslessWeight(x, None, LOSSLESS, escapes=None)


def pack(x: Array, surveys: Array, list_size: int) -> Quantized:
    values, headers, escapes = PackRows.call(x, surveys, list_size)
    return LosslessWeight(values, headers, LOSSLESS, escapes=escapes)


def check_lossless(weight: LosslessWeight, name: str, shape: ShapePattern) -> tuple[int, ...]:
    """Raise unless the arrays fit each other and the pattern; give the weight's shape."""
    if weight.escapes is None:
        weight.values.require(HALVES, (..., "width"))
    else:
        *leading, row_bytes = weight.values.require(DType.uint8, (..., "bytes")).shape
        if row_bytes % UNIT_BYTES or weight.shape[-1] > MAX_WIDTH:
            raise ValueError(f"{name}.values has rows of {row_bytes} bytes; quantize makes no such")
        weight.scales.require(DType.int32, (*leading, HEADER_WORDS))
        weight.escapes.require(DType.int32, ("entries",))
    return Spec(weight.shape, weight.values.dtype, name=name).require(shape=shape).shape


def list_params(escapes: Spec | None) -> dict[str, object]:
    """For an `EscapeList`."""
    return dict(entries=escapes, size=escapes.size if escapes else 0)


def _can_pack(x: Spec) -> bool:
    width = x.require(HALVES, (..., "width")).shape[-1]
    return x.dtype == DType.bfloat16 and x.size > 0 and width % UNIT == 0 and width <= MAX_WIDTH


class MeasureRows(Op):
    """Gives each row's `Survey` and the size of the list, or None twice if x cannot be packed."""

    x: Spec

    _makes_constants = True

    def check(self) -> tuple[Spec | None, Spec | None]:
        if not _can_pack(self.x):
            return None, None
        rows = math.prod(self.x.shape[:-1])
        return Spec((rows, SURVEY_WORDS), DType.int32), Spec((), DType.int32)

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        surveys, list_size = results
        rows, (x,) = row_grid(self.x)
        yield Launch(
            Kernel("quant/lossless/measure_rows.cu", THREADS=WARP_SIZE),
            grid=rows["num_rows"],
            params=dict(x=x, surveys=surveys, rows=rows, width=self.x.shape[-1]),
        )
        yield Launch(
            Kernel("quant/lossless/place_lists.cu", THREADS=SCAN_THREADS),
            grid=1,
            params=dict(surveys=surveys, list_size=list_size, rows=rows["num_rows"]),
        )


class PackRows(Op):
    x: Spec
    surveys: Spec
    list_size: int

    _makes_constants = True

    def check(self) -> tuple[Spec, Spec, Spec]:
        *leading, width = self.x.require(DType.bfloat16, (..., "width")).shape
        self.surveys.require(DType.int32, (math.prod(leading), SURVEY_WORDS))
        values = Spec((*leading, width // UNIT * UNIT_BYTES), DType.uint8)
        headers = Spec((*leading, HEADER_WORDS), DType.int32)
        return values, headers, Spec((self.list_size,), DType.int32)

    def plan(self, results: tuple[Spec, Spec, Spec], device: Device) -> Iterator[Launch]:
        rows, (x, values, headers) = row_grid(self.x, *results[:2])
        arrays = dict(x=x, surveys=self.surveys, values=values, headers=headers, list=results[2])
        yield Launch(
            Kernel("quant/lossless/pack_rows.cu", THREADS=WARP_SIZE),
            grid=rows["num_rows"],
            params=dict(arrays, list_size=self.list_size, rows=rows, width=self.x.shape[-1]),
        )


def unpack_launch(weight: LosslessWeight, y: Spec) -> Launch:
    if weight.is_packed and weight.values.row_alignment < 8:
        raise ValueError("q.values has rows that are not aligned to 8 bytes, as quantize's are")
    rows, (values, headers, y_rows) = row_grid(weight.values, weight.scales, y)
    types = dict(T=y.dtype, Stored=weight.values.dtype)
    arrays = dict(values=values, headers=headers, list=list_params(weight.escapes), y=y_rows)
    return Launch(
        Kernel("quant/lossless/unpack_rows.cu", THREADS=UNPACK_THREADS, **types),
        grid=rows["num_rows"],
        params=dict(arrays, rows=rows, width=y.shape[-1]),
    )
