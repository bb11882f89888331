"""Walks a loaded model, and takes over each module that one of our layers computes."""

import copy
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import max_prefill_buffer_tokens
from sglang.srt.layers import activation, layernorm
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.layers.sampler import Sampler as StockSampler
from torch import Tensor

from rtkernels.engines import lossless
from rtkernels.engines.layers import Linear, Norm, Rotation, plain
from rtkernels.engines.rehearsal import Rehearsal
from rtkernels.engines.sglang import (
    attention,
    decoder,
    delta_rule,
    experts,
    mla,
    modules,
    quantized,
    sampler,
    scope,
    sparse_mla,
)
from rtkernels.engines.takeover import Report, first, layer_over, selectors_and_mixers

MAX_PROMPT_LOGITS = 2048  # SGLang scores a prompt in chunks of so many tokens


@register_attention_backend(scope.BACKEND)
def _make_backend(runner: Any) -> attention.Backend:
    if reason := scope.why_not_attention(runner.server_args):
        raise ValueError(f"rtkernels cannot be the attention backend: {reason}")
    if scope.is_sparse(runner.server_args):
        return sparse_mla.Backend(runner)
    return (mla.Backend if runner.use_mla_backend else attention.Backend)(runner)


def _norm_of(module: Any) -> Norm:
    offset = float(isinstance(module, layernorm.GemmaRMSNorm))
    return Norm(plain(module.weight), module.variance_epsilon, offset)


