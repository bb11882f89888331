"""Projections, alone and stacked with others that read the same input."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch.nn import Module
from torch.utils.dlpack import to_dlpack  # unlike `__dlpack__`, it takes tensors of any device

import rtkernels as rk
from rtkernels.transformers._replacement import (
    HALVES,
    Context,
    Replacement,
    has_dense_rows,
    is_plain,
)

ALIGNED_ELEMENTS = 8  # rows of any other length are slower than torch's


class Stacked(NamedTuple):
    weight: Any
    bias: torch.Tensor | None


class Projection(Replacement):
    """A linear layer that `rk.linear` computes."""

    def _operand(self, dtype: torch.dtype) -> Any:
        """The weight to multiply an x of this dtype by, or None if it is not ours to take."""
        raise NotImplementedError

    @classmethod
    def _stack_weights(cls, parts: Sequence[Any]) -> Any:
        """One weight of all their rows, or None. The parts' own weights become views of it."""
        raise NotImplementedError


class Linear(Projection):
    def _description(self) -> str:
        return "linear"

    @classmethod
    def recognise(cls, module: Module, context: Context) -> bool | None:
        if type(module).forward is not torch.nn.Linear.forward:
            return None
        weight = module._parameters.get("weight")
        fits = is_plain(weight) and weight.dtype in HALVES
        return (fits and weight.shape[-1] % ALIGNED_ELEMENTS == 0) or None

    def _operand(self, dtype: torch.dtype) -> torch.Tensor | None:
        weight = self._parameters.get("weight")
        fits = is_plain(weight) and weight.dtype == dtype and weight.stride(-1) == 1
        return weight if fits else None

    @classmethod
    def _stack_weights(cls, parts: Sequence[Any]) -> torch.Tensor | None:
        return stack_in_place([part._parameters.get("weight") for part in parts])

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if has_dense_rows(input, HALVES) and (weight := self._operand(input.dtype)) is not None:
            return rk.linear(
                input if input.ndim < 4 else input.contiguous(), weight, bias=self.bias
            )
        return super().forward(input)


def stack_in_place(tensors: Sequence[Any], axis: int = 0) -> torch.Tensor | None:
    """Their concatenation, into which each is moved; or None if they cannot be moved.

    Each keeps a storage object of its own, since savers refuse tensors that share one.
    """
    if not all(map(is_plain, tensors)) or len({(t.dtype, t.device) for t in tensors}) > 1:
        return None
    if any(t.is_meta or (t.is_cpu and t.is_shared()) for t in tensors):
        return None
    with torch.inference_mode(tensors[0].is_inference()), torch.no_grad():
        whole = torch.cat(list(tensors), axis)
        sizes = [tensor.shape[axis] for tensor in tensors]
        for tensor, part in zip(tensors, whole.split(sizes, axis), strict=True):
            tensor.data = torch.from_dlpack(to_dlpack(as_integers(part))).view(part.dtype)
    return whole


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def _addresses(parts: Sequence[Module]) -> list[Any]:
    return [
        tensor.data_ptr() if is_plain(tensor) else type(tensor)
        for part in parts
        for tensor in part._parameters.values()
    ]


class Stacking(Replacement):
    """A module that computes several of its projections as one product.

    Their parameters are views of the stacked weight, so updates in place reach it. If one is
    replaced, the stack is given up.
    """

    _stack: tuple[Stacked, list[Any]] | None = None

    def _parts(self) -> list[Any]:
        raise NotImplementedError

    def _stacked(self, dtype: torch.dtype) -> Stacked | None:
        parts = self._parts()
        if not all(isinstance(p, Projection) and p._operand(dtype) is not None for p in parts):
            self._forget_stale_stack()
            return None
        if len(parts) == 1:
            return Stacked(parts[0]._operand(dtype), parts[0].bias)
        self._forget_stale_stack()
        return self._stack and self._stack[0]

    def _forget_stale_stack(self) -> None:
        if self._stack is not None and self._stack[1] != _addresses(self._parts()):
            self._stack = None

    def _attach(self) -> None:
        self._forget_stale_stack()
        parts = self._parts()
        if self._stack or len(parts) == 1 or not isinstance(parts[0], Projection):
            return
        if len({(type(part), part.bias is None) for part in parts}) > 1:
            return
        has_bias = parts[0].bias is not None
        bias = stack_in_place([part.bias for part in parts]) if has_bias else None
        if (
            has_bias == (bias is not None)
            and (weight := parts[0]._stack_weights(parts)) is not None
        ):
            self._stack = Stacked(weight, bias), _addresses(parts)

    def _detach(self) -> None:
        self.__dict__.pop("_stack", None)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._attach()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stack": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        clone._attach()
        return clone
