"""Gated DeltaNet for `[batch, tokens, ...]`: a decode, or the drafts of a verify step."""

import functools
from typing import Any

from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import counting
from rtkernels.compat.flashinfer._states import as_rows, from_pool


def gated_delta_rule_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`rk.gated_delta_rule`, on each request's `[heads, keys, values]` in place."""
    options = dict(a_log=A_log, dt_bias=dt_bias, scale=scale, normalize_qk=use_qk_l2norm)
    return _run((q, k, v, a, b), output, options, state, None, layout="KV"), state


def gated_delta_rule_decode_pretranspose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    disable_state_update: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`gated_delta_rule_mtp`, on each request's `state` or on the pool `initial_state`."""
    pool = initial_state if state is None else state
    if pool is None or (initial_state is None) != (initial_state_indices is None):
        raise ValueError("expected either state, or initial_state with initial_state_indices")
    slots = counting(len(q), q.device) if initial_state_indices is None else initial_state_indices
    return gated_delta_rule_mtp(
        *(q, k, v, pool, slots, A_log, a, dt_bias, b, scale, output, intermediate_states_buffer),
        disable_state_update=disable_state_update,
        use_qk_l2norm=use_qk_l2norm,
        output_state_indices=output_state_indices,
    )


def gated_delta_rule_mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool | None = None,
    use_qk_l2norm: bool = True,
    output_state_indices: Tensor | None = None,
    cache_replayssm: bool = False,
    replayssm_rawv: None = None,
    replayssm_rawk: None = None,
    replayssm_g: None = None,
    replayssm_beta: None = None,
    verify_parents: None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs, and the pool of `[heads, values, keys]`. A request whose slot is -1 gives zeros.

    The state after each token goes to the buffer, or to the slots `ssm_state_indices`. Without
    those, the last goes back to the pool if `disable_state_update` is False.
    """
    if cache_replayssm or verify_parents is not None:
        refuse(
            "flashinfer.gdn_decode.*",
            "cache_replayssm or verify_parents",
            "verify a chain, into intermediate_states_buffer",
        )
    pool, reads, buffer = initial_state, initial_state_indices, intermediate_states_buffer
    if buffer is not None and ssm_state_indices is not None:
        raise ValueError("intermediate_states_buffer and ssm_state_indices are both given")
    options = dict(a_log=A_log, dt_bias=dt_bias, scale=scale, normalize_qk=use_qk_l2norm)
    run = functools.partial(_run, (q, k, v, a, b), output, options)
    writes_back = disable_state_update is False and ssm_state_indices is None
    if writes_back and buffer is None and output_state_indices is None:
        return run(pool, reads), pool
    # The op goes on in the slot that it starts from, so that gets a copy of the state.
    copies, is_padding = from_pool(pool, reads), reads < 0
    if buffer is not None:
        states, slots = _steps(buffer, *q.shape[:2])
    elif ssm_state_indices is not None:
        states, slots = pool, ssm_state_indices
    else:
        states, slots = copies, counting(len(q), q.device)[:, None]
    slots = slots.masked_fill(is_padding[:, None], -1)
    if states is not copies:
        rk.scatter_rows(as_rows(copies), slots[:, 0].contiguous(), as_rows(states))
    output = run(states, slots[:, 0] if states is copies else slots)
    if writes_back:
        writes = reads if output_state_indices is None else output_state_indices
        last = copies if states is copies else from_pool(states, slots[:, -1].contiguous())
        rk.scatter_rows(as_rows(last), writes.masked_fill(is_padding, -1), as_rows(pool))
    return output, pool


def _steps(buffer: Tensor, batch: int, tokens: int) -> tuple[Tensor, Tensor]:
    """`[batch, steps, ...]` as a pool, and each token's slot. It may be cut from more steps."""
    if len(buffer) < batch or buffer.shape[1] < tokens or buffer.stride(0) % buffer.stride(1):
        raise ValueError(
            f"intermediate_states_buffer has shape {list(buffer.shape)};"
            f" expected at least {batch} requests of {tokens} evenly spaced steps"
        )
    pitch = buffer.stride(0) // buffer.stride(1)
    shape = (batch - 1) * pitch + tokens, *buffer.shape[2:]
    slots = counting(batch, buffer.device)[:, None] * pitch + counting(tokens, buffer.device)
    return buffer.as_strided(shape, buffer.stride()[1:]), slots


def _run(
    inputs: tuple[Tensor, ...],
    output: Tensor | None,
    options: dict[str, Any],
    states: Tensor,
    slots: Tensor | None,
    layout: str = "VK",
) -> Tensor:
    q, k, v, a, b = (x.flatten(0, 1) for x in inputs)
    batch, tokens = inputs[0].shape[:2]
    starts = counting(batch + 1, q.device) * tokens if tokens > 1 else None
    output = v.new_empty(inputs[2].shape) if output is None else output
    out = output.view(v.shape)
    rk.gated_delta_rule(
        q, k, v, a, b, states, slots, cu_seqlens=starts, layout=layout, out=out, **options
    )
    return output
