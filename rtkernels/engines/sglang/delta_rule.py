"""Overrides for SGLang's backend of Qwen3-Next's linear attention, which keeps its metadata."""

from typing import Any

import torch
from torch import Tensor

from rtkernels.engines import rehearsal
from rtkernels.engines.layers import plain
from rtkernels.engines.recurrent import DeltaRule


def rule_of(layer: Any) -> DeltaRule:
    taps, bias, a_log, dt_bias = map(
        plain, (layer.conv_weights, layer.bias, layer.A_log, layer.dt_bias)
    )
    heads = layer.num_k_heads, layer.head_k_dim
    return DeltaRule(taps, bias, layer.activation, a_log, dt_bias, *heads)


class Backend:
    """To cache a prefix, SGLang has a request's states "tracked": copied to another slot."""

    def supports_prefill_graph_extend(self) -> bool:
        return False

    def _states(self: Any, layer: Any) -> tuple[Tensor, Tensor]:
        cache = self.state_layer_cache(layer.layer_id)
        return cache.conv[0], cache.temporal

    def _decode(self, layer: Any, qkv: Tensor, a: Tensor, b: Tensor, slots: Tensor) -> Tensor:
        conv_states, states = self._states(layer)
        qkv = layer.rule.convolve(qkv[:, None], conv_states.mT, slots)[:, 0]
        return layer.rule.recur(qkv, a, b, states, slots)

    def forward_decode(
        self: Any, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any
    ) -> Tensor:
        slots = self.forward_metadata.mamba_cache_indices
        out = self._decode(layer, mixed_qkv, a, b, slots)
        self._track_mamba_state_decode(forward_batch, *self._states(layer), slots, layer.layer_id)
        return out[None]

    def forward_extend(
        self: Any, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any
    ) -> Tensor:
        step, (conv_states, states) = self.forward_metadata, self._states(layer)
        slots, starts = step.mamba_cache_indices, step.query_start_loc
        if step.has_mamba_track_mask:
            conv_states[step.conv_states_mask_indices] = mixed_qkv[step.track_conv_indices].mT
        continues = forward_batch.extend_prefix_lens > 0
        qkv = layer.rule.convolve(
            mixed_qkv, conv_states.mT, slots, cu_seqlens=starts, has_initial_state=continues
        )
        if step.has_mamba_track_mask and len(step.track_ssm_h_dst):
            out = self._recur_in_two(layer.rule, qkv, a, b, states)
        else:
            out = layer.rule.recur(qkv, a, b, states, slots, cu_seqlens=starts)
        if step.has_mamba_track_mask and len(step.track_ssm_final_dst):
            states[step.track_ssm_final_dst] = states[step.track_ssm_final_src]
        return out[None]

    def _recur_in_two(
        self: Any, rule: DeltaRule, qkv: Tensor, a: Tensor, b: Tensor, states: Tensor
    ) -> Tensor:
        """Requests pause where they are tracked. Each call gives zeros for the other's tokens."""
        step = self.forward_metadata
        slots, starts = step.mamba_cache_indices, step.query_start_loc
        if not hasattr(step, "rtkernels_halves"):  # once a step
            cuts = starts[:-1] + step.track_chunk_idx.clamp(min=0) * self.mamba_chunk_size
            bounds = torch.cat([torch.stack([starts[:-1], cuts], 1).flatten(), starts[-1:]])
            halves = slots.new_full((2, len(slots), 2), -1)
            halves[0, :, 0] = halves[1, :, 1] = slots
            step.rtkernels_halves = bounds, *halves.flatten(1)
        bounds, firsts, seconds = step.rtkernels_halves
        out = rule.recur(qkv, a, b, states, firsts, cu_seqlens=bounds)
        states[step.track_ssm_h_dst] = states[slots[step.track_ssm_h_batch_src]]
        return out.add_(rule.recur(qkv, a, b, states, seconds, cu_seqlens=bounds))

    def rehearse(self: Any, layer: Any, plan: rehearsal.Rehearsal, most: int) -> None:
        (conv_states, states), rule = self._states(layer), layer.rule

        def run() -> None:
            for requests, tokens, hint in rehearsal.batches(2 * self.req_to_token_pool.size, most):
                qkv = plan.empty(tokens, len(rule.taps), dtype=conv_states.dtype)
                gate = qkv.new_empty(tokens, len(rule.a_log))
                starts = plan.empty(requests + 1, dtype=torch.int32)
                slots, continues = starts[:-1], starts.new_empty(requests, dtype=torch.bool)
                if hint == 1:
                    self._decode(layer, qkv, gate, gate, slots)
                options = dict(cu_seqlens=starts, has_initial_state=continues)
                rule.convolve(qkv, conv_states.mT, slots, **options)
                rule.recur(qkv, gate, gate, states, slots, cu_seqlens=starts)

        plan.add(run, conv_states, states)
