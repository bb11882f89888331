"""vLLM's own scheduler, model runner and models, on our kernels, against transformers."""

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

ENGINE = "vllm"
GRAPHS = dict(cudagraph_mode="FULL_AND_PIECEWISE", cudagraph_capture_sizes=[4, 32])
SMALL = dict(
    dtype="bfloat16",
    compilation_config=dict(GRAPHS, mode=0),
    block_size=16,
    max_model_len=96,
    max_num_batched_tokens=32,
    max_num_seqs=4,
    kv_cache_memory_bytes=2**20,
)
# Inductor's kernels for the CPU cannot be captured. Without it, the same pieces can.
INDUCTOR = dict(cudagraph_mode="NONE")
PIECES = dict(GRAPHS, backend="eager", custom_ops=["none"])


def compiled(config):
    return dict(compilation_config=config, variables=dict(VLLM_USE_BREAKABLE_CUDAGRAPH="0"))


def not_ours(result):
    return {kind for kind, _, reason in result["table"] if reason}


@pytest.mark.parametrize(
    ("kind", "ops", "declined"),
    [
        ("llama", {"project_qkv", "linear(norm_weight)", "linear(residual)"}, set()),
        ("qwen2", {"project_qkv(bias)"}, set()),
        ("qwen3", {"project_qkv(q_weight)"}, set()),
        ("mistral", {"project_qkv", "paged_attention(window)"}, set()),
        ("qwen3_moe", {"project_qkv", "moe_route", "fused_moe"}, set()),
        ("gemma2", {"paged_attention(softcap)", "paged_attention(window)"}, {"fused layer"}),
        ("deepseek_v2", {"mla_attention", "rope", "fused_moe"}, {"fused layer"}),
    ],
)
def test_chunks_and_cached_prefixes(serve, kind, ops, declined):
    model = tiny(kind, head_dim=20) if kind == "qwen3" else tiny(kind)  # no multiple of 8
    result = serve(model, mixed_rounds())
    check_logprobs(model, result, ROUNDING)
    assert result["rounds"][1][0]["cached"] == 32
    assert 0.4 < result["mapped"] <= 0.5
    assert ops | {"replay", "sample", "token_logprobs"} <= set(result["calls"])
    assert not_ours(result) == declined


def test_hybrid_model(serve):
    """Its norms get `[tokens, heads, dim]`, where a lone token looks like a batch axis."""
    model, graphs = tiny("qwen3_next"), dict(GRAPHS, mode=0, cudagraph_capture_sizes=[1, 4, 32])
    result = serve(model, mixed_rounds(), compilation_config=graphs)
    check_logprobs(model, result, ROUNDING)
    assert {"gated_delta_rule", "causal_conv1d", "paged_attention"} <= set(result["calls"])


def test_mamba2_and_ungated_experts(serve):
    model = tiny("nemotron_h")
    result = serve(model, mixed_rounds())
    check_logprobs(model, result, ROUNDING)
    assert {"mamba2_scan", "gated_norm", "fused_moe(gated)"} <= set(result["calls"])


def test_mla_on_rows_of_656_bytes_and_its_memory(serve):
    """On such rows, long prompts are absorbed too: each head has a latent's width in and out."""
    model, tokens = tiny("deepseek_v2", **models.PACKED_ROWS), 8192
    asks = [("mla_reserve", tokens)]
    result = serve(model, mixed_rounds()[:1], kv_cache_dtype="fp8_ds_mla", asks=asks)
    check_logprobs(model, result, EIGHT_BITS)
    assert "mla_attention" in result["calls"]
    latents = tokens * model.config.num_attention_heads * model.config.kv_lora_rank
    assert result["mla_reserve"] >= 2 * latents * torch.bfloat16.itemsize


def test_sparse_attention_on_rows_of_656_bytes(serve):
    model = tiny("deepseek_v32", **models.PACKED_ROWS)
    models.check_sparse(model, serve(model, mixed_rounds(), kv_cache_dtype="fp8_ds_mla"), 1)


def test_a_layer_without_an_indexer_keeps_the_latest_selection(serve):
    model = tiny("glm_moe_dsa")
    models.check_sparse(model, serve(model, mixed_rounds()), 2)


