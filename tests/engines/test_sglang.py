"""SGLang's own scheduler, model runner and models, on our kernels, against transformers."""

import contextlib

import pytest
import torch

from tests.engines import models, quantizers
from tests.engines.launch import Session, needs_engines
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
FP8_CARD = "sm_90"  # on sm_80 the plug-in leaves FP8 to SGLang
SMALL = dict(
    device="cpu",
    random_seed=0,
    dtype="bfloat16",
    cuda_graph_config=dict(
        decode=dict(backend="full", bs=[3]), prefill=dict(backend="breakable", bs=[8, 32])
    ),
    grammar_backend="none",
    context_length=96,
    chunked_prefill_size=32,
    enable_mixed_chunk=True,
    max_running_requests=4,
    max_total_tokens=512,
)
NO_GRAPHS = dict(decode=dict(backend="disabled"), prefill=dict(backend="disabled"))
SPARSE = dict(chunked_prefill_size=64, context_length=128)  # its pages hold 64 tokens
# They favour repeats, so that tokens are counted more than once.
PENALTIES = dict(frequency_penalty=-1.0, presence_penalty=-0.5, repetition_penalty=0.8)


def penalize(logits, prompt, generated):
    counts = torch.tensor(generated, dtype=torch.long).bincount(minlength=len(logits))
    logits = logits + counts + 0.5 * (counts > 0)
    return torch.where(counts > 0, torch.where(logits < 0, logits * 0.8, logits / 0.8), logits)


def not_ours(result):
    return {kind for kind, _, reason in result["table"] if reason}


@pytest.mark.parametrize(
    ("kind", "ops", "declined"),
    [
        ("llama", {"linear(gated)", "linear(norm_weight)", "linear(residual)"}, set()),
        ("mistral", {"linear(gated)"}, set()),
        ("qwen2", {"linear(bias)"}, set()),
        ("qwen3", {"qk_norm_rope(q_weight)", "project_qkv(q_weight)"}, set()),
        ("mixtral", {"moe_route", "fused_moe"}, set()),
        ("qwen3_moe", {"moe_route", "fused_moe"}, set()),
        ("gemma2", {"paged_attention(softcap)", "paged_attention(window)"}, {"fused layer"}),
        ("deepseek_v2", {"mla_attention", "rope", "fused_moe"}, {"fused layer"}),
    ],
)
def test_chunks_and_cached_prefixes(serve, kind, ops, declined):
    model = tiny(kind, sliding_window=None) if kind == "mistral" else tiny(kind)  # SGLang has none
    result = serve(model, mixed_rounds())
    check_logprobs(model, result, ROUNDING)
    assert result["rounds"][1][0]["cached"] == 32
    assert ops | {"replay", "sample", "token_logprobs"} <= set(result["calls"])
    assert result["has_window_pool"] == (kind == "gemma2")
    assert not_ours(result) == declined


def test_mla_expands_the_keys_of_long_prompts(serve):
    """The second chunk has cached keys, and a decode behind it."""
    model = tiny("deepseek_v3")
    rounds = [greedy(prompts(5, 290), tokens=3)]
    result = serve(model, rounds, context_length=320, chunked_prefill_size=160)
    check_logprobs(model, result, ROUNDING)
    assert {"attention", "merge_states", "mla_attention", "moe_route(bias)"} <= set(result["calls"])


def test_sparse_attention_on_rows_of_656_bytes(serve):
    model = tiny("deepseek_v32", **models.PACKED_ROWS)
    result = serve(model, mixed_rounds(), kv_cache_dtype="fp8_e4m3", **SPARSE)
    models.check_sparse(model, result, 1)


def test_a_layer_without_an_indexer_keeps_the_latest_selection(serve):
    model = tiny("glm_moe_dsa", router_fp32=True)
    result = serve(model, mixed_rounds(), **SPARSE)
    models.check_sparse(model, result, 2)
    assert "router_logits" in result["calls"]


