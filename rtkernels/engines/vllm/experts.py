"""Our experts and routing inside vLLM's MoE runner, which keeps the shared experts and the sums."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

import rtkernels as rk
from rtkernels.engines import lossless, weights
from rtkernels.engines.layers import Experts, plain
from rtkernels.engines.takeover import first, layer_over
from rtkernels.engines.vllm import scope
from rtkernels.engines.vllm.linear import keep_prepared, release

ACTIVATIONS = dict(
    {f"{name}{end}": name for name in ("silu", "gelu", "gelu_tanh") for end in ("", "_no_mul")},
    relu2_no_mul="relu2",
    swigluoai="clamped_swiglu",
)
RUNNERS = ("MoERunner", "TransformersMoERunner")
MATRICES = ("w13", "w2")  # gate with up, and down
MAX_ROUTED_EXPERTS, MAX_GROUPS = 2048, 32
NEVER_PADDED_TOKENS = 2  # vLLM has graphs for 1 and 2 tokens

Finder = Callable[[], Any]


def _dense(method: Any, layer: Any, matrix: str) -> Finder:
    return lambda: lossless.weight_of(layer, f"{matrix}_weight")


def _fp8(method: Any, layer: Any, matrix: str) -> Finder:
    name = f"{matrix}_{getattr(method, 'weight_scale_name', 'weight_scale')}"
    codes, scales = _dense(method, layer, matrix), plain(getattr(layer, name))
    if scales.ndim < 3:  # per tensor, where gate and up each have their own
        replace_parameter(layer, name, weights.per_row(scales, codes())[..., None])
    if (input_scales := getattr(layer, f"{matrix}_input_scale")) is not None:
        replace_parameter(layer, f"{matrix}_input_scale", input_scales.max())
    format = rk.FP8_BLOCK if method.block_quant else rk.FP8_ROW
    return lambda: rk.Quantized(codes(), plain(getattr(layer, name)), format)


def _packed(method: Any, layer: Any, matrix: str) -> Finder:
    sources = {"AutoAWQMoEMethod": "awq", "AutoGPTQMoEMethod": "gptq"}
    if source := sources.get(method.method_name):
        config = method.quant_config
        options = config.quant_type.size_bits, config.group_size, source == "awq"
    else:
        source = "compressed-tensors"
        options = method.num_bits, method.group_size, not method.symmetric
    weight = weights.integers(weights.parts_of(layer, f"{matrix}_"), source, *options)
    codes, scales, zeros = (f"{matrix}_{part}" for part in weights.INTEGER_PARTS[source])
    finder = keep_prepared(layer, codes, weight)
    release(layer, scales, zeros)
    return finder


def _mxfp4(method: Any, layer: Any, matrix: str) -> Finder:
    codes, scales = (plain(getattr(layer, f"{matrix}_{n}")) for n in ("weight", "weight_scale"))
    return keep_prepared(layer, f"{matrix}_weight", rk.Quantized(codes, scales, rk.MXFP4))


# For each of vLLM's methods, what takes a matrix from the checkpoint's layout to ours.
CONVERTERS = {
    "UnquantizedFusedMoEMethod": _dense,
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "AutoAWQMoEMethod": _packed,
    "AutoGPTQMoEMethod": _packed,
    "CompressedTensorsWNA16MoEMethod": _packed,
    "GptOssMxfp4MoEMethod": _mxfp4,
}


def why_not(runner: Any, layer: Any, config: Any) -> str | None:
    moe, method = layer.moe_config, layer.quant_method
    parallel, converter = moe.moe_parallel_config, CONVERTERS.get(method.method_name)
    blocks = getattr(method, "moe_block_shape", getattr(method, "weight_block_size", None))
    capability = current_platform.get_device_capability().to_int()
    is_spread = parallel.dp_size > 1 or parallel.pcp_size > 1 or moe.is_sequence_parallel
    swiglu = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    is_interleaved = layer.activation.value == "swigluoai"
    return scope.why_not_layers(config) or first(
        (converter is None, f"no kernel for {method.method_name}"),
        (moe.moe_backend != "auto", "this backend was asked for"),
        (is_spread or parallel.enable_eplb, "tokens or experts move between ranks"),
        (type(runner).__name__ not in RUNNERS, f"the model has a {type(runner).__name__}"),
        (moe.require_partial_expert_execution, "some experts are substituted"),
        (layer.expert_map_manager.num_fused_shared_experts, "shared experts are among them"),
        (layer.apply_router_weight_on_input, "the router weights their input"),
        (layer.activation.value not in ACTIVATIONS, f"the activation is {layer.activation.value}"),
        (swiglu != (None, None, None), "the activation is clamped"),
        (is_interleaved != (converter is _mxfp4) and converter is not _dense, "the rows' order"),
        (blocks and list(blocks) != [128, 128], f"the scales' blocks are {blocks}"),
        (converter is _fp8 and capability < 89, "vLLM has a better kernel for this GPU"),
        (converter is _mxfp4 and capability >= 100, "vLLM has a better kernel for this GPU"),
    )


@contextlib.contextmanager
def taken_over(config: Any) -> Iterator[None]:
    """Within this, new experts become ours before vLLM repacks their weights for its kernels."""

    def on_new_child(runner: Any, name: str, layer: Any) -> None:
        if isinstance(layer, RoutedExperts) and not hasattr(layer, "rtkernels_reason"):
            layer.rtkernels_reason = why_not(runner, layer, config)
            if layer.rtkernels_reason is None:
                layer_over(layer.quant_method, Method)

    with torch.nn.modules.module.register_module_module_registration_hook(on_new_child):
        yield


class Method:
    """Overrides for one of vLLM's MoE methods, which still makes and loads the parameters."""

    is_monolithic = False
    has_unpadded_output = False
    skip_forward_padding = False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self: Any, layer: Any) -> None:
        if layer.activation.value == "swigluoai":
            for name, rows in weights.gates_then_ups(layer).items():
                replace_parameter(layer, name, rows)
        convert = CONVERTERS[self.method_name]
        self._finders = [convert(self, layer, matrix) for matrix in MATRICES]

    def experts(self: Any, layer: Any) -> Experts:
        options: dict[str, Any] = dict(activation=ACTIVATIONS[layer.activation.value])
        if not layer.activation.is_gated:
            options.update(gated=False)
        if layer.expert_map is not None:
            options.update(expert_map=layer.expert_map)
        if self.moe.has_bias:
            options.update(gate_up_bias=plain(layer.w13_bias), down_bias=plain(layer.w2_bias))
        if CONVERTERS[self.method_name] is _fp8:
            scales = plain(layer.w13_input_scale), plain(layer.w2_input_scale)
            dynamic = rk.FP8_GROUP if self.block_quant else rk.FP8_ROW
            format = dynamic if scales[0] is None else rk.FP8_TENSOR
            options.update(input_quant=format, input_scales=scales)
        gate_up, down = (find() for find in self._finders)
        return Experts(gate_up, down, options)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        return layer.rtkernels_experts(x, topk_weights, topk_ids)