def test_hyper_connections(serve, tmp_path):
    """They mix the results of vLLM's own MLPs. Attention adds nothing in this model."""
    model = models.tiny_glm5(tmp_path)
    options = dict(enable_prefix_caching=False, kernel_config=dict(enable_jit_warmup=False))
    result = serve(str(tmp_path), [greedy(prompts(7, 3))], **options)
    check_logprobs(model, result, ROUNDING)
    assert ("hyper-connection", 2, None) in result["table"]
    assert {"hyper_connection(previous)", "hyper_mix"} <= set(result["calls"])


def test_mla_expands_the_keys_of_long_prompts(serve):
    model = tiny("deepseek_v2")
    rounds = [greedy(prompts(5, 290), tokens=2)]
    result = serve(model, rounds, max_model_len=320, max_num_batched_tokens=150)
    check_logprobs(model, result, ROUNDING)
    assert {"attention", "merge_states", "mla_attention"} <= set(result["calls"])


@pytest.mark.network
def test_a_trained_model_through_chunks_preemption_and_a_cached_prefix(serve):
    """Three pages hold both prompts, but not both answers."""
    folder, model, (first, second) = models.trained()
    cache = dict(kv_cache_memory_bytes=2**21, num_gpu_blocks_override=4, max_model_len=32)
    rounds = [greedy([first[:18], second[:16]], tokens=3), greedy([second[:18]], tokens=1)]
    result = serve(folder, rounds, max_num_batched_tokens=24, enforce_eager=True, **cache)
    check_logprobs(model, result, models.TRAINED_ROUNDING)
    assert result["counters"]["vllm:num_preemptions"] > 0
    assert result["rounds"][1][0]["cached"] == 16


def test_fp8_cache(serve):
    model = tiny("llama")
    check_logprobs(model, serve(model, mixed_rounds(), kv_cache_dtype="fp8"), EIGHT_BITS)


@pytest.mark.parametrize(
    ("kind", "scheme", "tolerance"),
    [
        ("llama", quantizers.awq, ROUNDING),
        ("llama", quantizers.w4a16, ROUNDING),
        ("llama", quantizers.mxfp4, ROUNDING),
        ("llama", quantizers.nvfp4, ROUNDING),
        ("llama", quantizers.fp8_rows, EIGHT_BITS),
        ("llama", quantizers.int8_rows, EIGHT_BITS),
        ("qwen3_moe", quantizers.awq, ROUNDING),
        ("qwen3_moe", quantizers.gptq, ROUNDING),
        ("qwen3_moe", quantizers.w4a16, ROUNDING),
        ("qwen3_moe", quantizers.fp8_blocks, EIGHT_BITS),
        ("qwen3_moe", quantizers.fp8_static, EIGHT_BITS),
        ("qwen3_moe", quantizers.fp8_rows, EIGHT_BITS),
    ],
)
def test_quantized_checkpoints(serve, tmp_path, kind, scheme, tolerance):
    model = quantizers.save_quantized(tiny(kind, head_dim=64), scheme, tmp_path)
    result = serve(str(tmp_path), [greedy(prompts(7), tokens=2)])
    check_logprobs(model, result, tolerance)
    assert not not_ours(result)


def test_two_adapters_and_none_in_one_batch_on_a_quantized_model(serve, tmp_path):
    model = quantizers.save_quantized(tiny("llama", head_dim=64), quantizers.awq, tmp_path)
    adapters = {"a": (8, ("q_proj", "v_proj")), "b": (4, ("k_proj", "o_proj", "up_proj"))}
    merged = [models.save_adapter(model, tmp_path / name, *how) for name, how in adapters.items()]
    requests = greedy(prompts(5, 6, 7), tokens=2)
    for request, name in zip(requests, adapters, strict=False):
        request.update(adapter=str(tmp_path / name))
    targets = ["qkv_proj", "o_proj", "gate_up_proj"]
    lora = dict(enable_lora=True, max_loras=2, lora_target_modules=targets)
    result = serve(str(tmp_path), [requests], **lora)
    for reference, answer in zip([*merged, model], result["rounds"][0], strict=True):
        check_logprobs(reference, dict(rounds=[[answer]]), ROUNDING)
    assert "add_lora" in result["calls"]
    assert not_ours(result) <= {"fused layer", "rope"}


