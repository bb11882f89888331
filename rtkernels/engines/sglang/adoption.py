"""Walks a loaded model, and takes over each module that one of our layers computes."""

import copy
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import max_prefill_buffer_tokens
from sglang.srt.layers import activation, layernorm, sampler
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization import unquant
from torch import Tensor

from rtkernels.engines.layers import Experts, Linear, Norm, Rotation, plain
from rtkernels.engines.rehearsal import Rehearsal
from rtkernels.engines.sglang import attention, modules, scope
from rtkernels.engines.takeover import Report, first, layer_over

DENSE_METHODS = (unquant.UnquantizedLinearMethod, unquant.UnquantizedEmbeddingMethod)
MAX_PROMPT_LOGITS = 2048  # SGLang scores a prompt in chunks of so many tokens


def _norm_of(module: Any) -> Norm:
    offset = float(isinstance(module, layernorm.GemmaRMSNorm))
    return Norm(plain(module.weight), module.variance_epsilon, offset)


def _why_not_dense(module: Any) -> str | None:
    method = type(module.quant_method)
    return first((method not in DENSE_METHODS, f"no kernel for {method.__name__}"))


class Adoption:
    """Fills `report`, and adds to `plan` the calls that reach every kernel."""

    def __init__(self, runner: Any) -> None:
        self.runner, self.arguments = runner, runner.server_args
        self.report = Report("SGLang")
        self.plan = Rehearsal(next(runner.model.parameters()).device)
        self.max_requests = runner.req_to_token_pool.size
        prefill = max_prefill_buffer_tokens(self.arguments)
        prefill = prefill or resolving_view(self.arguments).max_prefill_tokens
        self.max_tokens = prefill + self.max_requests  # decodes may join a chunk

    def adopt(self) -> None:
        is_draft = first((self.runner.is_draft_worker, "it drafts"))
        if reason := scope.why_nothing(self.arguments) or is_draft:
            self.report.add("model", reason)
            return
        self._visit(self.runner.model)
        self._head(self.runner.model)
        self._sampler(self.runner.sampler)

    def _visit(self, module: Any) -> None:
        if isinstance(module, layernorm.RMSNorm | layernorm.GemmaRMSNorm):
            self._norm(module)
        elif isinstance(module, LinearBase):
            self._linear(module)
        elif hasattr(module, "qkv_proj"):
            self._attention(module)
        elif hasattr(module, "gate_up_proj"):
            self._mlp(module)
        else:
            if hasattr(module, "topk"):
                self._experts(module.experts, module.topk)
            for child in module.children():
                self._visit(child)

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

    def _linear(self, module: Any, fused: bool = False) -> bool:
        if not self.report.add("linear", _why_not_dense(module)):
            return False
        module.quant_method = copy.copy(module.quant_method)
        layer_over(module.quant_method, modules.LinearMethod)
        module.rtkernels_linear = Linear(plain(module.weight), module.weight.dtype)
        if not fused:
            module.rtkernels_linear.rehearse(
                self.plan, self.max_tokens, self.runner.dtype, module.bias
            )
        return True

    def _attention(self, module: Any) -> None:
        self._linear(module.qkv_proj)
        self._linear(module.o_proj)
        backend, layer, rope = self.runner.attn_backend, module.attn, module.rotary_emb
        if not isinstance(backend, attention.Backend):
            self.report.add("attention", scope.why_not_attention(self.arguments) or "it is wrapped")
            self.report.add("rope", "it goes with attention")
            return
        self.report.add("attention", None)
        self.report.add("rope", None)
        layer_over(module, modules.SelfAttention)
        norms = map(_norm_of, (module.q_norm, module.k_norm)) if hasattr(module, "q_norm") else ()
        angles = dict(cos_sin=rope.cos_sin_cache, interleaved=not rope.is_neox_style)
        module.rotation = rotation = Rotation(angles, *norms)
        heads = layer.tp_q_head_num + 2 * layer.tp_k_head_num
        row = self._rows(heads, layer.head_dim)
        rotation.rehearse(self.plan, self.max_tokens, row, backend.caches(layer))
        backend.rehearse(layer, self.plan, self.max_tokens, self.runner.dtype)

    def _mlp(self, module: Any) -> None:
        self._linear(module.down_proj)
        is_fused = self._linear(module.gate_up_proj, fused=True)
        if self.report.add("activation", first((not is_fused, "it goes with the product"))):
            layer_over(module, modules.Mlp)
            is_silu = isinstance(module.act_fn, activation.SiluAndMul)
            module.activation = "silu" if is_silu else "gelu_tanh"
            linear = module.gate_up_proj.rtkernels_linear
            self.plan.add_by_tokens(
                lambda n: module.inner(self._rows(n, linear.in_features)), self.max_tokens, linear
            )

    def _experts(self, layer: Any, router: Any) -> None:
        method = layer.quant_method
        is_dense = type(method) is unquant.UnquantizedFusedMoEMethod
        reason = scope.why_not_experts(self.arguments) or first(
            (not is_dense, f"no kernel for {type(method).__name__}"),
            (is_dense and method.w13_swiglu_interleaved, "their rows are interleaved"),
        )
        self.report.add("routing", reason and "it goes with the experts")
        if not self.report.add("experts", reason):
            return
        layer_over(method, modules.ExpertsMethod)
        layer_over(router, modules.Router)
        method.experts = ours = Experts(plain(layer.w13_weight), plain(layer.w2_weight), {})
        count, _, width = layer.w13_weight.shape

        def run(tokens: int) -> None:
            for valid_tokens in None, self.plan.empty(dtype=torch.int32):
                choices = router.route(self._rows(tokens, count), valid_tokens)
            ours(self._rows(tokens, width), *choices)

        self.plan.add_by_tokens(run, self.max_tokens, ours)

    def _head(self, model: Any) -> None:
        processor = model.logits_processor
        head = model.lm_head if hasattr(model, "lm_head") else model.model.embed_tokens
        if not hasattr(head, "quant_method"):  # another stage of the pipeline has it
            return
        in_float32 = processor.use_fp32_lm_head or processor.use_fp32_lm_head_output
        if self.report.add("head", _why_not_dense(head) or first((in_float32, "it is in float32"))):
            layer_over(processor, modules.LogitsProcessor)
            processor.head = Linear(plain(head.weight), head.weight.dtype)
            most = min(max(self.max_requests, MAX_PROMPT_LOGITS), self.max_tokens)
            processor.head.rehearse(self.plan, most, self.runner.dtype, None)

    def _sampler(self, stock: Any) -> None:
        self.report.add("greedy choice", "like penalties and logprobs, it is within its sampler")
        reason = first((type(stock) is not sampler.Sampler, f"it is a {type(stock).__name__}"))
        if not self.report.add("sampling", reason):
            return
        layer_over(stock, modules.Sampler)

        def run(rows: int) -> None:
            probs = self.plan.empty(rows, self.runner.model_config.vocab_size, dtype=torch.float32)
            top_k, floats = (self.plan.empty(rows, dtype=d) for d in (torch.int32, torch.float32))
            stock.draw(probs)
            stock.draw(probs, top_k=top_k, top_p=floats, min_p=floats)

        self.plan.add_by_tokens(run, self.max_requests)
