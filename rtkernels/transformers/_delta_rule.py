"""The gated delta rule of Qwen3-Next and Kimi Linear, which transformers has as two functions."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import rtkernels as rk
from rtkernels.transformers._probe import TOKENS, normal, same
from rtkernels.transformers._replacement import FLOATS, Context

MAX_KEY_DIM = 512


def recognise(function: Callable[..., Any], context: Context) -> bool | None:
    """Probes the function's torch form, since the package that may stand behind it needs a GPU."""
    for per_channel in (False, True):
        with contextlib.suppress(RuntimeError, IndexError, ValueError):  # the other shape of decay
            if _is_delta_rule(inspect.unwrap(function), per_channel):
                return True
    return None


def _is_delta_rule(function: Callable[..., Any], per_channel: bool) -> bool:
    heads, key_dim, value_dim = 2, 8, 4
    q, k, v = (normal(*TOKENS, heads, width) for width in (key_dim, key_dim, value_dim))
    decay = -normal(*TOKENS, heads, key_dim if per_channel else 1).abs()
    g, beta = decay.squeeze(-1), normal(*TOKENS, heads).sigmoid()
    state = normal(TOKENS[0], heads, key_dim, value_dim)
    options = dict(initial_state=state.clone(), output_final_state=True)
    found, last_state = function(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **options)
    q, k = (functional.normalize(x, dim=-1)[..., None] for x in (q, k))
    for t in range(TOKENS[1]):
        state = state * decay[:, t, :, :, None].exp()
        error = v[:, t] - (state * k[:, t]).sum(-2)
        state = state + k[:, t] * (beta[:, t, :, None] * error)[:, :, None]
        if not same(found[:, t], (state * q[:, t]).sum(-2) * key_dim**-0.5):
            return False
    return same(last_state, state)


def run(own: Callable[..., Any], facts: bool, *args: Any, **kwargs: Any) -> Any:
    is_usual = len(args) == 3 and kwargs.get("use_qk_l2norm_in_kernel") and "g" in kwargs
    if not is_usual or kwargs.get("cu_seqlens") is not None:
        return own(*args, **kwargs)
    q, k, v = args
    batch, tokens, _, key_dim = q.shape
    if not (q.dtype == k.dtype == v.dtype and q.dtype in FLOATS) or key_dim > MAX_KEY_DIM:
        return own(*args, **kwargs)
    initial = kwargs.get("initial_state")
    states = q.new_zeros((batch, v.shape[2], key_dim, v.shape[3]), dtype=torch.float32)
    if initial is not None:
        states.copy_(initial)  # the caller's is not ours to update
    starts = None if tokens == 1 else torch.arange(batch + 1, device=q.device) * tokens
    q, k, v, g, beta = (x.flatten(0, 1).contiguous() for x in (*args, kwargs["g"], kwargs["beta"]))
    out, states = rk.gated_delta_rule(
        q, k, v, g, beta, states, cu_seqlens=starts, normalize_qk=True
    )
    return out.view(args[2].shape), states if kwargs.get("output_final_state") else None
