"""Walks a model: replaces what is recognised, undoes that, and says what was done."""

import ast
import contextlib
import functools
import inspect
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from rtkernels.transformers import _experts
from rtkernels.transformers._attention import KNOWN_OPTIONS, NAME
from rtkernels.transformers._functions import FunctionCaller, global_names
from rtkernels.transformers._hyper import GatedConnection, SinkhornConnection
from rtkernels.transformers._hyper_layer import HyperLayer
from rtkernels.transformers._indexers import BlockIndexer, EntryIndexer, GroupIndexer
from rtkernels.transformers._latent import LatentAttention
from rtkernels.transformers._layer import DecoderLayer
from rtkernels.transformers._linear import Linear
from rtkernels.transformers._lora import Lora
from rtkernels.transformers._mlp import Mlp
from rtkernels.transformers._norms import GatedNorm, Norm
from rtkernels.transformers._probe import probing
from rtkernels.transformers._replacement import (
    HALVES,
    Context,
    Replacement,
    has_foreign_forward,
    is_plain,
    original_class,
    replace,
    restore,
)
from rtkernels.transformers._rope import RotaryEmbedding
from rtkernels.transformers._router import Router

# In the order in which they are applied: the later ones build on the earlier.
KINDS = (
    *(RotaryEmbedding, Linear, GatedNorm, Norm, Router, Mlp),
    *(EntryIndexer, GroupIndexer, BlockIndexer),
    *(LatentAttention, FunctionCaller, DecoderLayer),
    *(SinkhornConnection, GatedConnection, HyperLayer, Lora),
)
_ATTENTION, _EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"


def patch(model: Any) -> None:
    owner = _outermost(model)
    owner.init_continuous_batching = functools.partial(_init_continuous_batching, owner)
    before = vars(owner).setdefault("_before_rtkernels", [])
    if any(parameter.dtype in HALVES for parameter in model.parameters()):
        for config, attribute in _switches(model):
            if getattr(config, attribute) != NAME:
                before.append((config, attribute, getattr(config, attribute)))
                setattr(config, attribute, NAME)
    else:
        message = f"the model is {owner.dtype}, so its attention and products are left to torch"
        warnings.warn(message, stacklevel=3)
    for module in filter(_experts.is_on_interface, model.modules()):
        if module.is_transposed and module.config._experts_implementation == NAME:
            _experts.store_transposed(module, True)
    _replace_modules(model)


