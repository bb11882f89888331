"""Mamba-2's scan, which transformers has as one function for prompts and one for a step."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import rtkernels as rk
from rtkernels.transformers._probe import TOKENS, normal, same
from rtkernels.transformers._replacement import FLOATS, Context

MAX_STATE_SIZE = 512
_NOT_FOLLOWED = "seq_idx", "cu_seqlens", "state_batch_indices"


def recognise(function: Callable[..., Any], context: Context) -> tuple[str, ...] | None:
    """The names of its arguments. As for the delta rule, its torch form is probed."""
    function, (batch, tokens) = inspect.unwrap(function), TOKENS
    names = tuple(inspect.signature(function).parameters)
    heads, head_dim, groups, size, limits = 4, 3, 2, 5, (0.4, 1.1)
    x, dt = normal(*TOKENS, heads, head_dim), normal(*TOKENS, heads)
    b, c = normal(2, *TOKENS, groups, size)
    a, d, bias = -normal(heads).abs(), normal(heads), normal(heads)
    state = normal(batch, heads, head_dim, size)
    steps, last_state = functional.softplus(dt + bias), state.clone()
    if "state" in names:
        tokens, wide = 1, torch.ones(head_dim)
        given = dict(hidden_states=x[:, 0], dt=dt[:, 0, :, None] * wide, B=b[:, 0], C=c[:, 0])
        given |= dict(A=a[:, None, None], D=d[:, None], dt_bias=bias[:, None])
        found = function(state=last_state, **given, dt_softplus=True)[:, None]
    else:
        steps = steps.clamp(*limits)
        given = dict(hidden_states=x, dt=dt, A=a, B=b, C=c, D=d, dt_bias=bias)
        options = dict(chunk_size=2, dt_softplus=True, dt_limit=limits, return_final_states=True)
        found, last_state = function(**given, **options, initial_states=last_state)
    b, c = (each.repeat_interleave(heads // groups, 2)[..., None, :] for each in (b, c))
    for t, step in enumerate(steps[:, :tokens, :, None, None].unbind(1)):
        state = state * (step * a[:, None, None]).exp() + step * x[:, t, ..., None] * b[:, t]
        if not same(found[:, t], (state * c[:, t]).sum(-1) + d[:, None] * x[:, t]):
            return None
    return names if same(last_state, state) else None


def run(own: Callable[..., Any], names: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(names, args, strict=False)) | kwargs
    x, b, c = given["hidden_states"], given["B"], given["C"]
    is_usual = (
        given.get("dt_softplus")
        and all(given.get(name) is not None for name in ("D", "dt_bias"))
        and all(given.get(name) is None for name in _NOT_FOLLOWED)
        and x.dtype == b.dtype == c.dtype
        and x.dtype in FLOATS
        and b.shape[-1] <= MAX_STATE_SIZE
    )
    result = (_step if "state" in names else _scan)(given) if is_usual else None
    return own(*args, **kwargs) if result is None else result


def _dense_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _per_head(x: torch.Tensor, axes: int) -> torch.Tensor | None:
    """Without the axes after the first so many, if it is only repeated along them."""
    is_repeated = all(x.stride(axis) == 0 or x.shape[axis] == 1 for axis in range(axes, x.ndim))
    return _dense_rows(x[(..., *[0] * (x.ndim - axes))]) if is_repeated else None


def _step(given: dict[str, Any]) -> torch.Tensor | None:
    axes = dict(dt=2, A=1, D=1, dt_bias=1)
    per_head: list[Any] = [_per_head(given[name], count) for name, count in axes.items()]
    if any(each is None for each in per_head) or given["state"].stride(-1) != 1:
        return None
    dt, a, d, bias = per_head
    x, b, c = (_dense_rows(given[name]) for name in ("hidden_states", "B", "C"))
    y, _ = rk.mamba2_scan(x, dt, a, b, c, given["state"], d=d, dt_bias=bias)
    return y if given.get("z") is None else y * functional.silu(given["z"])


def _scan(given: dict[str, Any]) -> Any:
    if given.get("z") is not None or given["D"].ndim != 1:
        return None
    batch, tokens, heads, head_dim = shape = given["hidden_states"].shape
    x, dt, b, c = (_dense_rows(given[n].flatten(0, 1)) for n in ("hidden_states", "dt", "B", "C"))
    states = x.new_zeros((batch, heads, head_dim, b.shape[-1]), dtype=torch.float32)
    if given.get("initial_states") is not None:
        states.copy_(given["initial_states"])  # the caller's is not ours to update
    y, states = rk.mamba2_scan(
        *(x, dt, given["A"], b, c, states),
        d=given["D"],
        dt_bias=given["dt_bias"],
        dt_limit=given.get("dt_limit") and tuple(given["dt_limit"]),
        cu_seqlens=torch.arange(batch + 1, device=x.device) * tokens,
    )
    return (y.view(shape), states) if given.get("return_final_states") else y.view(shape)
