"""Our entry in transformers' attention interface."""

import inspect
import sys
import warnings
from typing import Any

import torch
from torch.nn import Module, functional

import rtkernels as rk
from rtkernels.transformers._latent import latents_of
from rtkernels.transformers._masks import LazyMask, Rule, additive, may_synchronize
from rtkernels.transformers._replacement import HALVES, original_class
from rtkernels.transformers._selection import as_mask, attend_to, has_selector, visible_keys

NAME = "rtkernels"
MAX_HEAD_DIM, HEAD_DIM_STEP = 512, 8

# What a module may pass to the interface. Some change nothing that the mask does not say.
KNOWN_OPTIONS = {
    *("attention_mask", "query", "key", "value", "dropout", "scaling", "is_causal", "softcap"),
    *("s_aux", "sinks", "position_bias", "indices", "cu_seq_lens_q", "cu_seq_lens_k"),
    *("position_ids", "sliding_window", "max_length_q", "max_length_k"),
    *("output_attentions", "deterministic"),
}


def attend(
    module: Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Takes `[batch, heads, tokens, head_dim]` and gives `[batch, tokens, heads, head_dim]`."""
    if (listed := options.pop("block_indices", None)) is not None:
        if not has_selector(module):
            raise ValueError(
                f"{type(module).__name__} selects blocks of keys; expected 'sdpa' for it, or"
                " rk.transformers.patch"
            )
        options |= dict(indices=listed, is_causal=False)
    if query.dtype != value.dtype or query.dtype not in HALVES:
        query, key, value = _autocast(query, key, value)
    rule, mask = _read_mask(module, attention_mask, options.get("is_causal"))
    if attention_mask is None and rule.causal and 1 < query.shape[2] < key.shape[2]:
        key, value = (x[:, :, : query.shape[2]] for x in (key, value))  # as sdpa reads no mask
    starts = _sequence_starts(attention_mask, query, key, options)

    if reason := _why_not_ours(query, key, value, options):
        if mask is None:
            mask = rule.additive(query, query.shape[2], key.shape[2])
        mask = _packed_mask(mask, starts, len(query))
        return _own_attention(reason, module, query, key, value, mask, options)

    if starts is None and (selected := _selected_keys(module, key, value, rule, mask, options)):
        return attend_to(query, key, value, *selected, mask=mask, **_softmax(query, options)), None

    for bias in _biases(query, key, options):
        if mask is not None and mask.dtype == torch.bool:
            mask = additive(mask, bias.dtype)
        mask = bias if mask is None else mask + bias
    if rule.padding is not None:
        visible = rule.padding[:, None, None]
        mask = visible if mask is None else mask + additive(visible, mask.dtype)
    if starts is not None and mask is not None:
        mask, starts = _packed_mask(mask, starts, len(query)), None
    return _launch(query, key, value, rule, mask, starts, options), None


def _autocast(*tensors: torch.Tensor) -> Any:
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    return [tensor.to(torch.get_autocast_dtype(device)) for tensor in tensors]


def _read_mask(module: Module, mask: Any, is_causal: bool | None) -> tuple[Rule, Any]:
    """As for sdpa, the call or else the layer says if it is causal only where no mask does."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if mask is None:
        return Rule(bool(is_causal)), None
    if not isinstance(mask, LazyMask):
        return Rule(False), mask
    if mask.rule is None:
        return Rule(False), mask.computed
    return Rule(False) if mask.is_implied and not is_causal else mask.rule, None


def _sequence_starts(mask: Any, query: Any, key: Any, options: Any) -> torch.Tensor | None:
    """Where each packed sequence starts among all tokens; None if each row is one sequence."""
    batch, _, tokens, _ = query.shape
    if tokens == 1 or tokens != key.shape[2]:
        return None
    if (starts := options.get("cu_seq_lens_q")) is not None:
        return starts.to(query.device)
    positions, is_compiling = options.get("position_ids"), torch.compiler.is_compiling()
    may_be_packed = is_compiling if mask is None else getattr(mask, "may_be_packed", False)
    if (
        not may_be_packed
        or positions is None
        or positions.shape not in ((1, tokens), (batch, tokens))
    ):
        return None
    if is_compiling:
        return _restarts(positions.expand(batch, -1))
    if not hasattr(mask, "starts"):  # the first layer finds them for the others
        mask.starts = _restarts(positions.expand(batch, -1))
    return mask.starts if mask.starts is None else mask.starts.to(query.device)


def _restarts(positions: torch.Tensor) -> torch.Tensor | None:
    is_first = positions == positions.amin(1, keepdim=True)
    is_first[:, :1].fill_(True)
    numbers = is_first.flatten().cumsum(0)
    if not may_synchronize(positions):
        count = len(numbers)  # the spare sequences are empty
    elif (count := int(numbers[-1])) == len(positions):
        return None
    return torch.searchsorted(numbers, torch.arange(1, count + 2, device=numbers.device))


def _packed_mask(mask: torch.Tensor, starts: torch.Tensor | None, batch: int) -> torch.Tensor:
    """A mask that also keeps packed sequences apart."""
    if starts is None:
        return mask
    tokens = torch.arange(batch * mask.shape[-1], device=mask.device, dtype=starts.dtype)
    sequence = torch.searchsorted(starts, tokens, right=True).view(batch, 1, -1, 1)
    hidden = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    return torch.where(sequence == sequence.mT, mask, hidden)


def _with_heads(indices: torch.Tensor) -> torch.Tensor:
    return indices if indices.ndim == 4 else indices[:, None]


def _selected_keys(
    module: Module, key: Any, value: Any, rule: Rule, mask: Any, options: Any
) -> Any:
    """The lists for `attend_to`, where a query sees few of the keys; or else None.

    They come from our indexer, or from the mask over latents that all heads share.
    """
    is_shared = mask is None or (mask.ndim == 4 and mask.shape[1::2] == (1, key.shape[2]))
    is_plain = not rule.causal and all(part is None for part in rule[1:])
    if not (is_shared and is_plain) or options.get("position_bias") is not None:
        return None
    if (indices := options.get("indices")) is not None:
        is_ours = has_selector(module) and options.get("s_aux") is None
        return (_with_heads(indices),) if is_ours else None
    return visible_keys(mask) if key is value and key.shape[1] == 1 and mask is not None else None


def _biases(query: torch.Tensor, key: torch.Tensor, options: Any) -> list[torch.Tensor]:
    """T5's relative positions, and the keys that a sparse model's indexer chose."""
    biases = []
    if (bias := options.get("position_bias")) is not None:
        biases.append(bias[..., : key.shape[2]])
    if (indices := options.get("indices")) is not None:
        chosen = as_mask(_with_heads(indices), key.shape[2])
        if chosen.shape[1] > 1:
            chosen = chosen.repeat_interleave(query.shape[1] // chosen.shape[1], 1)
        biases.append(additive(chosen, query.dtype))
    return biases


def _why_not_ours(query: Any, key: Any, value: Any, options: Any) -> str | None:
    if query.dtype not in HALVES or not query.dtype == key.dtype == value.dtype:
        return "its inputs are not all float16 or all bfloat16"
    if options.get("dropout"):
        return "it has dropout, in training mode"
    if options.get("output_attentions"):
        return "its weights were asked for"
    if options.get("sinks") is not None:
        return "it has a sink for each query"
    if max(query.shape[-1], value.shape[-1]) > MAX_HEAD_DIM:
        return f"its heads are wider than {MAX_HEAD_DIM}"
    return None


def _own_attention(
    reason: str, module: Module, query: Any, key: Any, value: Any, mask: Any, options: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    family = sys.modules[inspect.unwrap(original_class(module).forward).__module__]
    if not torch.compiler.is_compiling():
        warnings.warn(f"{type(module).__name__} runs its eager attention: {reason}", stacklevel=1)
    mask = additive(mask, query.dtype) if mask.dtype == torch.bool else mask
    if (indices := options.get("indices")) is not None:
        mask = mask + _biases(query, key, dict(indices=indices))[0]
    options = options | dict(scaling=options.get("scaling") or query.shape[-1] ** -0.5)
    return family.eager_attention_forward(module, query, key, value, mask, **options)


def _as_operand(x: torch.Tensor) -> torch.Tensor:
    x = x.transpose(1, 2)
    if spare := -x.shape[-1] % HEAD_DIM_STEP:
        x = functional.pad(x, (0, spare))
    return x if x.stride(-1) == 1 else x.contiguous()


def _softmax(query: torch.Tensor, options: Any) -> dict[str, Any]:
    scale, sinks = options.get("scaling"), options.get("s_aux")
    return dict(
        scale=query.shape[-1] ** -0.5 if scale is None else float(scale),
        softcap=options.get("softcap"),
        sinks=None if sinks is None else sinks.flatten(),
    )


def _launch(
    query: Any, key: Any, value: Any, rule: Rule, mask: Any, starts: Any, options: Any
) -> torch.Tensor:
    if mask is not None:
        mask = mask.expand(*mask.shape[:-2], query.shape[2], -1)[..., : key.shape[2]]
        if mask.stride(-1) != 1 or mask.shape[-1] == 1:
            mask = mask.expand(*mask.shape[:-1], key.shape[2]).contiguous()
    scores: Any = dict(_softmax(query, options), causal=rule.causal, window=rule.window, mask=mask)
    if query.shape[2] == 1 and (latents := latents_of(key, value)):
        return latents.attend(query, rule.kv_end, **scores)

    q, k, v = _as_operand(query), _as_operand(key), _as_operand(value)
    if starts is not None:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out = rk.attention(
        q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts, kv_end=rule.kv_end, **scores
    )
    if starts is not None:
        out = out.unflatten(0, (len(query), -1))
    return out if out.shape[-1] == value.shape[-1] else out[..., : value.shape[-1]].contiguous()
