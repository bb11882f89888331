"""The short causal convolution of recurrent layers: one function for prompts, one for a step."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import rtkernels as rk
from rtkernels.transformers._probe import TOKENS, normal, same
from rtkernels.transformers._replacement import FLOATS, Context

MAX_WIDTH = 16
ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}


def recognise(function: Callable[..., Any], context: Context) -> tuple[str, ...] | None:
    """The names of its first arguments. As for the delta rule, its torch form is probed."""
    function, channels, width = inspect.unwrap(function), 5, 4
    x, state = normal(TOKENS[0], channels, TOKENS[1]), normal(TOKENS[0], channels, width)
    weight, bias = normal(channels, width), normal(channels)
    has_state = "conv_state" in inspect.signature(function).parameters
    given = dict(hidden_states=x, conv_state=state.clone()) if has_state else dict(hidden_states=x)
    given |= dict(weight=weight, bias=bias, activation="silu")
    whole = torch.cat([state * has_state, x], -1)
    windows = whole[..., 1:].unfold(-1, width, 1)
    expected = functional.silu((windows * weight[:, None]).sum(-1) + bias[:, None])
    if not same(function(*given.values()), expected):
        return None
    if has_state and not same(given["conv_state"], whole[..., -width:]):
        return None
    return tuple(given) if tuple(given) == function.__code__.co_varnames[: len(given)] else None


def run(own: Callable[..., Any], names: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(names, args, strict=False)) | kwargs
    x, weight = given["hidden_states"], given["weight"]
    state, bias, activation = (given.get(name) for name in ("conv_state", "bias", "activation"))
    is_usual = (
        len(args) <= len(names)
        and given.get("seq_idx") is None
        and given.get("dilation", 1) == 1
        and activation in ACTIVATIONS
        and {x.dtype, weight.dtype} <= set(FLOATS)
        and weight.shape[1] <= MAX_WIDTH
        and (bias is None or bias.dtype == weight.dtype)
        and (state is None or (state.dtype == x.dtype and state.shape[2] >= weight.shape[1] - 1))
    )
    if not is_usual:
        return own(*args, **kwargs)
    states = None if state is None else state.mT
    options: Any = dict(bias=bias, activation=ACTIVATIONS[activation])
    return rk.causal_conv1d(x.mT, weight.contiguous(), states, **options)[0].mT
