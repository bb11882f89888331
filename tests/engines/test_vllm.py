"""vLLM's own scheduler, model runner and models, on our kernels, against transformers."""

import contextlib

import pytest

from tests.engines import models
from tests.engines.launch import Session, needs_engines
from tests.engines.models import ROUNDING, check_logprobs, greedy, prompts, tiny

pytestmark = needs_engines

SMALL = dict(
    dtype="bfloat16",
    enforce_eager=True,
    block_size=16,
    max_model_len=96,
    max_num_batched_tokens=32,
    max_num_seqs=4,
    kv_cache_memory_bytes=2**20,
)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with contextlib.closing(Session("vllm", tmp_path_factory.mktemp("vllm"))) as started:
        yield started


@pytest.fixture
def serve(session, tmp_path):
    def serve(model, rounds, **options):
        folder = model if isinstance(model, str) else models.save(model, tmp_path)
        return session.serve(rounds, model=folder, **(SMALL | options))

    return serve


def mixed_rounds():
    """Chunks of a long prompt beside a decode, and then a prompt that begins as that one does."""
    short, long, ending = prompts(5, 45, 4)
    return [greedy([short, long]), greedy([long[:36] + ending], tokens=2)]


def not_ours(result):
    return {kind for kind, _, reason in result["table"] if reason} - {"penalties"}


@pytest.mark.parametrize(
    ("kind", "ops", "declined"),
    [
        ("llama", {"qk_norm_rope", "linear(norm_weight)", "linear(residual)"}, set()),
        ("qwen2", {"qk_norm_rope", "linear(bias)"}, set()),
        ("qwen3", {"qk_norm_rope(q_weight)"}, set()),
        ("mistral", {"qk_norm_rope", "paged_attention(window)"}, set()),
        ("qwen3_moe", {"qk_norm_rope", "moe_route", "fused_moe"}, set()),
        ("gemma2", {"paged_attention(softcap)", "paged_attention(window)"}, {"fused layer"}),
        ("deepseek_v2", {"mla_attention", "rope", "fused_moe"}, {"fused layer"}),
    ],
)
def test_chunks_and_cached_prefixes(serve, kind, ops, declined):
    model = tiny(kind)
    result = serve(model, mixed_rounds())
    check_logprobs(model, result, ROUNDING)
    assert result["rounds"][1][0]["cached"] == 32
    assert ops | {"sample"} <= set(result["calls"])
    assert not_ours(result) == declined


def test_hybrid_model(serve):
    model = tiny("qwen3_next")
    result = serve(model, mixed_rounds())
    check_logprobs(model, result, ROUNDING)
    assert {"gated_delta_rule", "causal_conv1d", "paged_attention"} <= set(result["calls"])


def test_mla_expands_the_keys_of_long_prompts(serve):
    model = tiny("deepseek_v2")
    rounds = [greedy(prompts(5, 290), tokens=2)]
    result = serve(model, rounds, max_model_len=320, max_num_batched_tokens=150)
    check_logprobs(model, result, ROUNDING)
    assert {"attention", "merge_states", "mla_attention"} <= set(result["calls"])