def test_hybrid_model_goes_on_from_states_that_were_saved_within_a_chunk(serve):
    model, (short, long, ending) = tiny("qwen3_next"), prompts(5, 75, 4)
    rounds = [greedy([short, long]), greedy([long[:70] + ending], tokens=2)]
    result = serve(model, rounds, chunked_prefill_size=96, max_mamba_cache_size=24)
    check_logprobs(model, result, ROUNDING)
    assert result["rounds"][1][0]["cached"] == 64
    assert {"gated_delta_rule", "causal_conv1d", "paged_attention"} <= set(result["calls"])
    assert not_ours(result) == {"fused layer", "rope"}


@pytest.mark.parametrize(
    ("kind", "scheme", "tolerance"),
    [
        ("llama", quantizers.w4a16, ROUNDING),
        ("llama", quantizers.modelopt_nvfp4, ROUNDING),
        ("llama", quantizers.int8_rows, EIGHT_BITS),
        ("qwen3_moe", quantizers.awq, ROUNDING),
        ("qwen3_moe", quantizers.gptq, ROUNDING),
        ("qwen3_moe", quantizers.symmetric_w4a16, ROUNDING),
        ("llama", quantizers.mxfp4, ROUNDING),
        ("qwen3_moe", quantizers.nvfp4, ROUNDING),
        ("qwen3_moe", quantizers.fp8_blocks, EIGHT_BITS),
        ("qwen3_moe", quantizers.fp8_static, EIGHT_BITS),
        ("qwen3_moe", quantizers.modelopt_fp8, EIGHT_BITS),
        ("qwen3_moe", quantizers.fp8_rows, EIGHT_BITS),
    ],
)
def test_quantized_checkpoints(serve, tmp_path, kind, scheme, tolerance):
    model = quantizers.save_quantized(tiny(kind, head_dim=64), scheme, tmp_path)
    target = FP8_CARD if "fp8" in scheme.__name__ else None
    result = serve(str(tmp_path), [greedy(prompts(7), tokens=2)], target=target)
    check_logprobs(model, result, tolerance)
    assert not not_ours(result)


def test_experts_that_sglang_left_empty_are_refused(tmp_path, capfd):
    quantizers.save_quantized(tiny("qwen3_moe", head_dim=64), quantizers.mxfp4, tmp_path)
    with (
        contextlib.closing(Session(ENGINE, tmp_path)) as session,  # which does not outlive that
        pytest.raises((RuntimeError, EOFError)),
    ):
        session.serve([greedy(prompts(7))], model=str(tmp_path), **SMALL)
    assert "has not loaded the codes of these MXFP4 experts" in capfd.readouterr().err


def test_fp8_from_a_16_bit_checkpoint(serve):
    model = tiny("qwen3_moe", head_dim=64)
    result = serve(model, [greedy(prompts(7), tokens=2)], quantization="fp8", target=FP8_CARD)
    check_logprobs(model, result, 2 * EIGHT_BITS)  # its weights are rounded too
    assert "fused_moe(input_quant)" in result["calls"]


def test_lossless_weights_give_the_same_bits(serve):
    models.check_lossless(serve, tiny("deepseek_v2"), shrunk=11)


def test_sinks_and_mxfp4_experts(serve, tmp_path):
    model = quantizers.save_gpt_oss(tiny("gpt_oss"), tmp_path)
    result = serve(str(tmp_path), mixed_rounds()[:1], json_model_override_args='{"dtype": null}')
    check_logprobs(model, result, ROUNDING)
    assert {"paged_attention(sinks)", "fused_moe(gate_up_bias)"} <= set(result["calls"])
    assert not not_ours(result)


def test_mla_and_shared_experts_in_fp8(serve, tmp_path):
    model = quantizers.save_quantized(tiny("deepseek_v3"), quantizers.fp8_rows, tmp_path)
    result = serve(str(tmp_path), [greedy(prompts(7), tokens=2)], target=FP8_CARD)
    check_logprobs(model, result, EIGHT_BITS)