def test_lossless_weights_give_the_same_bits(serve):
    models.check_lossless(serve, tiny("qwen3_moe", mlp_only_layers=[0]), shrunk=9)


def test_sinks_and_mxfp4_experts(serve, tmp_path):
    model = quantizers.save_gpt_oss(tiny("gpt_oss"), tmp_path)
    result = serve(str(tmp_path), mixed_rounds()[:1])
    check_logprobs(model, result, ROUNDING)
    assert {"paged_attention(sinks)", "fused_moe(gate_up_bias)"} <= set(result["calls"])


def test_seeded_draws_keep_to_the_filter_and_ignore_the_batch(serve):
    model, (prompt, other) = tiny("llama", vocab_size=1024), prompts(6, 9)
    drawn = dict(prompt=prompt, max_tokens=4, temperature=2.0, top_k=3, logprobs=3)
    batch = [*greedy([other]), dict(drawn, seed=1), dict(drawn, seed=2)]
    result = serve(model, [[dict(drawn, seed=1, logprobs=600)], batch], max_logprobs=-1)
    (alone,), (_, same, different) = result["rounds"]
    assert alone["tokens"] == same["tokens"] != different["tokens"]
    for answer in same, different:
        models.check_among_likeliest(answer, 3)
    assert all(len(step) == 600 for step in alone["logprobs"])  # so many take another kernel


def test_penalties_go_on_when_a_history_grows_too_long_for_ours(serve):
    """They favour repeats, so that tokens are counted more than once."""

    def penalize(logits, prompt, generated):
        counts = torch.tensor(generated, dtype=torch.long).bincount(minlength=len(logits))
        seen = prompt + generated
        logits[seen] = torch.where(logits < 0, logits * 0.8, logits / 0.8)[seen]
        return logits + counts + 0.5 * (counts > 0)

    model = tiny("llama")
    penalties = dict(frequency_penalty=-1.0, presence_penalty=-0.5, repetition_penalty=0.8)
    plain, other = greedy(prompts(2, 4), tokens=7)
    result = serve(model, [[plain, other | penalties]], logprobs_mode="processed_logprobs")
    for answer, adjust in zip(result["rounds"][0], (None, penalize), strict=True):
        check_logprobs(model, dict(rounds=[[answer]]), 2 * ROUNDING, adjust=adjust)
    assert result["calls"]["apply_penalties"] == 5  # until it has 8 tokens, of 256 words


def test_a_second_start_reads_the_compiled_graph(tmp_path, capfd):
    """The graph finds our layers by addresses, which differ from process to process."""
    model = tiny("qwen3_moe")
    options = SMALL | dict(model=models.save(model, tmp_path / "model"), **compiled(INDUCTOR))
    for is_cached in False, True:
        with contextlib.closing(Session("vllm", tmp_path)) as session:
            check_logprobs(model, session.serve(mixed_rounds(), **options), ROUNDING)
        assert ("Directly load AOT compilation" in capfd.readouterr().out) == is_cached


@pytest.mark.parametrize(("kind", "config"), [("llama", PIECES), ("deepseek_v2", INDUCTOR)])
def test_under_torch_compile(serve, kind, config):
    model = tiny(kind)
    check_logprobs(model, serve(model, mixed_rounds(), **compiled(config)), ROUNDING)


def test_tensor_parallel_workers(serve):
    model = tiny("llama")
    result = serve(model, mixed_rounds(), tensor_parallel_size=2, enforce_eager=True)
    check_logprobs(model, result, ROUNDING)
    assert not not_ours(result)


def test_speculation_verifies_several_tokens_a_request(serve):
    """Every pair of tokens that the answer could end in has a sequel in the prompt."""
    model = tiny("llama")
    request = dict(greedy([[7, 7, 8, 8, 7, 8, 7]], tokens=6)[0], allowed_token_ids=[7, 8])
    drafts = dict(
        method="ngram", num_speculative_tokens=2, prompt_lookup_max=2, prompt_lookup_min=1
    )
    result = serve(model, [[request]], speculative_config=drafts)
    check_logprobs(model, result, ROUNDING, among=[7, 8])
    assert result["counters"]["vllm:spec_decode_num_draft_tokens"] > 0