def shrink(layer: Any) -> None:
    if layer.rtkernels_reason is None and CONVERTERS[layer.quant_method.method_name] is _dense:
        for matrix in MATRICES:
            lossless.shrink(layer, f"{matrix}_weight")


def routing(router: Any) -> functools.partial[Any] | None:
    """`rk.moe_route` with this router's options, or None if it is of another kind."""
    kind = type(router).__name__
    if kind not in ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter"):
        return None
    extras = ("num_fused_shared_experts", "_hash_indices_table", "bias_vl")
    if router.scoring_func not in ("softmax", "sigmoid") or any(
        isinstance(value := getattr(router, name, None), Tensor) or value for name in extras
    ):
        return None
    groups = getattr(router, "num_expert_group", 1)
    bias = getattr(router, "e_score_correction_bias", None)
    count = router.global_num_experts
    if count % groups or not groups < count <= MAX_ROUTED_EXPERTS or groups > MAX_GROUPS:
        return None
    return functools.partial(
        rk.moe_route,
        top_k=router.top_k,
        scoring=router.scoring_func,
        bias=plain(bias),
        num_groups=groups,
        top_groups=getattr(router, "topk_group", 1),
        group_score="max" if bias is None else "top2",
        renormalize=router.renormalize,
        scale=float(getattr(router, "routed_scaling_factor", 1.0)),
    )


class Router:
    """Overrides for a router whose `route` is set."""

    def _compute_routing(
        self: Any, hidden_states: Tensor, router_logits: Tensor, *_: Any, **__: Any
    ) -> Any:
        return self.route(router_logits, valid_tokens=_count_real_tokens(len(router_logits)))


def _count_real_tokens(tokens: int) -> Tensor | None:
    """So that the rows which pad a batch to a graph's size cost the experts nothing."""
    is_padding = get_moe_padding_mask(tokens) if tokens > NEVER_PADDED_TOKENS else None
    if is_padding is None:
        return None
    context = get_forward_context()
    if not hasattr(context, "rtkernels_real_tokens"):  # once a step
        context.rtkernels_real_tokens = (~is_padding).sum(dtype=torch.int32)
    return context.rtkernels_real_tokens