@pytest.mark.parametrize("branches", [1, 2])
def test_speculation_verifies_chains_and_trees(serve, tmp_path, branches):
    """The model is its own draft, on SGLang's kernels, so that most drafts are accepted."""
    model = tiny("llama", num_hidden_layers=1)
    drafts = dict(
        dtype="float16",  # Triton's interpreter cannot multiply bfloat16
        speculative_algorithm="STANDALONE",
        speculative_draft_model_path=str(tmp_path),
        speculative_draft_attention_backend="triton",
        triton_attention_num_kv_splits=1,
        speculative_num_steps=2,
        speculative_eagle_topk=branches,
        speculative_num_draft_tokens=1 + 2 * branches,
    )
    result = serve(model, [greedy(prompts(5, 14), tokens=5)], enable_mixed_chunk=False, **drafts)
    check_logprobs(model, result, ROUNDING)
    assert all(0 < answer["verify_steps"] < 4 for answer in result["rounds"][0])
    assert ("paged_attention(mask)" in result["calls"]) == (branches > 1)
    assert not_ours(result) == {"penalties"}


def test_seeded_draws_ignore_the_batch_and_penalties_outlast_a_preemption(serve):
    model, (prompt, other) = tiny("llama"), prompts(6, 9)
    drawn = dict(prompt=prompt, max_tokens=4, temperature=2.0, top_k=3, logprobs=3)
    penalized = [dict(request, **PENALTIES) for request in greedy([prompt, other], tokens=6)]
    batch = [*greedy([other]), dict(drawn, sampling_seed=1), dict(drawn, sampling_seed=2)]
    result = serve(model, [[dict(drawn, sampling_seed=1)], batch, penalized], preempts=True)
    (alone,), (_, same, different), answers = result["rounds"]
    assert alone["tokens"] == same["tokens"] != different["tokens"]
    halved = models.reference_logprobs(model, same, lambda logits, *_: logits / 2)
    for given, row in zip(same["logprobs"], halved, strict=True):
        assert list(given.values()) == pytest.approx(row[list(given)].tolist(), abs=ROUNDING)
    check_logprobs(model, dict(rounds=[answers]), 2 * ROUNDING, adjust=penalize)
    assert any(answer["preemptions"] for answer in answers)
    assert "apply_penalties" in result["calls"]


@pytest.mark.network
def test_a_trained_model_through_chunks_preemption_and_a_cached_prefix(serve):
    folder, model, (first, second) = models.trained()
    rounds = [greedy([first[:7], second[:3]], tokens=3), greedy([first[:6]], tokens=1)]
    options = dict(page_size=1, chunked_prefill_size=6, cuda_graph_config=NO_GRAPHS)
    result = serve(folder, rounds, preempts=True, **options)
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
    assert not_ours(result) == {"fused layer"}


def test_a_backend_that_was_asked_for_stays(serve):
    model = tiny("llama")
    result = serve(model, mixed_rounds()[:1], attention_backend="torch_native")
    check_logprobs(model, result, ROUNDING)
    assert not_ours(result) == {"attention", "rope", "fused layer"}
    assert "paged_attention" not in result["calls"]


def test_a_deepseek_with_clamped_mlps_stays(serve):
    """It only starts, since SGLang's own MLA cannot run here."""
    model = tiny("deepseek_v2", num_hidden_layers=1, swiglu_limit=10.0)
    result = serve(model, [], cuda_graph_config=NO_GRAPHS)
    assert result["table"] == [("model", 1, "its MLPs are clamped")]


def test_draws_keep_to_the_filter(serve):
    model, (prompt,) = tiny("llama"), prompts(6)
    drawn = [dict(prompt=prompt, max_tokens=4, temperature=2.0, top_k=3, logprobs=8) for _ in "abc"]
    result = serve(model, [drawn])
    answers = result["rounds"][-1]
    for answer in answers:
        models.check_among_likeliest(answer, 3)
    assert len({tuple(answer["tokens"]) for answer in answers}) > 1
    assert "sample(top_k)" in result["calls"]
