"""Our experts and routing inside SGLang's MoE layers, which keep the sums across ranks."""

import functools
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from torch import Tensor

import rtkernels as rk
from rtkernels.engines.layers import Experts, Linear, plain
from rtkernels.engines.sglang import quantized


def experts_of(layer: Any) -> Experts:
    gate_up, down = quantized.matrices(layer)
    options: dict[str, Any] = dict(activation=layer.moe_runner_config.activation)
    if quantized.is_clamped(layer):
        biases = dict(
            gate_up_bias=plain(layer.w13_weight_bias), down_bias=plain(layer.w2_weight_bias)
        )
        options.update(biases, activation="clamped_swiglu")
    if gate_up.input_format:
        scales = gate_up.input_scale, down.input_scale
        options.update(input_quant=gate_up.input_format, input_scales=scales)
    return Experts(gate_up.weight, down.weight, options)


def routing(config: Any) -> functools.partial[Any]:
    """`rk.moe_route` with the options of a `TopKConfig`."""
    bias, groups = plain(config.correction_bias), config.num_expert_group or 1
    return functools.partial(
        rk.moe_route,
        top_k=config.top_k,
        scoring=config.scoring_func,
        bias=bias,
        num_groups=groups,
        top_groups=config.topk_group or 1,
        group_score="max" if bias is None else "top2",
        renormalize=config.renormalize,
        scale=float(config.routed_scaling_factor or 1),
    )


class Router:
    route: functools.partial[Any]

    def forward(self: Any, hidden_states: Tensor, router_logits: Tensor) -> Any:
        """The rows that pad a batch to a graph's size cost the experts nothing."""
        count, _ = self.routing_inputs()
        valid_tokens = None if count is None else count.view(()).int()
        choices = self.route(router_logits, valid_tokens=valid_tokens)
        return StandardTopKOutput(*choices, router_logits)


class Method:
    experts: Experts

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        weights, expert_ids, _ = dispatch_output.topk_output
        return StandardCombineInput(
            self.experts(dispatch_output.hidden_states, weights, expert_ids)
        )


class DeepseekMixture:
    """Overrides for `DeepseekV2MoE`, which leaves the routed experts' factor to the router."""

    def prepare(self: Any) -> None:
        weight = plain(self.gate.weight)
        exact = functools.partial(rk.router_logits, weight=weight)
        self.scores = exact if weight.dtype == torch.float32 else Linear(weight, torch.float32)

    @staticmethod
    def add(routed: Tensor, shared: Tensor) -> Tensor:
        return rk.scaled_add(routed, shared, out=routed)

    def forward(self: Any, x: Tensor, *_: Any) -> Tensor:
        result = self.experts(x, self.topk(x, self.scores(x)))
        shared = self._forward_shared_experts(x)
        if shared is not None and not self._shared_expert_tp1:  # else it follows the ranks' sum
            self.add(result, shared)
        return self._finalize_normal_output(result, shared)
