"""Reading weights that other libraries have quantized and packed (linear/import/checkpoint.cuh)."""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

from rtkernels.ops.common.formats import WHOLE, Format, Quantized
from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.ops.common.views import with_leading_axes
from rtkernels.ops.linear import column_groups
from rtkernels.ops.linear.column_groups import MAX_SORTED_GROUPS
from rtkernels.ops.linear.operands import Wint2Weight
from rtkernels.ops.quant import ReorderedWeight
from rtkernels.runtime import FLOATS, INDICES, A, Array, Device, DType, Kernel, Launch, Op, Spec

THREADS = 256
MAX_SIZE = 2**29
WORD_BITS = 32
QSERVE_TILE = 32
WINT2_GROUP = 64


def import_weight(
    qweight: A,
    scales: Array,
    *,
    source: str,
    bits: int = 4,
    zeros: Array | None = None,
    g_idx: Array | None = None,
    group_size: int | None = None,
    in_features: int | None = None,
    group_scales: Array | None = None,
    code_scales: Array | None = None,
) -> Quantized[A]:
    """A weight for `linear`, from the tensors of another library's checkpoint. Nothing is rounded.

    docs/quant.md names each source's tensors and gives their shapes. All may have one more axis
    in front, for a stack of experts.

    Args:
        qweight: The packed codes.
        scales: float16, bfloat16 or float32.
        source: "awq"; GPTQ's `checkpoint_format`: "gptq", "gptq_v2" or "gptq_p";
            "compressed-tensors", "qserve", or FastDeploy's "wint2", which only the products take.
        bits: 2 to 8; 4 for AWQ and QServe, 2 for WINT2. They become int2, int4 or int8 codes.
        zeros: The zero points as stored. Leave them out for a symmetric weight, which is quicker.
        g_idx: `[in_features]`, each column's group. Give it only if the checkpoint has act-order.
            A shard along `in_features` comes with the scales of all groups, at most 8,192. An
            entry that names no group gives NaN.
        group_size: The checkpoint's. It is needed only where the shapes leave it open, but with
            `g_idx` it spares padding.
        in_features: The last of compressed-tensors' `weight_shape`. It is needed where the codes
            do not fill their words.
        group_scales: The second level of QServe's or WINT2's scales.
        code_scales: WINT2's `code_scale`. The result keeps it and `zeros`, without a copy.

    Returns:
        A `Quantized` of `[out_features, in_features]`.

    Example:
        >>> qweight, scales = xp.asarray([[0x0FBA9876]], "int32"), xp.asarray([[2]], "float16")
        >>> weight = rk.import_weight(qweight, scales, source="gptq")
        >>> rk.dequantize(weight, dtype="float32").tolist()
        [[-4.0, -2.0, 0.0, 2.0, 4.0, 6.0, 14.0, -16.0]]
    """
    options = source, bits, zeros, g_idx, group_size, group_scales, code_scales, in_features
    values, scales, zero_points, order, places = ImportWeight.call(
        qweight, scales, *options, g_idx is not None
    )
    columns, groups = values.shape[-1] * 8 // _stored_bits(bits), scales.shape[-1]
    given = group_size if order is None else columns // groups
    size = WHOLE if groups == 1 else given or column_groups.guess_group_size(columns, groups)
    assert size is not None
    format = Format(
        f"int{_stored_bits(bits)}", (1, size), scales.dtype, zero_point=zero_points is not None
    )
    if code_scales is not None:
        return Wint2Weight(values, scales, format, slopes=code_scales, offsets=zeros)
    weight = Quantized(values, scales, format, zeros=zero_points)
    return weight if order is None else ReorderedWeight.of(weight, order, places)


def _stored_bits(bits: int) -> int:
    return 2 if bits == 2 else 4 if bits <= 4 else 8


class Source(enum.Enum):
    awq = "awq"
    gptq = "gptq"
    gptq_v2 = "gptq_v2"
    gptq_p = "gptq_p"
    compressed_tensors = "compressed-tensors"
    qserve = "qserve"
    wint2 = "wint2"


class Packing(enum.Enum):
    """How codes lie in words. The three differ only for widths that do not divide 32."""

    dense = enum.auto()  # end to end
    whole = enum.auto()  # as many as fit a word: early releases of compressed-tensors
    planes = enum.auto()  # of each 32 codes, the lowest 4 bits, then 2, then 1, as far as they go


class Sizes(NamedTuple):
    """Of one matrix in the checkpoint."""

    features: int
    columns: int
    groups: int


Results = tuple[Spec, Spec, Spec | None, Spec | None, Spec | None]