def _init_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers takes only its own attention there. Its manager restores ours at the end."""
    start = type(model).init_continuous_batching
    if model.config._attn_implementation != NAME:
        return start(model, *args, **kwargs)
    model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    try:
        manager = start(model, *args, **kwargs)
    except Exception:
        model.set_attn_implementation(NAME)
        raise
    manager._original_attn_impl = NAME
    return manager


def _replace_modules(model: Any) -> None:
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    tables: frozenset[tuple[str, int]] = frozenset()
    for kind in KINDS:
        for module in model.modules():
            if isinstance(module, kind):
                module._attach()
            elif not isinstance(module, Replacement) and not has_foreign_forward(module):
                facts = _recognise(kind, module, Context(parents.get(module), tables))
                if facts is not None:
                    replace(module, kind, facts)
            if kind is RotaryEmbedding and isinstance(module, RotaryEmbedding):
                tables |= {(module._facts.layout, dim) for dim in module._facts.rotary_dims}


def _recognise(kind: type[Replacement], module: Module, context: Context) -> Any:
    """A module that fails on a probe computes something else."""
    with probing(), contextlib.suppress(Exception):
        return kind.recognise(module, context)


def unpatch(model: Any) -> None:
    state = vars(_outermost(model))
    state.pop("init_continuous_batching", None)
    for config, attribute, value in reversed(state.pop("_before_rtkernels", [])):
        if getattr(config, attribute) == NAME:
            setattr(config, attribute, value)
    for module in model.modules():
        if _experts.is_on_interface(module) and module.is_transposed:
            _experts.store_transposed(module, False)
        restore(module)


def _outermost(model: Any) -> Any:
    modules = model.modules() if isinstance(model, Module) else ()
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise TypeError(f"model is a {type(model).__name__}; expected a model of transformers")
    return found


def _switches(model: Any) -> Iterator[tuple[Any, str]]:
    """The configs, and their attributes, that can be set to our implementations."""
    holders: dict[int, list[Module]] = {}
    for module in model.modules():
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            holders.setdefault(id(module.config), []).append(module)
    has_attention = any(map(_calls_interface, model.modules()))
    has_experts = any(
        _experts.is_on_interface(m) and not _why_experts_stay(m) for m in model.modules()
    )
    for modules in holders.values():
        if has_attention and not any(map(_why_attention_stays, modules)):
            yield modules[0].config, _ATTENTION
        if has_experts and not any(
            map(_why_experts_stay, filter(_experts.is_on_interface, modules))
        ):
            yield modules[0].config, _EXPERTS


def _calls_interface(module: Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in global_names(original_class(module).forward)


def _why_attention_stays(module: Module) -> str | None:
    if isinstance(module, PreTrainedModel) and not module._can_set_attn_implementation():
        return "its model is not on transformers' attention interface"
    unknown = _unknown_options(original_class(module)) if _calls_interface(module) else []
    if unknown and not (unknown == ["block_indices"] and _blocks_can_be_ours(module)):
        return f"its attention takes {', '.join(unknown)}"
    return None


def _blocks_can_be_ours(attention: Module) -> bool:
    """Our attention takes `block_indices` only from our indexer."""
    indexer = getattr(attention, "indexer", attention)
    if indexer is None or isinstance(indexer, BlockIndexer):
        return True
    context = Context(attention, frozenset())
    return not has_foreign_forward(indexer) and bool(_recognise(BlockIndexer, indexer, context))


@functools.cache
def _unknown_options(kind: type[Module]) -> list[str]:
    """The keywords of its call of the attention function that `attend` would not follow."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kind.forward)))
    except (OSError, SyntaxError):
        return ["options that cannot be read"]
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    calls = [call for call in calls if getattr(call.func, "id", None) == "attention_interface"]
    names = {keyword.arg for call in calls for keyword in call.keywords if keyword.arg}
    return sorted(names - KNOWN_OPTIONS)


def _why_experts_stay(experts: Module) -> str | None:
    return None if isinstance(experts, Replacement) else _experts.why_not_ours(experts)


def outcomes(model: Any) -> Iterator[tuple[str, bool, str]]:
    """Each module that computes something: its name, whether we run it, and how or why not."""
    _outermost(model)
    for name, module in model.named_modules():
        ours = [module._description()] if isinstance(module, Replacement) else []
        if _calls_interface(module) and hasattr(module, "config"):
            if module.config._attn_implementation == NAME:
                ours.append("attention")
            else:
                reason = f"its attention is set to {module.config._attn_implementation!r}"
                yield name, False, _why_attention_stays(module) or reason
        elif _experts.is_on_interface(module) and not ours:
            if module.config._experts_implementation == NAME and not _why_experts_stay(module):
                ours.append("experts")
            else:
                reason = f"its experts are set to {module.config._experts_implementation!r}"
                yield name, False, _why_experts_stay(module) or reason
        elif not ours and (why := _why_left(module)):
            yield name, False, why
        if ours:
            yield name, True, "; ".join(ours)


def _why_left(module: Module) -> str | None:
    weights = list(module.parameters(recurse=False))
    if has_foreign_forward(module):
        return "it has been given another forward"
    if "Attention" in type(module).__name__ and not weights:
        has_interface = any(map(_calls_interface, module.modules()))
        return None if has_interface else "it is not on transformers' attention interface"
    if not weights:
        return None
    if not all(map(is_plain, weights)):
        return "its weights are another library's tensors"
    if all(weight.dtype not in HALVES for weight in weights):
        return f"its weights are {weights[0].dtype}"
    return "no kernel of ours was found to compute it"
