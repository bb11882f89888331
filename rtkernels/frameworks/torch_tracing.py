"""Ops as `torch.library` custom ops, for `torch.compile`, `torch.export` and fake tensors.

Each op gets one custom op of a uniform schema: the tensors it reads, those it writes, its symbolic
integers, and a template that says where these and the plain options go. The custom op's body is
the eager call, and its fake is the declaration's check.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from rtkernels.frameworks import templates
from rtkernels.frameworks.pytrees import register_bundles
from rtkernels.frameworks.templates import rebundle, unbundle
from rtkernels.frameworks.torch import device_number, refuse_backward
from rtkernels.frameworks.torch_namespace import NAMESPACE, Signature
from rtkernels.runtime import plan
from rtkernels.runtime.interfaces import Layout
from rtkernels.runtime.op import REGISTRY, Op

Tensors = list[torch.Tensor]


def trace(op: type[Op], arguments: tuple[Any, ...]) -> Any:
    """Record a call in the graph that is being traced."""
    return _call_custom_op(op._key, unbundle(arguments))


def _describe(value: Any, name: str) -> Layout | None:
    if not isinstance(value, torch.Tensor):
        return None
    return Layout(value.shape, None, value.dtype, device_number(value.device), 0)


def _call_custom_op(op_key: str, unbundled: Any) -> Any:
    """Runs as plain Python on fake tensors: Dynamo does not look inside."""
    op = REGISTRY[op_key]
    arguments = rebundle(unbundled)
    call, tensors = plan.check_call(op, arguments, _describe)
    operands = _Operands([tensors[slot] for slot in call.written_slots])
    template = templates.write(op, arguments, operands.refer_to)
    signature = Signature(op._name, len(call.new_results), bool(call.written_slots))
    read, written = _detached(operands.read), _detached(operands.written)
    # A flip of no axes is a copy that Inductor does not drop, as it would a clone.
    staged = [tensor.flip(()) if _needs_staging(tensor) else tensor for tensor in written]
    new = custom_op(signature)(read, staged, operands.sizes, template)
    for tensor, copy in zip(written, staged, strict=True):
        if copy is not tensor:
            tensor.copy_(copy)
    new_results = [new] if isinstance(new, torch.Tensor) else list(new or ())
    return refuse_backward(op._name, call.pick_results(tensors + new_results), tensors)


def _detached(tensors: Tensors) -> Tensors:
    """In place of `no_grad`, a block of which torch cannot load back if it gives no result."""
    is_recording = torch.is_grad_enabled()
    return [t.detach() if is_recording and t.requires_grad else t for t in tensors]


def _needs_staging(tensor: torch.Tensor) -> bool:
    """Whether it is a view of another dtype, which Inductor would copy from the wrong offset."""
    if torch.__version__ >= "2.13" or not isinstance(tensor, FunctionalTensor):
        return False
    is_orphan = not tensor.is_base_tensor() and _base_of(tensor) is tensor
    return is_orphan and bool(tensor.storage_offset())


def custom_op(signature: Signature) -> Any:
    return getattr(getattr(torch.ops, NAMESPACE), signature.name).default


class _Operands:
    """A custom op's three lists, and the references to their entries that a template holds."""

    def __init__(
        self, written: Tensors, read: Sequence[torch.Tensor] = (), sizes: Sequence[Any] = ()
    ) -> None:
        self.read, self.written, self.sizes = list(read), written, list(sizes)

    def refer_to(self, value: Any) -> Any:
        """A tensor that is both read and written, as in `out=x`, is passed once, as written."""
        if isinstance(value, torch.SymBool):
            return bool(value)
        if isinstance(value, torch.SymInt):
            self.sizes.append(value)
            return {"sizes": len(self.sizes) - 1}
        if not isinstance(value, torch.Tensor):
            return None
        if (index := _index_of(value, self.written)) is not None:
            return {"written": index}
        self.read.append(value)
        return {"read": len(self.read) - 1}

    def refer_through_base(self, value: Any) -> Any:
        """A view of a written tensor is that tensor, and the numbers that make it the view."""
        index = _index_of(_base_of(value), self.written) if torch.is_tensor(value) else None
        if index is None or value is self.written[index]:
            return self.refer_to(value)
        # Negated, since Inductor computes arithmetic on an offset but takes a bare one for 0.
        lead = self.written[index].storage_offset() - value.storage_offset()
        return {"view": [index, lead, value.shape, value.stride()]}

    def look_up(self, reference: dict[str, Any]) -> Any:
        ((group, index),) = reference.items()
        if group != "view":
            return getattr(self, group)[index]
        index, lead, shape, strides = rebundle(
            index, lambda leaf: self.look_up(leaf) if isinstance(leaf, dict) else leaf
        )
        base = self.written[index]
        return base.as_strided(shape, strides, base.storage_offset() - lead)


def _index_of(tensor: torch.Tensor, tensors: Tensors) -> int | None:
    return next((index for index, other in enumerate(tensors) if other is tensor), None)


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    base = get_base(tensor) if isinstance(tensor, FunctionalTensor) else None
    return tensor if base is None or base.dtype != tensor.dtype else base


def _functionalize(mode: Any, custom: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Hands torch the whole tensors that are written, and keeps their views to ourselves.

    torch would rebuild each view from its offset in the storage. Inductor loses that offset if it
    is symbolic, and it is stale once the compiled function gets another slice of the same pool.
    """
    read, written, sizes, template = args
    op, arguments = templates.read(template, _Operands(written, read, sizes).look_up)
    operands = _Operands(list({id(base): base for base in map(_base_of, written)}.values()))
    template = templates.write(op, arguments, operands.refer_through_base)
    args = operands.read, operands.written, operands.sizes, template
    return mode.__torch_dispatch__(custom, types, args, kwargs)


def _as_returned(tensors: Tensors) -> Any:
    return tuple(tensors) if len(tensors) > 1 else next(iter(tensors), None)


def _run(read: Any, written: Any, sizes: Any, template: str) -> Any:
    """A custom op may not return what it wrote in place, so only new results are given."""
    operands, given = _Operands(written, read, sizes), set()

    def look_up(reference: dict[str, Any]) -> Any:
        given.add(id(value := operands.look_up(reference)))
        return value

    op, arguments = templates.read(template, look_up)
    with torch.no_grad():
        results = op.call(*arguments)
    returned = results if isinstance(results, tuple) else (results,)
    return _as_returned([r for r in returned if r is not None and id(r) not in given])


def _run_fake(read: Any, written: Any, sizes: Any, template: str) -> Any:
    op, arguments = templates.read(template, _Operands(written, read, sizes).look_up)
    call, tensors = plan.check_call(op, arguments, _describe)
    new_empty = tensors[0].new_empty
    return _as_returned(
        [new_empty(s.shape, dtype=getattr(torch, s.dtype)) for s in call.new_results]
    )


def define_custom_op(signature: Signature) -> None:
    count, writes = signature.num_results, signature.writes
    returns = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
    written = "Tensor(a!)[]" if writes else "Tensor[]"
    definition = torch.library.custom_op(
        f"{NAMESPACE}::{signature.name}",
        _run,
        mutates_args=("written",) if writes else (),
        schema=f"(Tensor[] read, {written} written, SymInt[] sizes, str template) -> {returns}",
    )
    definition.register_fake(_run_fake)
    if writes:
        definition.register_torch_dispatch(FunctionalTensorMode, _functionalize)
    _definitions.append(definition)


_definitions: list[Any] = []  # torch forgets an op whose definition is collected
torch.compiler.allow_in_graph(_call_custom_op)
register_bundles()
