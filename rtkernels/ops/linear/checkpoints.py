"""Reading weights that other libraries have quantized and packed (linear/import/checkpoint.cuh)."""

import enum
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.common.formats import WHOLE, Format, Quantized
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div
from rtkernels.ops.common.views import with_leading_axes
from rtkernels.ops.linear.operands import Wint2Weight
from rtkernels.ops.quant import ReorderedWeight
from rtkernels.runtime import FLOATS, INDICES, Array, Device, DType, Kernel, Launch, Op, Spec

THREADS = 256
MAX_SIZE = 2**30
WORD_BITS = 32
QSERVE_TILE = 32
WINT2_GROUP = 64


def import_weight(
    qweight: Array,
    scales: Array,
    *,
    source: str,
    bits: int = 4,
    zeros: Array | None = None,
    g_idx: Array | None = None,
    group_size: int | None = None,
    group_scales: Array | None = None,
    code_scales: Array | None = None,
) -> Quantized:
    """A weight for `linear`, from the tensors of another library's checkpoint. Nothing is rounded.

    docs/quant.md names each source's tensors and gives their shapes. All may have one more axis
    in front, for a stack of experts.

    Args:
        qweight: The packed codes.
        scales: float16, bfloat16 or float32.
        source: "awq", "gptq", "gptq_v2" (whose zero points are not stored less 1),
            "compressed-tensors", "qserve", or FastDeploy's "wint2", which only the products take.
        bits: 2 to 8; 4 for AWQ and QServe, 2 for WINT2. They become int2, int4 or int8 codes.
        zeros: The zero points as stored. Leave them out for a symmetric weight, which is quicker.
        g_idx: `[in_features]`, each column's group. Give it only if the checkpoint has act-order.
            The result is then for `linear` with a 16-bit x, `prepare_weight` and `dequantize`.
            Groups with too few columns give NaN.
        group_size: Needed unless there is one group, or they are all of the same power of two.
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
    values, scales, zero_points, order, places = ImportWeight.call(
        qweight, scales, source, bits, zeros, g_idx, group_size, group_scales, code_scales
    )
    columns = values.shape[-1] * 8 // _stored_bits(bits)
    block = (1, _group_size(columns, scales.shape[-1], group_size))
    format = Format(
        f"int{_stored_bits(bits)}", block, scales.dtype, zero_point=zero_points is not None
    )
    if code_scales is not None:
        return Wint2Weight(values, scales, format, slopes=code_scales, offsets=zeros)
    weight = Quantized(values, scales, format, zeros=zero_points)
    return weight if order is None else ReorderedWeight.of(weight, order, places)


def _stored_bits(bits: int) -> int:
    return 2 if bits == 2 else 4 if bits <= 4 else 8


def _group_size(columns: int, groups: int, given: int | None) -> int:
    """960 columns in 8 groups may be groups of 120 or of 128, so only plain cases are guessed."""
    if groups == 1:
        return WHOLE
    return columns // groups if given is None else given


class Source(enum.Enum):
    awq = "awq"
    gptq = "gptq"
    gptq_v2 = "gptq_v2"
    compressed_tensors = "compressed-tensors"
    qserve = "qserve"
    wint2 = "wint2"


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

    _makes_constants = True

    def check(self) -> Results:
        self._check_options()
        stack = self.qweight.shape[:1] if self.qweight.ndim == 3 else ()
        checks = {Source.qserve: self._check_qserve, Source.wint2: self._check_wint2}
        features, columns, groups = checks.get(self.source, self._check_words)(stack)
        if not all(0 < size <= MAX_SIZE for size in (features, columns)):
            raise ValueError(f"the weight is {[features, columns]}; expected 1 to {MAX_SIZE} each")
        self._check_groups(columns, groups)
        if self.g_idx is not None:
            self.qweight.require(shape=("rows", "columns"))
            self.g_idx.require(INDICES, (columns,))

        stored_bits, grid = _stored_bits(self.bits), (*stack, features, groups)
        row_bytes = columns * stored_bits // 8
        return (
            Spec((*stack, features, row_bytes), DType.int8 if stored_bits == 8 else DType.uint8),
            Spec(grid, DType.float32 if self.group_scales else self.scales.dtype),
            Spec(grid, DType.int8) if self.zeros and not self.code_scales else None,
            self.g_idx and Spec((columns,), DType.int32),
            self.g_idx and Spec((columns,), DType.int32),
        )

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
            features, columns = self._unpacked(second), first
        elif self.source is Source.compressed_tensors:
            features, columns = first, self._unpacked(second)
        else:
            features, columns = second, self._unpacked(first)
        if columns * _stored_bits(self.bits) % 8:
            raise ValueError(f"qweight has {columns} in_features; expected an even number")
        zero_words = ceil_div(features * self.bits, WORD_BITS)
        if self.source is Source.compressed_tensors:
            groups = self.scales.require(FLOATS, (*stack, features, "groups")).shape[-1]
            zeros_shape = (*stack, zero_words, groups)
        else:
            groups = self.scales.require(FLOATS, (*stack, "groups", features)).shape[-2]
            zeros_shape = (*stack, groups, zero_words)
        if self.zeros is not None:
            self.zeros.require(DType.int32, zeros_shape)
        return features, columns, groups

    def _unpacked(self, words: int) -> int:
        if words * WORD_BITS % self.bits:
            raise ValueError(
                f"qweight packs runs of {words} words, which {self.bits}-bit codes do not fill"
            )
        return words * WORD_BITS // self.bits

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

    def _check_groups(self, columns: int, groups: int) -> None:
        if self.group_size is None:
            size = columns // groups if groups else 0
            if groups != 1 and (size * groups != columns or size & (size - 1)):
                raise ValueError(f"{groups} groups in {columns} in_features need a group_size")
        elif self.group_size != WHOLE and self.group_size < 1:
            raise ValueError(f"group_size is {self.group_size}; expected a positive size, or -1")
        elif groups != (1 if self.group_size == WHOLE else ceil_div(columns, self.group_size)):
            raise ValueError(
                f"group_size is {self.group_size}, but there are scales for {groups} groups in"
                f" {columns} in_features"
            )

    def plan(self, results: Results, device: Device) -> Iterator[Launch]:
        values, scales, zeros, order, places = results
        matrices = values.shape[0] if values.ndim == 3 else 1
        *_, features, groups = scales.shape
        columns = values.shape[-1] * 8 // _stored_bits(self.bits)

        def stack(array: Spec | None) -> Spec | None:
            return array and with_leading_axes(array, array.ndim + 3 - values.ndim)

        def launch(file: str, result: Spec, params: dict[str, object], **constants: Any) -> Launch:
            kernel = Kernel(
                file,
                THREADS=THREADS,
                SOURCE=self.source,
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
            sizes = dict(features=features, columns=columns, groups=groups)
            grid = ceil_div(result.size // matrices, THREADS), matrices
            return Launch(kernel, grid=grid, params=dict(params, checkpoint=checkpoint | sizes))

        if order is not None:
            size = columns if groups == 1 else _group_size(columns, groups, self.group_size)
            params = dict(
                g_idx=self.g_idx, order=order, places=places, columns=columns, group_size=size
            )
            yield Launch(
                Kernel("linear/import/sort_columns.cu", THREADS=WARP_SIZE),
                grid=groups,
                params=params,
            )
        yield launch(
            "linear/import/import_codes.cu",
            values,
            dict(order=order, values=stack(values)),
            STORED_BITS=_stored_bits(self.bits),
            Stored=values.dtype,
        )
        outputs: dict[str, object] = dict(scales=stack(scales), zeros=stack(zeros))
        yield launch("linear/import/import_scales.cu", scales, outputs, Scale=scales.dtype)