class Adoption:
    """Fills `report`, and adds to `plan` the calls that reach every kernel.

    A module is `fused` if an outer one calls its kernels in other forms, and rehearses those.
    """

    def __init__(self, runner: Any) -> None:
        self.runner, self.arguments = runner, runner.server_args
        self.report = Report("SGLang")
        self.plan = Rehearsal(next(runner.model.parameters()).device)
        self.backend = getattr(runner.attn_backend, "full_attn_backend", runner.attn_backend)
        values, self.max_requests = resolving_view(self.arguments), runner.req_to_token_pool.size
        self.speculates = bool(values.speculative_algorithm)
        self.max_rows = self.max_requests * (values.speculative_num_draft_tokens or 1)
        prefill = max_prefill_buffer_tokens(self.arguments) or values.max_prefill_tokens
        self.max_tokens = prefill + self.max_rows  # decodes may join a chunk

    def adopt(self) -> None:
        is_draft = first((self.runner.is_draft_worker, "it drafts"))
        reason = scope.why_nothing(self.arguments) or is_draft
        for kind, _ in selectors_and_mixers(self.runner.model):
            self.report.add(kind, reason)
        if reason:
            self.report.add("model", reason)
            return
        self._visit(self.runner.model, fused=False)
        self._head(self.runner.model)
        self._sampler(self.runner.sampler)
        lossless.add_to(self.report, self.runner.model)

    def _visit(self, module: Any, fused: bool) -> None:
        """Children come first, since what their parent becomes depends on them."""
        kind = type(module).__name__
        why_not_fused = self._why_not_fused(module) if kind.endswith("DecoderLayer") else None
        if kind.endswith("DecoderLayer"):
            fused = not (why_not_fused or self.speculates)  # drafts make some layers run unfused
        for name, child in module.named_children():
            is_mixture = hasattr(module, "experts")
            self._visit(child, (fused and not is_mixture) or name == "gate_up_proj")
        if isinstance(module, layernorm.RMSNorm | layernorm.GemmaRMSNorm):
            self._norm(module)
        elif kind == "FusedRMSNormGated":
            self._gated_norm(module)
        elif isinstance(module, LinearBase):
            self._linear(module, fused)
        elif isinstance(module, RadixLinearAttention):
            self._delta_rule(module)
        elif hasattr(module, "qkv_proj") or hasattr(module, "attn_mha"):
            self._attention(module)
        elif hasattr(module, "gate_up_proj"):
            self._mlp(module, fused)
        elif hasattr(module, "topk") and hasattr(module, "experts"):
            self._experts(module)
        if kind.endswith("DecoderLayer") and self.report.add("fused layer", why_not_fused):
            layer_over(module, decoder.Layer)
            module.prepare(self.backend)
            module.rehearse(self.plan, self.max_tokens, self.max_requests)

    def _why_not_fused(self, layer: Any) -> str | None:
        values, kind = resolving_view(self.arguments), type(layer).__name__
        linears = (module for module in layer.modules() if isinstance(module, LinearBase))
        return first(
            (kind not in decoder.LAYERS, f"no fusions for {kind}"),
            (values.tp_size * values.pp_size > 1, "ranks exchange its results"),
            (not isinstance(self.backend, attention.Backend), "attention is not ours"),
            (any(quantized.why_not(x, self.arguments) for x in linears), "a product is not ours"),
        )

    def _rows(self, tokens: int, *shape: int) -> Tensor:
        return self.plan.empty(tokens, *shape, dtype=self.runner.dtype)

    def _norm(self, module: Any) -> None:
        self.report.add("norm", None)
        layer_over(module, modules.RmsNorm)
        module.norm = norm = _norm_of(module)

        def run(tokens: int) -> None:
            x, residual = (self._rows(tokens, len(module.weight)) for _ in range(2))
            module(x)
            module(x, residual)

        self.plan.add_by_tokens(run, self.max_tokens, norm)

    def _gated_norm(self, module: Any) -> None:
        """Each head of each token is a row."""
        self.report.add("norm", None)
        layer_over(module, modules.GatedNorm)
        heads = self.runner.model_config.hf_config.linear_num_value_heads
        heads //= resolving_view(self.arguments).tp_size

        def run(tokens: int) -> None:
            module(*(self._rows(tokens * heads, len(module.weight)) for _ in range(2)))

        self.plan.add_by_tokens(run, self.max_tokens, module.weight)

    def _product(self, module: Any) -> Linear:
        ((weight, input_format, input_scale),) = quantized.matrices(module)
        return Linear(weight, self.runner.dtype, None, input_format, input_scale)

    def _linear(self, module: Any, fused: bool) -> None:
        if getattr(module, "weight", None) is not None and module.weight.ndim > 2:
            return  # SGLang keeps a convolution's taps in one
        if not self.report.add("linear", quantized.why_not(module, self.arguments)):
            return
        module.quant_method = copy.copy(module.quant_method)
        layer_over(module.quant_method, modules.LinearMethod)
        module._use_tinygemm = False  # with it, gpt-oss's router would pass its method by
        module.rtkernels_linear = linear = self._product(module)
        if not fused:
            linear.rehearse(self.plan, self.max_tokens, self.runner.dtype, module.bias)

    def _attention(self, module: Any) -> None:
        is_ours = isinstance(self.backend, attention.Backend)
        reason = None if is_ours else scope.why_not_attention(self.arguments) or "it is wrapped"
        if not self.report.add("attention", reason):
            self.report.add("rope", "it goes with attention")
        elif hasattr(module, "attn_mha"):
            self._latent_attention(module)
        else:
            is_gated = getattr(module, "attn_output_gate", False)
            if self.report.add("rope", first((is_gated, "it fuses it with the output's gate"))):
                self._rotation(module)
            self.backend.rehearse(module.attn, self.plan, self.max_tokens)

    def _rotation(self, module: Any) -> None:
        layer_over(module, modules.SelfAttention)
        norms = map(_norm_of, (module.q_norm, module.k_norm)) if hasattr(module, "q_norm") else ()
        module.attn.sinks = plain(getattr(module, "sinks", None))
        module.attn.rotation = Rotation(modules.angles_of(module.rotary_emb), *norms)

    def _latent_attention(self, module: Any) -> None:
        self.report.add("rope", None)
        layer_over(module, sparse_mla.SelfAttention if module.use_dsa else mla.SelfAttention)
        module.prepare()
        self.backend.rehearse(module.attn_mha, self.plan, self.max_tokens)

        def run(tokens: int) -> None:
            positions = self.plan.empty(tokens, dtype=torch.int64)
            module.project(self._rows(tokens, module.hidden_size), positions)

        self.plan.add_by_tokens(run, self.max_tokens)

    def _delta_rule(self, layer: Any) -> None:
        hybrid, backend = self.runner.attn_backend, self.runner.attn_backend.linear_attn_backend
        dtype = backend.state_layer_cache(layer.layer_id).conv[0].dtype
        reason = scope.why_not_delta_rule(self.arguments) or first(
            (dtype != self.runner.dtype, f"the convolution's state is in {dtype}")
        )
        if self.report.add("linear attention", reason):
            layer_over(backend, delta_rule.Backend)
            # Like attention, it runs between the pieces of a prefill's graph.
            hybrid.use_captured_forward_metadata_for_breakable_cuda_graph = False
            hybrid.prefill_cuda_graph_max_batch_size = None
            layer.rule = delta_rule.rule_of(layer)
            backend.rehearse(layer, self.plan, self.max_tokens)

    def _mlp(self, module: Any, fused: bool) -> None:
        linear = getattr(module.gate_up_proj, "rtkernels_linear", None)
        if self.report.add("activation", first((not linear, "it goes with the product"))):
            layer_over(module, modules.Mlp)
            is_silu = isinstance(module.act_fn, activation.SiluAndMul)
            module.activation = "silu" if is_silu else "gelu_tanh"
            if linear and not fused:
                width = linear.in_features
                self.plan.add_by_tokens(
                    lambda n: module.inner(self._rows(n, width)), self.max_tokens, linear
                )

    def _experts(self, mixture: Any) -> None:
        layer, router = mixture.experts, mixture.topk
        reason = quantized.why_not(layer, self.arguments)
        self.report.add("routing", reason and "it goes with the experts")
        if not self.report.add("experts", reason):
            return
        layer_over(layer.quant_method, experts.Method)
        layer_over(router, experts.Router)
        layer.quant_method.experts = ours = experts.experts_of(layer)
        router.route = experts.routing(router.topk_config)
        if is_deepseek := type(mixture).__name__ == "DeepseekV2MoE":
            layer_over(mixture, experts.DeepseekMixture)
            mixture.prepare()

        def run(tokens: int) -> None:
            x, logits = (self._rows(tokens, n) for n in (layer.hidden_size, layer.num_experts))
            if is_deepseek:
                logits = mixture.scores(mixture.add(x, torch.empty_like(x)))
            for valid_tokens in None, self.plan.empty(dtype=torch.int32):
                choices = router.route(logits, valid_tokens=valid_tokens)
            ours(x, *choices)

        self.plan.add_by_tokens(run, self.max_tokens, ours)

    def _head(self, model: Any) -> None:
        processor, head = model.logits_processor, quantized.head_of(model)
        if head and self.report.add("head", quantized.why_not_head(model)):
            layer_over(processor, modules.LogitsProcessor)
            processor.head = self._product(head)
            most = min(max(self.max_rows, MAX_PROMPT_LOGITS), self.max_tokens)
            processor.head.rehearse(self.plan, most, self.runner.dtype, None)

    def _sampler(self, stock: Any) -> None:
        self.report.add("penalties", scope.why_not_penalties(self.arguments))
        reason = first((type(stock) is not StockSampler, f"it is a {type(stock).__name__}"))
        if self.report.add("sampling", reason):
            layer_over(stock, sampler.Sampler)
        sampler.rehearse(self.plan, self.max_requests, self.runner.model_config.vocab_size)
