"""`quant=` and `quant_scale=`, for any op whose kernel includes common/row_output.cuh.

The result has the bits of `quantize(op(...))`. It takes one kernel wherever a tile holds all that
a scale depends on; otherwise the op's result goes through scratch memory.
"""

from collections.abc import Iterator
from typing import Any, Protocol

from rtkernels.ops.common.formats import Format, Quantized
from rtkernels.ops.common.row_output import RowOutput
from rtkernels.ops.quant.output import Producer, QuantizingOutput, clear_empty
from rtkernels.ops.quant.quantizing import Source
from rtkernels.ops.quant.request import Request, Results
from rtkernels.runtime import Launch, Spec


class Fusing(Protocol):
    """The arguments that such an op has. Unquantized, its result has the dtype of `x`."""

    @property
    def x(self) -> Spec: ...
    @property
    def quant(self) -> Format | None: ...
    @property
    def quant_scale(self) -> Spec | float | None: ...
    @property
    def out(self) -> Spec | Quantized | None: ...


def check_result(op: Fusing, shape: tuple[int, ...]) -> Spec | Results:
    if op.quant is not None:
        return Request(shape, op.quant, op.quant_scale).check(op.out, "quant_scale")
    if op.quant_scale is not None:
        raise ValueError("quant_scale is given, but quant is None")
    if isinstance(op.out, Quantized):
        raise TypeError("out is a Quantized, but quant is None")
    return Spec.result(shape, op.x.dtype, op.out)


def plan_result(
    op: Fusing,
    shape: tuple[int, ...],
    result: Any,
    producer: Producer,
    valid_tokens: Spec | int | None = None,
) -> Iterator[Launch]:
    """`result` is what `check_result` gave."""
    if op.quant is None:
        output = RowOutput(result)
        yield output.launch(producer(output))
    elif result[0].size == 0:
        yield from clear_empty(result)
    else:
        request = Request(shape, op.quant, op.quant_scale)
        fused = QuantizingOutput(request, result)
        if fused.is_one_pass(producer(fused).tiles):
            yield from fused.launches(producer)
            return
        scratch = RowOutput(Spec(shape, op.x.dtype))
        yield scratch.launch(producer(scratch))
        source = Source(scratch.array, valid_tokens=valid_tokens, keeps_padding=op.out is not None)
        yield from source.launches(request, result)
