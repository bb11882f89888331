"""The convolution and recurrence of Qwen3-Next's linear attention."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from rtkernels.engines import rehearsal
from rtkernels.engines.layers import plain
from rtkernels.engines.recurrent import DeltaRule
from rtkernels.engines.takeover import first
from rtkernels.engines.vllm import scope

LAYER = "QwenGatedDeltaNetAttention"


def why_not(layer: Any, config: Any) -> str | None:
    return scope.why_not_states(layer, config) or first((layer.beta_scale != 1.0, "beta is scaled"))


class Layer:
    """Overrides for the layer."""

    def prepare(self: Any) -> None:
        taps, bias, a_log, dt_bias = map(
            plain, (self.conv1d.weight, self.conv1d.bias, self.A_log, self.dt_bias)
        )
        heads = self.num_k_heads // self.tp_size, self.head_k_dim
        self.rule = DeltaRule(taps[:, 0], bias, self.activation, a_log, dt_bias, *heads)

    def get_cache_checkpoint_alignment(self) -> None:
        """No state is saved within a step, so vLLM ends steps where it wants to cache one."""

    def _forward_core(
        self: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
    ) -> None:
        step = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if step is None:  # vLLM is measuring its memory
            core_attn_out.zero_()
            return
        starts, continues = step.non_spec_query_start_loc, step.has_initial_state
        self.mix(
            *(rows[: step.num_actual_tokens] for rows in (mixed_qkv, b, a, core_attn_out)),
            step.non_spec_state_indices_tensor[: len(starts) - 1].contiguous(),
            cu_seqlens=starts,
            has_initial_state=True if continues is None else continues,
        )

    def mix(
        self: Any, qkv: Tensor, b: Tensor, a: Tensor, out: Tensor, slots: Tensor, **requests: Any
    ) -> None:
        conv_states, states = self.kv_cache[:2]
        conv_states = conv_states.mT if is_conv_state_dim_first() else conv_states
        qkv = self.rule.convolve(qkv, conv_states, slots, **requests)
        self.rule.recur(qkv, a, b, states, slots, out=out, **requests)

    def rehearse(self: Any, table: Tensor, plan: rehearsal.Rehearsal, config: Any) -> None:
        dtype, heads = config.model_config.dtype, self.num_v_heads // self.tp_size
        most = config.scheduler_config.max_num_batched_tokens

        def run() -> None:
            for requests, tokens, _ in rehearsal.batches(len(table), most):
                qkv = plan.empty(tokens, self.conv_dim // self.tp_size, dtype=dtype)
                gate = plan.empty(tokens, heads, dtype=dtype)
                out = plan.empty(tokens, heads, self.head_v_dim, dtype=dtype)
                starts = table.new_empty(requests + 1)
                for continues in (True, plan.empty(requests, dtype=torch.bool)):
                    options = dict(cu_seqlens=starts, has_initial_state=continues)
                    self.mix(qkv, gate, gate, out, starts[:requests], **options)

        plan.add(run, *self.kv_cache)
