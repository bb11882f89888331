"""A module is replaced by giving it a subclass of its class, with one of ours mixed in ahead.

It stays the same object, so its parameters, hooks and name stay too. For any call that our kernels
do not take, the mixin calls the module's own `forward`.
"""

import functools
from typing import Any, ClassVar, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules import module as torch_module

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Context(NamedTuple):
    """What is known of a module's surroundings when it is looked at."""

    parent: Module | None
    rope_tables: frozenset[tuple[str, int]]  # the layout and rotary_dim of each in the model


class Replacement(Module):
    _original: ClassVar[type[Module]]
    _is_permanent: ClassVar[bool] = False  # the module could not run without us
    _facts: Any

    @classmethod
    def recognise(cls, module: Module, context: Context) -> Any:
        """What `forward` needs to know of a module that computes this, or None. It may raise."""
        raise NotImplementedError

    def _description(self) -> str:
        """For the report."""
        raise NotImplementedError

    def _attach(self) -> None:
        """Runs once the module has been replaced."""

    def _detach(self) -> None:
        """Undoes `_attach`."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()


@functools.cache
def _mixed(kind: Any, original: Any) -> Any:
    names = dict(_original=original, __module__=original.__module__)
    return type(original.__name__, (kind, original), names)


def _blank(kind: Any, original: Any) -> Module:
    return object.__new__(_mixed(kind, original))


def original_class(module: Module) -> Any:
    return vars(type(module)).get("_original", type(module))


def replace(module: Any, kind: Any, facts: Any) -> None:
    _set_class(module, _mixed(kind, module.__class__))
    module._facts = facts
    module._attach()


def restore(module: Module) -> None:
    if original_class(module) is not type(module) and not module._is_permanent:
        module._detach()
        del module._facts
        _set_class(module, original_class(module))


def _set_class(module: Module, new: type[Module]) -> None:
    """The kernels package and accelerate each keep the class's `forward` on the instance."""
    old_forward, attributes = type(module).forward, vars(module)
    module.__class__ = new
    if getattr(attributes.get("forward"), "__func__", None) is old_forward:
        del attributes["forward"]
    if getattr(attributes.get("_old_forward"), "__func__", None) is old_forward:
        attributes["_old_forward"] = new.forward.__get__(module)


def has_foreign_forward(module: Module) -> bool:
    """Whether someone has set a `forward` on the instance, other than accelerate's hook."""
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def may_skip_calling(*modules: Module) -> bool:
    """Whether a fused kernel may do these modules' work: no hook or wrapper would miss a call."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return False
    return not is_watched(*modules) and not any("_old_forward" in vars(m) for m in modules)


def is_watched(*modules: Module) -> bool:
    """Whether any has a hook or a wrapped forward of its own."""
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks:
            return True
        if "forward" in module.__dict__ and has_foreign_forward(module):
            return True
    return False


def is_plain(tensor: Any) -> bool:
    """Not another library's quantized or sharded tensor."""
    return type(tensor) in _PLAIN_TYPES


def has_dense_rows(x: Any, dtypes: tuple[torch.dtype, ...]) -> bool:
    """Whether the kernels take this activation as it is, and autocast would leave its dtype."""
    if not (isinstance(x, torch.Tensor) and x.dtype in dtypes and 0 < x.ndim <= 4):
        return False
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != x.dtype
    return x.stride(-1) == 1 and not is_cast
