"""The convolution and scan of a Mamba-2 layer, as in Nemotron-H, Falcon-H1 and Granite."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.layers import plain
from rtkernels.engines.takeover import first
from rtkernels.engines.vllm import scope

LAYER = "MambaMixer2"


def why_not(layer: Any, config: Any) -> str | None:
    rounds_at_random = config.mamba_config.enable_stochastic_rounding
    return scope.why_not_states(layer, config) or first(
        (rounds_at_random, "states are rounded stochastically")
    )


class Layer:
    """Overrides for the mixer. vLLM puts a batch's decodes before its prompts."""

    def prepare(self: Any) -> None:
        self.taps, self.conv_bias = plain(self.conv_weights), plain(self.conv1d.bias)
        self.per_head = dict(a=plain(self.A), d=plain(self.D), dt_bias=plain(self.dt_bias))

    def get_cache_checkpoint_alignment(self) -> None:
        """No state is saved within a step, so vLLM ends steps where it wants to cache one."""

    def conv_ssm_forward(self: Any, projected_states: Tensor, output: Tensor) -> None:
        step = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if step is None:  # vLLM is measuring its memory
            output.zero_()
            return
        split = step.num_decode_tokens
        if step.num_decodes:
            slots = step.state_indices_tensor_d.view(step.num_decodes, -1)[:, 0].contiguous()
            self.mix(projected_states[:split], output[:split], slots)
        if step.num_prefills:
            rows, continues = (
                slice(split, split + step.num_prefill_tokens),
                step.has_initial_states_p,
            )
            self.mix(
                projected_states[rows],
                output[rows],
                step.state_indices_tensor_p.contiguous(),
                cu_seqlens=step.query_start_loc_p,
                has_initial_state=False if continues is None else continues,
            )

    def mix(self: Any, projected: Tensor, out: Tensor, slots: Tensor, **requests: Any) -> None:
        """Without `requests`, each token is one. The gate's columns may come first."""
        conv_states, states = self.kv_cache[:2]
        widths = [self.tped_conv_size, self.tped_dt_size]
        xbc, dt = projected[:, -sum(widths) :].split(widths, 1)
        xbc, _ = rk.causal_conv1d(
            xbc if requests else xbc[:, None],
            self.taps,
            conv_states.mT if is_conv_state_dim_first() else conv_states,
            slots,
            bias=self.conv_bias,
            activation="silu",
            **requests,
        )
        x, bc = xbc.flatten(1).tensor_split([self.tped_intermediate_size], dim=1)
        b, c = bc.unflatten(1, (2, -1, self.ssm_state_size)).unbind(1)
        x, out = (rows.unflatten(1, (-1, self.head_dim)) for rows in (x, out))
        rk.mamba2_scan(
            x,
            dt,
            b=b,
            c=c,
            states=states,
            state_indices=slots,
            out=out,
            **self.per_head,
            **requests,
        )

    def rehearse(self: Any, table: Tensor, plan: rehearsal.Rehearsal, config: Any) -> None:
        dtype, most = config.model_config.dtype, config.scheduler_config.max_num_batched_tokens
        gate = self.tped_intermediate_size if len(self.in_proj_groups) == 1 else 0

        def run() -> None:
            for requests, tokens, hint in rehearsal.batches(len(table), most):
                width = gate + self.tped_conv_size + self.tped_dt_size
                rows = [
                    plan.empty(tokens, n, dtype=dtype) for n in (width, self.tped_intermediate_size)
                ]
                starts = table.new_empty(requests + 1)
                if hint == 1:
                    self.mix(*rows, starts[:requests])
                for continues in (False, plan.empty(requests, dtype=torch.bool)):
                    self.mix(
                        *rows, starts[:requests], cu_seqlens=starts, has_initial_state=continues
                    )

        plan.add(run, *self.kv_cache)
