"""Walks a loaded model, and takes over each module that one of our layers computes."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.worker.gpu.sample.prompt_logprob import CHUNK_SIZE as MAX_PROMPT_LOGITS

from rtkernels.engines import lossless
from rtkernels.engines.layers import GatedMlp
from rtkernels.engines.rehearsal import Rehearsal
from rtkernels.engines.takeover import Report, first, layer_over, selectors_and_mixers
from rtkernels.engines.vllm import (
    attention,
    decoder,
    delta_rule,
    experts,
    hyper,
    lora,
    mamba2,
    mla,
    modules,
    sparse_mla,
    standalone,
)
from rtkernels.engines.vllm.linear import Dense
from rtkernels.engines.vllm.platform import declined_attention
from rtkernels.engines.vllm.scope import (
    is_lossless,
    why_not_layers,
    why_not_sparse,
    why_not_weights,
)

RECURRENCES = {kind.LAYER: kind for kind in (delta_rule, mamba2)}


class Adoption:
    """Fills `report`, and adds to `plan` the calls that need no cache.

    A module is `fused` if a step of an outer module computes it.
    """

    def __init__(self, config: Any, report: Report, plan: Rehearsal) -> None:
        self.config, self.report, self.plan = config, report, plan
        self.max_tokens = config.scheduler_config.max_num_batched_tokens
        self.dtype = config.model_config.dtype
        self.refusal, self.why_not_fused = why_not_weights(config), why_not_layers(config)
        self._fused_layers: list[Any] = []
        self._fused_model: Any = None  # the one whose layers were fused last
        self._forwards: list[Any] = []
        self._seen: set[Any] = set()

    def adopt(self, model: Any) -> None:
        """The towers of a multimodal model stay vLLM's, apart from their quantized products."""
        is_multimodal = getattr(model, "supports_multimodal", False)
        language_model = model.get_language_model() if is_multimodal else model
        if is_lossless(self.config):
            self._shrink(language_model)
        self._selectors_and_mixers(language_model)
        self._visit(language_model, None, fused=False)
        for module in model.modules():
            if module not in self._seen and hasattr(module, "rtkernels_product"):
                self._linear(module, fused=False)
        head = getattr(language_model, "lm_head", None)
        if isinstance(head, VocabParallelEmbedding):
            self._head(head)

    def rehearse_rest(self, runner: Any) -> None:
        """Once vLLM has made its trial run and its cache, whose layouts kernels depend on."""
        layers = self.config.compilation_config.static_forward_context
        tables = runner.block_tables.input_block_tables
        for groups, table in zip(runner.attn_groups, tables, strict=False):
            for layer in (layers[name] for group in groups for name in group.layer_names):
                if isinstance(layer, delta_rule.Layer | mamba2.Layer):
                    layer.rehearse(table, self.plan, self.config)
                elif isinstance(getattr(layer, "impl", None), attention.Impl | mla.Impl):
                    layer.impl.rehearse(layer, table, self.plan, self.config)
        for layer in self._fused_layers:
            layer.rehearse_with_cache(self.plan, self.max_tokens)
        for forward in self._forwards:
            for step in forward.steps:
                step.rehearse(self.plan, self.max_tokens, forward.traits)

    def _shrink(self, model: Any) -> None:
        """Routers and other small layers stay, since models often read their weights directly."""
        for name, module in model.named_modules():
            if module in self._seen:  # a draft has it from its target
                continue
            is_dense = isinstance(modules.product_of(module), Dense)
            stays = isinstance(module, ReplicatedLinear) or name.endswith(lossless.READ_DIRECTLY)
            if isinstance(module, MoERunner):
                experts.shrink(module.routed_experts)
            elif is_dense and module is getattr(model, "lm_head", None):
                if self.config.model_config.head_dtype == self.dtype:
                    lossless.shrink_head(model, module, bool(self.config.speculative_config))
            elif is_dense and isinstance(module, LinearBase) and not stays:
                lossless.shrink(module)
        lossless.add_to(self.report, model)

    def _visit(self, module: Any, parent: Any, fused: bool) -> None:
        if module in self._seen:
            return
        self._seen.add(module)
        kind, is_leaf = type(module).__name__, next(module.children(), None) is None
        if isinstance(module, Attention | MLAAttention):
            self._attention(module)
        elif isinstance(module, LinearBase):
            self._linear(module, fused)
        elif isinstance(module, BaseLinearLayerWithLoRA):
            self._adapters(module)
        elif isinstance(module, MoERunner):
            self._experts(module)
        elif isinstance(module, MambaBase):
            self._recurrence(module)
        elif kind.endswith("DecoderLayer"):
            fused = self._decoder_layer(module, parent)
        elif hasattr(module, "experts"):
            fused = False
        elif "Norm" in kind and is_leaf:
            self._norm(module, fused)
        elif kind.endswith("RotaryEmbedding"):
            self._rope(module, fused or parent is self._fused_model)
        elif kind.endswith("AndMul"):
            self._activation(module, fused)
        elif not fused and not self.why_not_fused and (mlp := modules.mlp_of(module)):
            fused = self._mlp(module, mlp)
        for child in module.children():
            self._visit(child, parent if isinstance(module, torch.nn.ModuleList) else module, fused)

    def _is_known(self, kind: str, found: Any, module: Any) -> bool:
        unknown = first((not found, f"no kernel for this {type(module).__name__}"))
        return self.report.add(kind, self.refusal or unknown)

    def _rows(self, tokens: int, *shape: int) -> Tensor:
        return self.plan.empty(tokens, *shape, dtype=self.dtype)

    def _attention(self, layer: Any) -> None:
        is_ours = isinstance(layer.impl, attention.Impl | mla.Impl)
        name = layer.attn_backend.get_name()
        reason = f"{name}: {declined_attention.get(name, 'the model asks for it')}"
        self.report.add("attention", None if is_ours else reason)
        if isinstance(layer.impl, mla.Impl):
            layer_over(layer, sparse_mla.Layer if layer.impl.is_sparse else mla.Layer)
            layer.prepare()

    def _selectors_and_mixers(self, model: Any) -> None:
        for module in filter(sparse_mla.is_ours, model.modules()):
            layer_over(module, sparse_mla.SelfAttention)
            module.prepare()
            if stock := module.indexer:  # these are no longer called
                self._seen |= {stock.k_norm, stock.wk, stock.weights_proj}
        for kind, module in selectors_and_mixers(model):
            if kind != "hyper-connection":
                reason = (
                    self.why_not_fused or why_not_sparse(self.config) or "it goes with attention"
                )
                self.report.add(kind, None if hasattr(module, "ours") else reason)
            elif self.report.add(kind, hyper.why_not(module, model, self.config)):
                layer_over(module, hyper.Layer)
                module.rehearse(self.plan, self.max_tokens)

    def _decoder_layer(self, layer: Any, model: Any) -> bool:
        is_first = model is not self._fused_model
        reason = self.why_not_fused or decoder.fuse(layer, model, is_first)
        if not self.report.add("fused layer", reason):
            return False
        self._fused_layers.append(layer)
        self._fused_model = model
        layer.rehearse(self.plan, self.max_tokens)
        return True

    def _linear(self, module: Any, fused: bool) -> None:
        if getattr(module, "weight", None) is not None and module.weight.ndim > 2:
            return  # vLLM keeps a convolution's taps in one
        product = modules.product_of(module)
        method = getattr(module, "scheme", module.quant_method)
        if self._is_known("linear", product, method) and product:
            linear = standalone.take_linear(module, product, self.plan.device)
            if not fused:
                linear.rehearse(self.plan, self.max_tokens, self.dtype, module.bias)

    def _adapters(self, layer: Any) -> None:
        if self.report.add("LoRA", self.refusal or lora.why_not(layer, self.dtype)):
            layer_over(layer, lora.Layer)
            layer.prepare()
            layer.rehearse(self.plan, self.max_tokens)

    def _head(self, head: Any) -> None:
        product = modules.product_of(head)
        if not hasattr(head, "rtkernels_step") and self._is_known(
            "head", product, head.quant_method
        ):
            assert product
            per_request = 1 + self.config.num_speculative_tokens
            rows = max(self.config.scheduler_config.max_num_seqs * per_request, MAX_PROMPT_LOGITS)
            linear = standalone.take_linear(head, product, self.plan.device)
            bias = getattr(head, "bias", None)
            linear.rehearse(self.plan, min(rows, self.max_tokens), self.dtype, bias)

    def _mlp(self, module: Any, mlp: GatedMlp) -> bool:
        layer_over(module, standalone.Mlp)
        module.prepare(mlp, self.plan.device)
        width = mlp.gate_up.in_features
        self.plan.add_by_tokens(lambda n: mlp(self._rows(n, width)), self.max_tokens, mlp)
        return True

    def _norm(self, module: Any, fused: bool) -> None:
        norm = modules.norm_of(module)
        if not self.refusal and (options := modules.gated_norm_options(module)):
            self.report.add("norm", None)
            self._replace_forward(module, standalone.GatedNormForward(options, module))
        elif not fused and self.config.compilation_config.pass_config.fuse_allreduce_rms:
            self.report.add("norm", self.refusal or "vLLM fuses it with the all-reduce")
        elif self._is_known("norm", norm, module) and norm and not fused:
            self._replace_forward(module, standalone.NormForward(norm, self.plan.device))

    def _activation(self, module: Any, fused: bool) -> None:
        name = modules.activation_of(module)
        if self._is_known("activation", name, module) and name and not fused:
            self._replace_forward(module, standalone.ActivationForward(name, self.plan.device))

    def _rope(self, module: Any, fused: bool) -> None:
        options = modules.rope_options(module)
        if self._is_known("rope", fused or options, module) and options and not fused:
            self._replace_forward(module, standalone.RopeForward(options, module))

    def _replace_forward(self, module: Any, forward: Any) -> None:
        module._forward_method = forward
        self._forwards.append(forward)

    def _experts(self, runner: Any) -> None:
        layer, router = runner.routed_experts, runner.router
        if not self.report.add("experts", layer.rtkernels_reason):
            self.report.add("routing", "it goes with the experts")
            return
        layer.rtkernels_experts = ours = layer.quant_method.experts(layer)
        route = experts.routing(router)
        if self._is_known("routing", route, router):
            layer_over(router, experts.Router)
            router.route = route
        logits_dtype = (
            getattr(runner.gate, "out_dtype", None) or layer.moe_config.router_logits_dtype
        )

        def run(tokens: int) -> None:
            choices = functools.partial(self.plan.empty, tokens, layer.top_k)
            x = self._rows(tokens, layer.hidden_size)
            ours(x, choices(dtype=torch.float32), choices(dtype=torch.int32))
            if route:
                logits = self.plan.empty(tokens, router.global_num_experts, dtype=logits_dtype)
                for valid in None, self.plan.empty(dtype=torch.int32):
                    route(logits, valid_tokens=valid)

        self.plan.add_by_tokens(run, self.max_tokens, ours, route and route.keywords)

    def _recurrence(self, layer: Any) -> None:
        name = type(layer).__name__
        kind = RECURRENCES.get(name)
        reason = kind.why_not(layer, self.config) if kind else f"no kernel for {name}"
        if self.report.add("linear attention", reason) and kind:
            layer_over(layer, kind.Layer)
            layer.prepare()
