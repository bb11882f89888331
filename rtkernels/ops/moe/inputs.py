"""The input of one of `fused_moe`'s products, and the steps that make it ready."""

import dataclasses
from collections.abc import Iterator

from rtkernels.ops.common.formats import WHOLE, Format, Quantized
from rtkernels.ops.common.quantized_argument import block_of
from rtkernels.ops.common.tiling import ceil_div, vector_size
from rtkernels.ops.linear import Groups, Operand, operands
from rtkernels.ops.moe.choices import Choices, choices_constants, choices_params
from rtkernels.ops.moe.product import reorder_launch, stacked_x
from rtkernels.ops.quant import ReorderedWeight, Request, Source, as_quantized, has_global_scale
from rtkernels.runtime import FLOATS, DType, Kernel, Launch, Spec

THREADS = 128


class Input:
    """Rows on their way to a product with `weight`. Each step has scratch of its own:

    1. For a weight in act-order, they are `reordered` by its `order`, into a row for each choice.
    2. With a `format` they are quantized. Without one, float32 is narrowed to scaled float16.

    Attributes:
        argument: What the product reads.
        mixes_rows: Whether a scale is measured over all rows.
    """

    def __init__(
        self,
        array: Spec | Quantized,
        weight: Spec | Quantized,
        choices: int,
        format: Format | None,
        scale: Spec | float | None,
        scale_name: str,
    ) -> None:
        self.array = self.argument = array
        self.order: Spec | None = None
        self.mixes_rows = False
        self._request: Request | None = None
        self._row_scales: Spec | None = None
        if scale is not None and (format is None or isinstance(array, Quantized)):
            raise ValueError(f"{scale_name} is given, but there is nothing to quantize")
        if isinstance(array, Quantized):
            return
        if isinstance(weight, ReorderedWeight):
            self.order = weight.order
            array = Spec((choices, weight.order.shape[-1]), array.dtype)
        self.reordered = self.argument = array
        if format is not None:
            self._ask_for(format, scale, scale_name)
        elif array.dtype == DType.float32:
            self.argument = Spec(array.shape, DType.float16)
            self._row_scales = Spec(array.shape[:1], DType.float32)

    def _ask_for(self, format: Format, scale: Spec | float | None, scale_name: str) -> None:
        if isinstance(scale, Spec):
            scale.require(FLOATS, (1,) if scale.ndim else ())
        self._request = Request(self.reordered.shape, format, scale)
        self._results = self._request.check(None, scale_name)
        self.argument = as_quantized(self._results, format, None)
        operands.check_x(self.argument, self.reordered.shape, "input_quant")
        spans_rows = has_global_scale(format) or block_of(format, 2)[0] == WHOLE
        self.mixes_rows = spans_rows and scale is None

    def operand(self) -> Operand:
        operand, scales = stacked_x(self.argument), self._row_scales
        if scales is None:
            return operand
        return dataclasses.replace(
            operand, global_scale=scales.view((1, scales.size, 1), (0, 1, 1))
        )

    def reorder_launch(self, groups: Groups, sources: Spec | None = None) -> Launch:
        """Step 1. `sources` has the row behind each choice, if that is another."""
        assert isinstance(self.array, Spec)
        assert self.order is not None
        return reorder_launch(self.array, self.order, self.reordered, groups, sources)

    def token_launches(self, experts: Choices) -> Iterator[Launch]:
        """Step 2 for a row per token. Tokens that no expert here takes count towards no scale."""
        marks = None
        if self.mixes_rows:
            tokens = experts.indices.shape[0]
            marks = Spec((tokens,), DType.int32)
            yield Launch(
                Kernel("moe/mark_tokens.cu", THREADS=THREADS, **choices_constants(experts)),
                grid=ceil_div(tokens, THREADS),
                params=dict(experts=choices_params(experts), marks=marks, tokens=tokens),
            )
        if self._request is not None:
            source = Source(self.reordered, rows=marks, keeps_padding=True)
            yield from source.launches(self._request, self._results)

    def choice_launches(self, valid_rows: Spec | None = None) -> Iterator[Launch]:
        """Step 2 for a row per choice."""
        if self._request is not None:
            source = Source(self.reordered, valid_tokens=valid_rows, keeps_padding=True)
            yield from source.launches(self._request, self._results)
        elif self._row_scales is not None:
            x, (rows, width) = self.reordered, self.reordered.shape
            yield Launch(
                Kernel("moe/narrow_rows.cu", THREADS=THREADS, VECTOR=vector_size(width, x)),
                grid=rows,
                params=dict(
                    x=x,
                    y=self.argument,
                    scales=self._row_scales,
                    valid_rows=valid_rows or rows,
                    width=width,
                ),
            )
