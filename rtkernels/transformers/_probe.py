"""Finding out what a module computes, by running its own `forward` on random values.

A probe runs in float32 on the CPU, on a twin of the module. The twin's parameters are random, and
its heavy children are taps. So a probe is exact and quick, fires no hook, and does not depend on
where the weights are or what they hold.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module, functional

from rtkernels.transformers._replacement import original_class

TOKENS = (2, 3)  # the batch and length of a probe

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
}
_NOT_INHERITED = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """The same draws each time, which leave the user's random numbers as they were."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32)


def spread(*shape: int) -> torch.Tensor:
    """Rows from tiny to huge, which show an epsilon and a clamp."""
    rows = normal(*shape).flatten(0, -2)
    return (rows * torch.logspace(-4, 3, len(rows), dtype=torch.float32)[:, None]).view(shape)


def same(found: Any, expected: torch.Tensor) -> bool:
    """Equal but for float32's rounding, measured against each row's largest value."""
    if not isinstance(found, torch.Tensor) or found.shape != expected.shape:
        return False
    return bool(((found - expected).abs() <= 1e-5 * expected.abs().amax(-1, keepdim=True)).all())


def as_function(function: Any) -> Any:
    """The kernels package, if it is installed, makes modules of transformers' functions."""
    if isinstance(function, Module):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return function


class Tap(Module):
    """Stands in for a child: it keeps what it is given, and gives random values."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.result = spread(*shape)
        self.given: Any = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.given is not None:
            raise ValueError("called twice")
        self.given = x.clone()
        return self.result.clone()


def twin_of(module: Module, with_own_tensors: bool = True, **children: Module) -> Any:
    """In training mode, so that any dropout shows. Other children become twins too."""
    twin = object.__new__(original_class(module))
    Module.__init__(twin)
    for name, value in vars(module).items():
        if name not in _NOT_INHERITED:
            vars(twin).setdefault(name, value)
    for name, parameter in module._parameters.items() if with_own_tensors else ():
        twin._parameters[name] = None if parameter is None else normal(*parameter.shape)
    for name, buffer in module._buffers.items() if with_own_tensors else ():
        if buffer is not None:
            buffer = (
                normal(*buffer.shape) if buffer.is_floating_point() else buffer.to("cpu", copy=True)
            )
        twin._buffers[name] = buffer
    for name, child in module._modules.items():
        twin._modules[name] = children.get(name) or (None if child is None else twin_of(child))
    return twin


def holds_weights_besides(module: Module, *names: str) -> bool:
    """Whether a child that is not named has parameters, which a twin would have to draw."""
    others = (child for name, child in module.named_children() if name not in names)
    return any(next(child.parameters(), None) is not None for child in others)


class Epilogue(NamedTuple):
    """What follows a product, by the keywords of `rk.linear`."""

    activation: str
    gated: bool = True
    gate_limit: float | None = None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if not self.gated:
            return ACTIVATIONS[self.activation](x)
        gate, up = x.chunk(2, -1)
        is_gpt_oss = self.activation == "clamped_swiglu"
        limit = self.gate_limit or (7 if is_gpt_oss else torch.inf)
        activate = ACTIVATIONS["quick_gelu" if is_gpt_oss else self.activation]
        return activate(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + is_gpt_oss)


def epilogue_between(x: torch.Tensor, result: Any, module: Module) -> Epilogue | None:
    """That which makes `result` of `x`. Any limit is one of the module's numbers."""
    if result.shape == x.shape:
        candidates = [Epilogue(name, gated=False) for name in ACTIVATIONS]
    else:
        numbers = [value for name, value in vars(module).items() if "limit" in name]
        limits = [None, *(float(n) for n in numbers if isinstance(n, int | float) and n > 0)]
        names = "clamped_swiglu", *ACTIVATIONS
        candidates = [Epilogue(name, True, limit) for limit in limits for name in names]
    return next((each for each in candidates if same(result, each(x))), None)