class ImportWeight(Op):
    qweight: Spec
    scales: Spec
    source: Source
    bits: int
    zeros: Spec | None
    g_idx: Spec | None
    group_size: int | None
    group_scales: Spec | None
    code_scales: Spec | None
    in_features: int | None = None
    may_be_shard: bool = False

    _makes_constants = True

    def check(self) -> Results:
        self._check_options()
        stack, (features, columns, groups) = self.qweight.shape[:-2], self._sizes()
        if not all(0 < size <= MAX_SIZE for size in (features, columns)):
            raise ValueError(f"the weight is {[features, columns]}; expected 1 to {MAX_SIZE} each")
        if self.in_features not in (None, columns):
            raise ValueError(f"in_features is {self.in_features}, but qweight holds {columns}")
        column_groups.check_group_size(
            columns, groups, self.group_size, may_be_shard=self.may_be_shard
        )
        order = places = None
        if self.g_idx is not None:
            self.g_idx.require(INDICES, (*stack[: self.g_idx.ndim - 1], columns))
            check_range("the number of groups with g_idx", groups, 1, MAX_SORTED_GROUPS)
            places = Spec((*stack, columns), DType.int32)
            largest = self.group_size if self.may_be_shard else self._group_size(columns, groups)
            groups, run_size = column_groups.Runs.holding(columns, groups, largest)
            columns = groups * run_size
            order = Spec((*stack, columns), DType.int32)

        stored_bits, grid = _stored_bits(self.bits), (*stack, features, groups)
        if columns * stored_bits % 8:
            raise ValueError(f"rows of {columns} int{stored_bits} codes do not fill whole bytes")
        row_bytes = columns * stored_bits // 8
        return (
            Spec((*stack, features, row_bytes), DType.int8 if stored_bits == 8 else DType.uint8),
            Spec(grid, DType.float32 if self.group_scales else self.scales.dtype),
            Spec(grid, DType.int8) if self.zeros and not self.code_scales else None,
            order,
            places,
        )

    def _sizes(self) -> Sizes:
        stack = self.qweight.shape[:1] if self.qweight.ndim == 3 else ()
        checks = {Source.qserve: self._check_qserve, Source.wint2: self._check_wint2}
        return Sizes(*checks.get(self.source, self._check_words)(stack))

    def _group_size(self, columns: int, groups: int) -> int | None:
        return self.group_size or column_groups.guess_group_size(columns, groups)

    def _check_options(self) -> None:
        name = repr(self.source.value)
        if self.source is Source.wint2:
            if self.bits != 2:
                raise ValueError(f"bits is {self.bits}; expected 2 for source {name}")
            if self.g_idx is not None:
                raise ValueError(f"g_idx is given, but source {name} has no act-order")
            return
        if self.code_scales is not None:
            raise ValueError(f"code_scales is for source 'wint2', but source is {name}")
        if self.source in (Source.awq, Source.qserve):
            if self.bits != 4:
                raise ValueError(f"bits is {self.bits}; expected 4 for source {name}")
            if self.zeros is None:
                raise ValueError(f"zeros is None, but source {name} always has zero points")
        elif not 2 <= self.bits <= 8:
            raise ValueError(f"bits is {self.bits}; expected 2 to 8")
        if self.group_scales is not None and self.source is not Source.qserve:
            raise ValueError(f"group_scales is for 'qserve' or 'wint2', but source is {name}")

    def _check_words(self, stack: tuple[int, ...]) -> tuple[int, int, int]:
        """Gives the features, columns and groups of a source that packs 32-bit words."""
        *_, first, second = self.qweight.require(DType.int32, (*stack, "rows", "columns")).shape
        if self.source is Source.awq:
            features, columns = second * WORD_BITS // self.bits, first
        elif self.source is Source.compressed_tensors:
            features, columns = first, self._columns(second)
        else:
            features, columns = second, self._columns(first)
        zero_words = self._words(features, self._packing())
        if self.source is Source.compressed_tensors:
            groups = self.scales.require(FLOATS, (*stack, features, "groups")).shape[-1]
            zeros_shape = (*stack, zero_words, groups)
        else:
            groups = self.scales.require(FLOATS, (*stack, "groups", features)).shape[-2]
            zeros_shape = (*stack, groups, zero_words)
        if self.zeros is not None:
            self.zeros.require(DType.int32, zeros_shape)
        return features, columns, groups

    def _packing(self) -> Packing:
        if WORD_BITS % self.bits == 0:
            return Packing.dense
        if self.source is not Source.compressed_tensors:
            is_dense = self.bits == 3 and self.source is not Source.gptq_p
            return Packing.dense if is_dense else Packing.planes
        words = self.qweight.shape[-1]
        is_dense = not self.in_features or self._words(self.in_features, Packing.dense) == words
        return Packing.dense if is_dense else Packing.whole

    def _words(self, codes: int, packing: Packing) -> int:
        if packing is Packing.whole:
            return ceil_div(codes, WORD_BITS // self.bits)
        if packing is Packing.planes:
            return ceil_div(codes, WORD_BITS) * self.bits
        return ceil_div(codes * self.bits, WORD_BITS)

    def _columns(self, words: int) -> int:
        """How many codes a feature's words hold."""
        columns, packing = self.in_features or words * WORD_BITS // self.bits, self._packing()
        is_filled = self.in_features or words * WORD_BITS % self.bits == 0
        if not is_filled or self._words(columns, packing) != words:
            raise ValueError(
                f"qweight packs runs of {words} words, which {self.bits}-bit codes do not fill;"
                f" bits is {self.bits} and in_features is {self.in_features}"
            )
        return columns

    def _check_qserve(self, stack: tuple[int, ...]) -> tuple[int, int, int]:
        assert self.zeros is not None
        self.qweight.require((DType.int8, DType.uint8), (*stack, "out_features", "in_features / 2"))
        features, columns = self.qweight.shape[-2], 2 * self.qweight.shape[-1]
        if features % QSERVE_TILE or columns % QSERVE_TILE:
            raise ValueError(
                f"qweight holds {[features, columns]}; expected multiples of {QSERVE_TILE}"
            )
        self.scales.require(FLOATS, (*stack, features))
        if self.group_scales is None:
            self.zeros.require(FLOATS, (*stack, features))
            return features, columns, 1
        self.group_scales.require(DType.int8, (*stack, "groups", features))
        return features, columns, self.zeros.require(DType.int8, self.group_scales.shape).shape[-2]

    def _check_wint2(self, stack: tuple[int, ...]) -> tuple[int, int, int]:
        if not (self.zeros and self.group_scales and self.code_scales):
            raise ValueError("source 'wint2' needs all of zeros, group_scales and code_scales")
        self.qweight.require(DType.uint8, (*stack, "in_features / 4", "out_features"))
        columns, features = 4 * self.qweight.shape[-2], self.qweight.shape[-1]
        groups = columns // WINT2_GROUP
        if columns % WINT2_GROUP or self.group_size not in (None, WINT2_GROUP):
            raise ValueError(
                f"qweight has {columns} in_features and group_size is {self.group_size}; expected"
                f" whole groups of {WINT2_GROUP}"
            )
        self.scales.require(FLOATS, (*stack, features))
        self.group_scales.require(DType.uint8, (*stack, ceil_div(groups, 2), features))
        for array in self.zeros, self.code_scales:
            array.require(DType.float32, (*stack, features))
        return features, columns, groups

    def index_ranges(self) -> Iterator[tuple[Spec, int, int]]:
        if self.g_idx is not None:
            least = -1 if self.source is Source.compressed_tensors else 0
            yield self.g_idx, least, self._sizes().groups - 1

    def plan(self, results: Results, device: Device) -> Iterator[Launch]:
        values, scales, zeros, order, places = results
        matrices = values.shape[0] if values.ndim == 3 else 1
        features, columns, groups = self._sizes()

        def stack(array: Spec | None) -> Spec | None:
            return array and with_leading_axes(array, array.ndim + 3 - values.ndim)

        def launch(file: str, result: Spec, params: dict[str, object], **constants: Any) -> Launch:
            kernel = Kernel(
                file,
                THREADS=THREADS,
                SOURCE=self.source,
                PACKING=self._packing(),
                BITS=self.bits,
                HAS_ZEROS=zeros is not None,
                HAS_GROUP_SCALES=self.group_scales is not None,
                Word=self.qweight.dtype,
                Zero=(self.zeros or self.qweight).dtype,
                SourceScale=self.scales.dtype,
                **constants,
            )
            arrays = ("qweight", "scales", "zeros", "group_scales")
            checkpoint = {name: stack(getattr(self, name)) for name in arrays}
            sizes = dict(features=features, columns=columns)
            grid = ceil_div(result.size // matrices, THREADS), matrices
            return Launch(kernel, grid=grid, params=dict(params, checkpoint=checkpoint | sizes))

        run_groups = None
        if self.g_idx and order and places:
            run_groups = Spec((*order.shape[:-1], scales.shape[-1]), DType.int32)
            # compressed-tensors leaves g_idx at -1 in a layer that it did not reorder.
            may_be_unset = self.source is Source.compressed_tensors
            size = columns if groups == 1 else self._group_size(columns, groups)
            yield column_groups.sort_launch(
                self.g_idx, groups, order, places, run_groups, size if may_be_unset and size else 0
            )
        yield launch(
            "linear/import/import_codes.cu",
            values,
            dict(order=stack(order), values=stack(values), row_bytes=values.shape[-1]),
            STORED_BITS=_stored_bits(self.bits),
            Stored=values.dtype,
        )
        outputs: dict[str, object] = dict(
            sources=stack(run_groups),
            scales=stack(scales),
            zeros=stack(zeros),
            groups=scales.shape[-1],
        )
        yield launch("linear/import/import_scales.cu", scales, outputs, Scale=scales.dtype)
