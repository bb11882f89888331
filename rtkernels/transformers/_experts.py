"""Our entry in transformers' experts interface."""

import ctypes
import warnings
import weakref
from typing import Any

import torch
from torch.nn import Module
from transformers.integrations.moe import grouped_mm_experts_forward

import rtkernels as rk
from rtkernels.transformers import _probe
from rtkernels.transformers._masks import may_synchronize
from rtkernels.transformers._probe import Epilogue
from rtkernels.transformers._replacement import HALVES, is_plain, is_watched

# For each module of experts, by its children: one of them may be its activation.
_EPILOGUES: weakref.WeakKeyDictionary[Module, dict[tuple[Module, ...], Epilogue | None]]
_EPILOGUES = weakref.WeakKeyDictionary()


def is_on_interface(module: Module) -> bool:
    return all(name in vars(module) for name in ("config", "has_gate", "is_transposed"))


def matrix_names(experts: Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def routing(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the weights, which families pass under various names."""
    return (second, first) if first.is_floating_point() else (first, second)


def matrix(experts: Module, name: str) -> torch.Tensor:
    """As `[experts, out_features, in_features]`."""
    stored = getattr(experts, name)
    return stored.mT.contiguous() if experts.is_transposed else stored


def run_experts(experts: Module, hidden_states: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    ids, weights = routing(*args, *kwargs.values())
    if reason := why_not_ours(experts):
        if not torch.compiler.is_compiling():
            warnings.warn(f"{type(experts).__name__} runs grouped_mm: {reason}", stacklevel=1)
        return grouped_mm_experts_forward(experts, hidden_states, ids.long(), weights)
    if experts.is_transposed and may_synchronize(hidden_states):
        store_transposed(experts, True)
    first, down = (matrix(experts, name) for name in matrix_names(experts))
    epilogue = None if is_watched(*experts._modules.values()) else _known_epilogue(id(experts))
    y = compute(experts, hidden_states.to(down.dtype), first, down, ids, weights, epilogue)
    return y.to(hidden_states.dtype)


def why_not_ours(experts: Module) -> str | None:
    if getattr(experts, "has_post_expert_norm", False):
        return "each expert's result is normalized"
    matrices: list[Any] = [getattr(experts, name, None) for name in matrix_names(experts)]
    if not all(is_plain(stored) and stored.dtype in HALVES for stored in matrices):
        return "its weights are not plain float16 or bfloat16 tensors"
    return None


def compute(
    experts: Module, x: Any, first: Any, down: Any, ids: Any, weights: Any, epilogue: Any
) -> torch.Tensor:
    """`epilogue` has the fields of an `Epilogue`. With None, the module's own code runs."""
    first_bias, down_bias = (
        getattr(experts, f"{name}_bias") if experts.has_bias else None
        for name in matrix_names(experts)
    )
    x, ids, weights = x.contiguous(), ids.contiguous(), weights.contiguous()
    if epilogue is not None:
        biases: Any = dict(gate_up_bias=first_bias, down_bias=down_bias)
        options = dict(zip(Epilogue._fields, epilogue, strict=True))
        return rk.fused_moe(x, first, down, weights, ids, **options, **biases)
    order = rk.moe_sort(ids, num_experts=down.shape[0])
    rows = rk.grouped_linear(rk.gather_rows(x, order.tokens), first, order.offsets, bias=first_bias)
    rows = _activate(experts, rows)
    rows = rk.grouped_linear(rows.to(x.dtype).contiguous(), down, order.offsets, bias=down_bias)
    return rk.moe_combine(rows, weights, order.rows)


def store_transposed(experts: Module, transposed: bool) -> None:
    """Changes the strides of `[experts, in, out]` parameters, and neither shapes nor values."""
    for name in matrix_names(experts):
        stored = experts._parameters.get(name)
        is_ours = is_plain(stored) and stored.dtype in HALVES and not stored.is_meta
        if is_ours and (stored.stride(-2) == 1) != transposed:
            with torch.inference_mode(stored.is_inference()):
                data = stored.data
                stored.data = data.mT.contiguous().mT if transposed else data.contiguous()


@torch.compiler.assume_constant_result
def _known_epilogue(identity: int) -> tuple[Any, ...] | None:
    """By the `id` of a live module, since torch 2.11 cannot pass the module while it compiles."""
    experts = ctypes.cast(identity, ctypes.py_object).value
    known, children = _EPILOGUES.setdefault(experts, {}), tuple(experts._modules.values())
    if children not in known:
        known[children] = probe_gate(experts, interleaved=False)
    found = known[children]
    return found and tuple(found)


def probe_gate(experts: Module, interleaved: bool) -> Epilogue | None:
    """What lies between the two products, if our kernels can compute it."""
    with _probe.probing():
        x = _probe.spread(6, 128)
        given = torch.stack(x.chunk(2, -1), -1).flatten(-2) if interleaved else x.clone()
        try:
            result = _activate(_probe.twin_of(experts, with_own_tensors=False), given)
        except Exception:  # it needs more than its argument
            return None
        return _probe.epilogue_between(x, result, experts)


def _activate(experts: Module, rows: torch.Tensor) -> torch.Tensor:
    return experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
