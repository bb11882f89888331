"""Linear layers and experts whose weights stay quantized. `unpatch` leaves them as they are."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch.nn import Module, Parameter
from transformers.pytorch_utils import Conv1D

import rtkernels as rk
from rtkernels.checkpoints import arrays_of, concatenate, gates_then_ups
from rtkernels.transformers import _experts
from rtkernels.transformers._lazy import ReadOnly
from rtkernels.transformers._linear import Projection, as_integers, stack_in_place
from rtkernels.transformers._probe import Epilogue
from rtkernels.transformers._replacement import HALVES, Replacement, is_watched, replace


class Held(NamedTuple):
    """How to make a `Quantized` of a module's parameters."""

    kind: type[rk.Quantized]
    plain_fields: dict[str, Any]
    dtypes: dict[str, torch.dtype]
    scale_axis: int  # along which the scales follow the rows


class HoldsQuantized(Replacement):
    """The arrays are parameters of integer dtypes, which a cast of the model leaves alone."""

    _is_permanent = True
    _facts: dict[str, Held]
    _dtype: torch.dtype  # that the weights would have
    _views: dict[str, tuple[Parameter, rk.Quantized]]

    def _hold(self, name: str, weight: rk.Quantized) -> None:
        prepared = rk.prepare_weight(weight)
        arrays = arrays_of(prepared)
        self._dtype = self._parameters.pop(name, self.__dict__.pop(name, None)).dtype
        for field, array in arrays.items():
            parameter = Parameter(as_integers(array), requires_grad=False)
            parameter._is_hf_initialized = True
            self._parameters[f"{name}_{field}"] = parameter
        others = [f.name for f in dataclasses.fields(prepared) if f.name not in arrays]
        self._facts[name] = Held(
            type(prepared),
            {field: getattr(prepared, field) for field in others},
            {field: array.dtype for field, array in arrays.items()},
            0 if prepared.scales is weight.scales else -1,
        )
        self._attach()

    def _assembled(self, name: str, arrays: dict[str, torch.Tensor]) -> rk.Quantized:
        held = self._facts[name]
        views = {field: arrays[field].view(dtype) for field, dtype in held.dtypes.items()}
        return held.kind(**held.plain_fields, **views)

    def _attach(self) -> None:
        self._views = {}
        for name, held in self._facts.items():
            arrays = {field: self._parameters[f"{name}_{field}"].data for field in held.dtypes}
            self._views[name] = self._parameters[f"{name}_values"], self._assembled(name, arrays)

    def _weight(self, name: str) -> rk.Quantized:
        codes = self._parameters[f"{name}_values"]
        if not torch.compiler.is_compiling() and self._views[name][0] is not codes:
            self._attach()
        return self._views[name][1]

    def _description(self) -> str:
        elements = sorted({held.plain_fields["format"].element for held in self._facts.values()})
        return f"{'linear' if 'weight' in self._facts else 'experts'} in {' and '.join(elements)}"

    def _apply(self, convert: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Self:
        super()._apply(convert, *args, **kwargs)
        self._dtype = convert(torch.empty(0, dtype=self._dtype)).dtype
        self._attach()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_views": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()


class QuantizedLinear(HoldsQuantized, Projection):
    @property
    def weight(self) -> torch.Tensor:
        """For other code that reads it, as DoRA does. Only a product can read prepared codes."""
        weight = self._weight("weight")
        like: Any = dict(dtype=self._dtype, device=weight.values.device)
        is_transposed = isinstance(self, Conv1D)
        lazy = ReadOnly.standing_for(weight.shape[:: -1 if is_transposed else 1], **like)

        def dequantize() -> torch.Tensor:
            transposed = self._product(torch.eye(weight.shape[1], **like))
            return transposed if is_transposed else transposed.T

        lazy.dequantize = dequantize
        return lazy

    def _operand(self, dtype: torch.dtype) -> rk.Quantized:
        return self._weight("weight")

    @classmethod
    def _stack_weights(cls, parts: Sequence[Any]) -> rk.Quantized | None:
        held = parts[0]._facts["weight"]
        block = held.plain_fields["format"].block
        if any(part._facts["weight"] != held for part in parts) or block == -1 or block[0] == -1:
            return None
        if held.plain_fields["format"] == rk.LOSSLESS:
            return cls._stack_lossless(parts)
        if held.dtypes.keys() - {"values", "scales", "zeros"}:  # an act-order or a global scale
            return None
        if len(block) != 2 or any(part.out_features % block[0] for part in parts):
            return None
        arrays = {
            field: stack_in_place(
                [part._parameters[f"weight_{field}"] for part in parts],
                0 if field == "values" else held.scale_axis,
            )
            for field in held.dtypes
        }
        for part in parts:
            part._attach()
        is_whole = all(array is not None for array in arrays.values())
        return parts[0]._assembled("weight", arrays) if is_whole else None

    @staticmethod
    def _stack_lossless(parts: Sequence[Any]) -> rk.Quantized | None:
        """The parts share its codes, and keep their own headers and escapes."""
        codes = stack_in_place([part._parameters["weight_values"] for part in parts])
        if codes is None:
            return None
        for part in parts:
            part._attach()
        whole = concatenate([part._weight("weight") for part in parts])
        return dataclasses.replace(whole, values=codes.view(torch.uint8))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A lossless stack has a copy of the headers. It is given up once they have moved."""
        if self._weight("weight").format == rk.LOSSLESS:
            self.weight_scales.data = self.weight_scales.data.clone()
            self._attach()
        super()._load_from_state_dict(*args, **kwargs)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._product(input, self.bias)

    def _product(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        rows = (x if x.dtype in HALVES else x.bfloat16()).contiguous()
        return rk.linear(rows, self._weight("weight"), bias=bias, out_dtype=x.dtype)


class QuantizedExperts(HoldsQuantized):
    _activation: Epilogue | None = None
    _was_interleaved = False

    def _hold(self, name: str, weight: rk.Quantized, is_split: bool = False) -> None:
        """`is_split` says that gates come before ups, however the module would order them."""
        if name == "up_proj":
            self._activation = _experts.probe_gate(self, interleaved=False)
        elif name == "gate_up_proj":
            self._activation = _experts.probe_gate(self, interleaved=False)
            if not self._activation and (found := _experts.probe_gate(self, interleaved=True)):
                self._activation, self._was_interleaved = found, True
                weight = weight if is_split else gates_then_ups(weight)
            elif is_split and not self.is_concatenated:
                raise ValueError(f"{type(self).__name__} needs its gates and ups in another order")
        super()._hold(name, weight)

    def _finish(self) -> None:
        """Gives the bias, once that is loaded, the order of the weight."""
        if self._was_interleaved and self.has_bias:
            bias = self.gate_up_proj_bias
            bias.data = torch.cat([bias[:, ::2], bias[:, 1::2]], 1)

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        ids, weights = _experts.routing(*args, *kwargs.values())
        first, down = (
            self._weight(name) if name in self._facts else _experts.matrix(self, name)
            for name in _experts.matrix_names(self)
        )
        x = hidden_states if hidden_states.dtype in HALVES else hidden_states.bfloat16()
        is_fused = self._was_interleaved or not is_watched(*self._modules.values())
        epilogue = self._activation if is_fused else None
        y = _experts.compute(self, x, first, down, ids, weights, epilogue)
        return y.to(hidden_states.dtype)


def install(module: Module, name: str, weight: rk.Quantized, **options: bool) -> None:
    """Makes a linear layer, or experts, keep this weight in place of their parameter."""
    if not isinstance(module, HoldsQuantized):
        replace(module, QuantizedLinear if name == "weight" else QuantizedExperts, {})
    module._is_hf_initialized = True
    module._hold(name, weight, **options)
