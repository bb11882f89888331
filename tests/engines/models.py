"""Tiny checkpoints of each kind of model, and what transformers says of their tokens."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [
    "The capital of Italy is Rome, the capital of Spain is Madrid, and the capital of France is",
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday are the seven days of the",
]
ROUNDING = 0.1  # of a logprob, in bfloat16. A wrong position, mask or weight moves it by about 1
EIGHT_BITS = 0.35  # where activations or the cache are rounded to 8 bits too
TRAINED_ROUNDING = 0.4  # its logits pass 16, where bfloat16 has steps of 0.125
VOCABULARY = 256
SHARED = dict(
    vocab_size=VOCABULARY,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    max_position_embeddings=512,
    tie_word_embeddings=False,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)
# Every token goes to all but one expert, so that a near tie in the router changes little.
EXPERTS = dict(num_experts=4, num_experts_per_tok=3, moe_intermediate_size=128)
LATENT = dict(
    moe_intermediate_size=128,
    n_shared_experts=1,
    first_k_dense_replace=1,
    moe_layer_freq=1,
    num_key_value_heads=4,
    kv_lora_rank=64,
    qk_nope_head_dim=32,
    qk_rope_head_dim=16,
    head_dim=16,
    v_head_dim=32,
)
GROUPED = dict(
    LATENT,
    n_routed_experts=4,
    num_experts_per_tok=4,
    n_group=2,
    topk_group=2,
    q_lora_rank=64,
    routed_scaling_factor=1.5,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
)
YARN = dict(
    rope_type="yarn",
    rope_theta=1e4,
    factor=8.0,
    original_max_position_embeddings=64,
    mscale=1.0,
    mscale_all_dim=1.0,
)
SPARSE = dict(GROUPED, index_topk=16, index_n_heads=8, index_head_dim=128)
PACKED_ROWS = dict(kv_lora_rank=512, qk_rope_head_dim=64, head_dim=64, num_hidden_layers=1)
HYPER = dict(
    mhc=True,
    mla_use_nope=True,
    num_key_value_heads=4,
    layer_types=["linear_attention"] * 2,
    mlp_layer_types=["dense"] * 2,
    linear_num_heads=1,
    linear_head_dim=32,
)
CONFIGS = dict(
    llama=dict(
        rope_parameters=dict(
            rope_type="llama3",
            rope_theta=1e4,
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        )
    ),
    qwen2=dict(),
    qwen3=dict(),
    mistral=dict(sliding_window=24),
    mixtral=dict(num_local_experts=4, num_experts_per_tok=3),
    qwen3_moe=dict(EXPERTS, norm_topk_prob=True),
    gemma2=dict(
        tie_word_embeddings=True,
        hidden_act="gelu_pytorch_tanh",
        sliding_window=24,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=None,  # Triton's interpreter has no tanh
        query_pre_attn_scalar=32,
    ),
    gpt_oss=dict(sliding_window=24, num_local_experts=4, num_experts_per_tok=4),
    deepseek_v2=dict(
        LATENT,
        n_routed_experts=4,
        num_experts_per_tok=3,
        n_group=1,
        topk_group=1,
        q_lora_rank=None,
        scoring_func="softmax",
    ),
    deepseek_v3=dict(GROUPED, rope_parameters=YARN),
    deepseek_v32=SPARSE,
    glm_moe_dsa=dict(
        SPARSE, num_hidden_layers=3, index_topk_pattern="FSF", indexer_rope_interleave=True
    ),
    nemotron_h=dict(
        layers_block_type=["mamba", "attention", "moe"],
        num_hidden_layers=3,
        mamba_num_heads=4,
        mamba_head_dim=32,
        ssm_state_size=16,
        n_groups=2,
        n_routed_experts=4,
        num_experts_per_tok=4,
        moe_intermediate_size=128,
        moe_shared_expert_intermediate_size=128,
    ),
    qwen3_next=dict(
        EXPERTS,
        shared_expert_intermediate_size=128,
        layer_types=["linear_attention", "full_attention"],
        full_attention_interval=2,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=16,
    ),
)


def tiny(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **(SHARED | CONFIGS[kind] | changes))
    make = transformers.AutoModelForCausalLM.from_config
    return _randomized(lambda: make(config, attn_implementation="eager"))


def _randomized(make):
    """In float32, with random weights that bfloat16 holds exactly."""
    torch.manual_seed(0)
    model = make()
    for name, parameter in model.requires_grad_(False).named_parameters():
        noise = torch.randn_like(parameter)
        if parameter.ndim == 1 or name.endswith("bias"):
            parameter += 0.2 * noise
        else:
            is_table = "embed" in name and not model.config.tie_word_embeddings
            parameter.copy_(noise if is_table else noise * parameter.shape[-1] ** -0.5)
        parameter.copy_(parameter.bfloat16())
    return model.eval()


def tiny_glm5(folder):
    """Saves it. transformers has its text model only with a vision tower, and vLLM also without."""
    text = dict(SHARED, **HYPER)
    vision = dict(depth=0, hidden_size=16, num_heads=1, out_hidden_size=16, intermediate_size=16)
    config = transformers.Glm5NextConfig(text_config=text, vision_config=vision)
    model = _randomized(lambda: transformers.Glm5NextForConditionalGeneration(config))
    for layer in model.model.language_model.layers:
        layer.self_attn.o_proj.weight.zero_()
    stored = load_file(f"{save(model, folder)}/model.safetensors")
    text_only = {
        n.replace("language_model.", ""): x for n, x in stored.items() if "visual" not in n
    }
    save_file(text_only, folder / "model.safetensors")
    config.text_config.architectures = ["Glm5NextForCausalLM"]
    config.text_config.save_pretrained(folder)
    return model


def save(model, folder):
    model.save_pretrained(folder)
    return str(folder)


def save_adapter(model, folder, rank, targets):
    """A random LoRA as peft saves one. Gives a copy of the model that has it merged."""
    merged, tensors = copy.deepcopy(model).float().requires_grad_(False), {}
    for name, layer in merged.named_modules():
        if name.endswith(targets):
            shapes = (rank, layer.in_features), (layer.out_features, rank)
            a, b = ((torch.randn(n, m) / 2 / m**0.5).bfloat16() for n, m in shapes)
            layer.weight += 2 * b.float() @ a.float()
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = dict(r=rank, lora_alpha=2 * rank, target_modules=targets)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def prompts(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(3, VOCABULARY, length).tolist() for length in lengths]


def greedy(prompts, tokens=3):
    return [dict(prompt=p, max_tokens=tokens, temperature=0.0, logprobs=8) for p in prompts]


def check_lossless(serve, model, shrunk):
    """The very same answers come from `shrunk` weights of 12 bits."""
    rounds = [greedy(prompts(7), tokens=2)]
    plain, lossless = (serve(model, rounds, variables=dict(RTKERNELS_LOSSLESS=n)) for n in "01")
    assert lossless["rounds"] == plain["rounds"]
    assert set(lossless["table"]) - set(plain["table"]) == {("12-bit weight", shrunk, None)}


def mixed_rounds():
    """Chunks of a long prompt beside a decode, and then a prompt that begins as that one does."""
    short, long, ending = prompts(5, 45, 4)
    return [greedy([short, long]), greedy([long[:36] + ending], tokens=2)]


@torch.inference_mode()
def reference_logprobs(model, answer, adjust):
    """At each step of an answer, given the tokens that the engine chose before it."""
    tokens = torch.tensor([answer["prompt"] + answer["tokens"][:-1]])
    logits = model(tokens, use_cache=False).logits[0, len(answer["prompt"]) - 1 :]
    if adjust:
        for step, row in enumerate(logits):
            row.copy_(adjust(row, answer["prompt"], answer["tokens"][:step]))
    return logits.double().log_softmax(-1)


def check_logprobs(model, result, tolerance, among=slice(None), adjust=None):
    """Every logprob that the engine gave, and that its token is among the likeliest.

    `adjust` gives a step's logits from the model's, the prompt and the tokens generated so far.
    """
    for answer in (answer for answers in result["rounds"] for answer in answers):
        expected = reference_logprobs(model, answer, adjust)
        for token, given, row in zip(answer["tokens"], answer["logprobs"], expected, strict=True):
            wanted = row[list(map(int, given))].numpy()
            np.testing.assert_allclose(list(given.values()), wanted, rtol=0, atol=tolerance)
            assert row[token] >= row[among].max() - 2 * tolerance


def check_among_likeliest(answer, count):
    """By value, since bfloat16 logits may tie at the cut."""
    for token, top in zip(answer["tokens"], answer["logprobs"], strict=True):
        assert top[token] >= sorted(top.values())[-count]


def check_sparse(model, result, indexers):
    """The indexer's FP8 swaps keys that nearly tie, but attending to all would be further off."""
    check_logprobs(model, result, EIGHT_BITS)
    assert ("indexer", indexers, None) in result["table"]
    assert {"indexer_select", "replay"} <= set(result["calls"])
    for module in model.modules():
        if hasattr(module, "index_topk"):
            module.index_topk = model.config.max_position_embeddings
    with pytest.raises(AssertionError):
        check_logprobs(model, result, 2 * EIGHT_BITS)


def trained():
    """The folder of a real model, that model, and the tokens of two sentences."""
    folder = snapshot_download(TRAINED, allow_patterns=["*.json", "model.safetensors"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return folder, model, transformers.AutoTokenizer.from_pretrained(folder)(SENTENCES).input_ids
