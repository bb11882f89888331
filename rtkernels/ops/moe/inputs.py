"""The input of one of `fused_moe`'s products, and its quantizing."""

from collections.abc import Iterable

from rtkernels.ops.common.formats import WHOLE, Format, Quantized
from rtkernels.ops.common.quantized_argument import block_of
from rtkernels.ops.linear import operands
from rtkernels.ops.quant import Request, Source, as_quantized, has_global_scale
from rtkernels.runtime import DType, Launch, Spec


class Input:
    """`array`, and the `operand` that the product reads: the array itself, or scratch for codes.

    Attributes:
        mixes_rows: Whether a scale is measured over all rows.
    """

    def __init__(
        self,
        array: Spec | Quantized,
        format: Format | None,
        scale: Spec | float | None,
        scale_name: str,
    ) -> None:
        self.array = self.operand = array
        self.mixes_rows = False
        if format is None or isinstance(array, Quantized):
            if scale is not None:
                raise ValueError(f"{scale_name} is given, but there is nothing to quantize")
            return
        if isinstance(scale, Spec):
            scale.require(DType.float32, (1,) if scale.ndim else ())
        self._request = Request(array.shape, format, scale)
        self._results = self._request.check(None, scale_name)
        self.operand = as_quantized(self._results, format, None)
        operands.check_x(self.operand, array.shape, "input_quant")
        spans_rows = has_global_scale(format) or block_of(format, 2)[0] == WHOLE
        self.mixes_rows = spans_rows and scale is None

    def launches(self, valid_tokens: Spec | None = None) -> Iterable[Launch]:
        if self.operand is self.array:
            return ()
        assert isinstance(self.array, Spec)
        source = Source(self.array, valid_tokens=valid_tokens, keeps_padding=True)
        return source.launches(self._request, self._results)
