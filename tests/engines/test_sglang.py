"""SGLang's own scheduler, model runner and models, on our kernels, against transformers."""

import pytest

from tests.engines import models
from tests.engines.launch import needs_engines
from tests.engines.models import (
    EIGHT_BITS,
    ROUNDING,
    check_logprobs,
    greedy,
    mixed_rounds,
    prompts,
    tiny,
)

pytestmark = needs_engines

ENGINE = "sglang"
SMALL = dict(
    device="cpu",
    dtype="bfloat16",
    disable_cuda_graph=True,
    disable_overlap_schedule=True,
    grammar_backend="none",
    context_length=96,
    chunked_prefill_size=32,
    enable_mixed_chunk=True,
    max_running_requests=4,
    max_total_tokens=512,
)


def not_ours(result):
    return {kind for kind, _, reason in result["table"] if reason} - {"greedy choice"}


@pytest.mark.parametrize(
    ("kind", "ops"),
    [
        ("llama", {"linear(gated)", "add_rmsnorm"}),
        ("mistral", {"linear(gated)"}),
        ("qwen2", {"linear(bias)"}),
        ("qwen3", {"qk_norm_rope(q_weight)"}),
        ("mixtral", {"moe_route", "fused_moe"}),
        ("qwen3_moe", {"moe_route", "fused_moe"}),
        ("gemma2", {"paged_attention(softcap)", "paged_attention(window)"}),
    ],
)
def test_chunks_and_cached_prefixes(serve, kind, ops):
    model = tiny(kind, sliding_window=None) if kind == "mistral" else tiny(kind)  # SGLang has none
    result = serve(model, mixed_rounds())
    check_logprobs(model, result, ROUNDING)
    assert result["rounds"][1][0]["cached"] == 32
    assert ops | {"paged_attention", "qk_norm_rope"} <= set(result["calls"])
    assert result["has_window_pool"] == (kind == "gemma2")
    assert not not_ours(result)


@pytest.mark.network
def test_a_trained_model_through_chunks_preemption_and_a_cached_prefix(serve):
    folder, model, (first, second) = models.trained()
    rounds = [greedy([first[:7], second[:3]], tokens=3), greedy([first[:6]], tokens=1)]
    result = serve(folder, rounds, page_size=1, chunked_prefill_size=6, preempts=True)
    check_logprobs(model, result, models.TRAINED_ROUNDING)
    assert any(answer["preemptions"] for answer in result["rounds"][0])
    assert result["rounds"][1][0]["cached"] == 5


def test_fp8_cache(serve):
    model = tiny("llama")
    check_logprobs(model, serve(model, mixed_rounds(), kv_cache_dtype="fp8_e4m3"), EIGHT_BITS)


def test_tensor_parallel_workers(serve):
    model = tiny("qwen3_moe", moe_intermediate_size=256)
    result = serve(model, mixed_rounds(), tp_size=2)
    check_logprobs(model, result, ROUNDING)
    assert not not_ours(result)


def test_a_backend_that_was_asked_for_stays(serve):
    model = tiny("llama")
    result = serve(model, mixed_rounds()[:1], attention_backend="torch_native")
    check_logprobs(model, result, ROUNDING)
    assert not_ours(result) == {"attention", "rope"}
    assert "paged_attention" not in result["calls"]


def test_draws_keep_to_the_filter_and_no_kernel_is_built_while_serving(serve):
    model, (prompt,) = tiny("qwen3_moe"), prompts(6)
    drawn = [dict(prompt=prompt, max_tokens=4, temperature=2.0, top_k=3, logprobs=8) for _ in "abc"]
    result = serve(model, [*mixed_rounds(), drawn], builds_ahead=True)
    answers = result["rounds"][-1]
    for answer in answers:
        for token, top in zip(answer["tokens"], answer["logprobs"], strict=True):
            assert top[token] >= sorted(top.values())[-3]  # bfloat16 logits may tie at the cut
    assert len({tuple(answer["tokens"]) for answer in answers}) > 1
    assert "sample(top_k)" in result["calls"]
    assert result["late_builds"] == []
