"""Gated DeltaNet over packed requests."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat.flashinfer._states import as_rows, from_pool

LEAST_DECAY = 1e-30  # its logarithm must be finite, since those of a chunk are subtracted


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    output: Tensor | None = None,
    output_state: Tensor | None = None,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    use_cp: bool | str = "auto",
    state_indices: Tensor | None = None,
    *,
    backend: str = "auto",
    output_state_indices: Tensor | None = None,
    checkpoint_state_indices: Tensor | None = None,
) -> Any:
    """`rk.gated_delta_rule`. `g` is the decay itself, and a state is `[heads, values, keys]`.

    With `state_indices` the states are pools, where -1 reads zeros and writes nothing.
    """
    if state_checkpoints is not None or checkpoint_every_n_tokens:
        refuse(
            "flashinfer.gdn_prefill.*", "state_checkpoints", "end a call where a state is wanted"
        )
    if cu_seqlens is None:
        raise ValueError("cu_seqlens is None; expected where each request's tokens start")
    targets = state_indices if output_state_indices is None else output_state_indices
    if output_final_state and output_state is None and targets is not None:
        raise ValueError("state indices are given, but no output_state to write to")
    heads = max(q.shape[1], v.shape[1])
    k, v = _with_heads(k, q.shape[1]), _with_heads(v, heads)
    gates = q.shape[0], heads
    g = q.new_zeros(gates) if g is None else g.float().clamp(min=LEAST_DECAY).log_()
    beta = q.new_ones(gates) if beta is None else beta
    shape = cu_seqlens.shape[0] - 1, heads, v.shape[2], q.shape[2]
    if initial_state is None:
        states = q.new_zeros(shape, dtype=torch.float32)
    elif state_indices is None:
        states = initial_state.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    else:
        states = from_pool(initial_state, state_indices).float()
    options: dict[str, Any] = dict(normalize_qk=use_qk_l2norm_in_kernel, scale=scale, out=output)
    options.update(cu_seqlens=cu_seqlens, layout="VK")
    output, _ = rk.gated_delta_rule(q, k, v, g, beta, states, **options)
    if output_state is not None and targets is not None:
        rk.scatter_rows(as_rows(states.to(output_state.dtype)), targets, as_rows(output_state))
    elif output_state is not None:
        output_state.copy_(states)
    elif output_final_state:
        output_state = states
    return (output, output_state) if output_final_state else output


def _with_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] >= heads else x.repeat_interleave(heads // x.shape[1], 1)
