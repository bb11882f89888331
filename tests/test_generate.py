"""examples/generate.py and its engine, against transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from examples.llm import checkpoint
from examples.llm.engine import generate, new_cache
from examples.llm.text import Text
from tests.support import ROOT, checkout_environment, device, host

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

SMALL = dict(
    vocab_size=300,
    hidden_size=256,
    intermediate_size=320,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
    initializer_range=0.07,
)
STRETCHED = dict(rope_theta=500.0, factor=4.0, original_max_position_embeddings=16)
LLAMA3 = dict(STRETCHED, rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
FAMILIES = {
    "llama": dict(rope_parameters=LLAMA3, attention_bias=True, mlp_bias=True),
    "qwen2": dict(tie_word_embeddings=True),
    "qwen3": dict(rope_parameters=dict(STRETCHED, rope_type="yarn"), head_dim=64, hidden_size=192),
    # Rounding can change a token's last expert, which among so many has little weight.
    "qwen3_moe": dict(
        num_experts=16,
        num_experts_per_tok=14,
        moe_intermediate_size=64,
        norm_topk_prob=True,
        mlp_only_layers=[0],
    ),
}


def save_small_model(family, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for vector in (parameter.data for parameter in model.parameters() if parameter.ndim == 1):
        vector += 0.3 * torch.randn_like(vector)  # norms start as ones, and biases as zeros
    model.save_pretrained(folder, max_shard_size="1MB")
    return folder


def load(folder, quantize=None):
    return checkpoint.load(checkpoint.read_config(folder), checkpoint.file_reader(folder), quantize)


def their_logits(folder, sequences, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        logits = [model(torch.tensor([tokens])).logits[0] for tokens in sequences]
    return torch.cat(logits).double().numpy()


def our_logits(model, sequences):
    """A prefill of all but each sequence's last token, then a decode step."""
    lengths = np.array([len(tokens) for tokens in sequences], "int32")
    cache, starts = new_cache(model, lengths), np.cumsum([0, *lengths - 1], dtype="int32")
    prompts = device(np.concatenate([tokens[:-1] for tokens in sequences]), "int32")
    prefill = model.forward(prompts, cache, device(lengths - 1), device(starts))
    decode = model.forward(device([s[-1] for s in sequences], "int32"), cache, device(lengths))
    return np.insert(host(prefill), starts[1:], host(decode), axis=0)


def assert_within_bfloat16_error(folder, sequences):
    """No logit is further from float32's than twice the worst of transformers' own bfloat16."""
    exact, rounded = (their_logits(folder, sequences, t) for t in (torch.float32, torch.bfloat16))
    tolerance = 2 * np.abs(rounded - exact).max()
    assert tolerance < 0.5 * exact.std()
    np.testing.assert_allclose(our_logits(load(folder), sequences), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_agree_with_transformers(rng, tmp_path, family):
    sequences = [rng.integers(300, size=length).tolist() for length in (35, 2, 17)]
    assert_within_bfloat16_error(save_small_model(family, tmp_path), sequences)


def test_each_greedy_token_is_transformers_best_until_a_request_stops(rng, tmp_path):
    model = load(save_small_model("llama", tmp_path))
    prompts = [rng.integers(300, size=length).tolist() for length in (14, 3)]

    def answers(**options):
        steps = generate(model, prompts, max_tokens=6, seed=0, temperature=0.0, **options)
        return [list(answer) for answer in zip(*steps, strict=True)]

    first, second = answers()
    for prompt, answer in zip(prompts, (first, second), strict=True):
        logits = their_logits(tmp_path, [prompt + answer[:-1]], torch.float32)[-6:]
        assert (logits[range(6), answer] > logits.max(1) - 0.1).all()
    stop = first[2]
    for whole, stopped in zip((first, second), answers(stop_tokens=[stop]), strict=True):
        end = [*whole, stop].index(stop)
        assert stopped == whole[:end] + [None] * (len(stopped) - end)
        assert len(stopped) >= end


@pytest.mark.parametrize(("format", "error"), [("fp8", 0.15), ("int4", 0.45), ("nvfp4", 0.45)])
def test_quantized_weights_change_the_logits_a_little(rng, format, error):
    config = checkpoint.read_config(ROOT / "examples" / "llm" / "tiny")
    if format == "int4":
        config |= dict(FAMILIES["qwen3_moe"], model_type="qwen3_moe")
    sequences = [rng.integers(1024, size=5).tolist()]
    exact, rounded = (
        our_logits(checkpoint.load(config, checkpoint.random_reader(), quantize), sequences)
        for quantize in (None, format)
    )
    assert error / 5 < (rounded - exact).std() / exact.std() < error


def test_lossless_weights_give_the_same_logits(rng):
    config = checkpoint.read_config(ROOT / "examples" / "llm" / "tiny")
    sequences = [rng.integers(1024, size=5).tolist()]
    plain, packed = (
        checkpoint.load(config, checkpoint.random_reader(), each) for each in (None, "lossless")
    )
    assert packed.head.is_packed
    assert packed.layers[0].down.is_packed
    np.testing.assert_array_equal(our_logits(packed, sequences), our_logits(plain, sequences))


def run(*arguments):
    command = [sys.executable, "-X", "importtime", ROOT / "examples" / "generate.py", *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=900, env=checkout_environment()
    )


def test_random_weights_need_neither_network_nor_torch():
    result = run("--random-weights", "--max-tokens=4", "--temperature=1", "--top-k=9", "Hi", "Hi")
    assert result.returncode == 0, result.stderr[-2000:]
    assert "| torch\n" not in result.stderr
    first, second = (part.split("\n")[0].split() for part in result.stdout.split("> Hi\n")[1:])
    assert len(first) == len(second) == 4
    assert first != second
    assert "6 tokens after the first of each answer" in result.stdout


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is gpt2"),
        ({"use_sliding_window": True}, "has use_sliding_window"),
        ({"is_causal": False}, "has is_causal"),
        ({"partial_rotary_factor": 0.5}, "has a partial_rotary_factor"),
        ({}, "has neither model.safetensors nor"),
    ],
)
def test_checkpoints_that_cannot_run_are_refused(tmp_path, wrong, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2", **SMALL, **wrong}))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_rope_that_changes_with_the_length_limits_it():
    rope = dict(rope_type="dynamic", rope_theta=1e4, factor=2.0)
    config = dict(SMALL, model_type="llama", rope_parameters=rope)
    with pytest.raises(ValueError, match="may reach 65 tokens; the limit is 64"):
        new_cache(checkpoint.load(config, checkpoint.random_reader()), [3, 65])


def test_only_the_files_of_the_index_count(tmp_path):
    expected = host(load(save_small_model("llama", tmp_path)).final_norm)
    for name in ("backup", "model_old"):
        save_file({"model.norm.weight": torch.zeros(256)}, tmp_path / f"{name}.safetensors")
    np.testing.assert_array_equal(host(load(tmp_path).final_norm), expected)


@pytest.mark.parametrize("stored", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_models_own_head_counts(tmp_path, stored):
    save_small_model("qwen2", tmp_path)
    tensors = {k: v for path in tmp_path.glob("*.safetensors") for k, v in load_file(path).items()}
    embedding = tensors.pop("model.embed_tokens.weight")
    tensors |= {f"{name}.weight": torch.randn_like(embedding) for name in stored}
    save_file(tensors, tmp_path / "model.safetensors")
    ours, theirs = load(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for array, module in (ours.head, theirs.lm_head), (ours.embedding, theirs.model.embed_tokens):
        np.testing.assert_array_equal(host(array), module.weight.detach().double().numpy())


def save_tokenizer(folder):
    """One that was last used for training: its file holds a truncation and a padding."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<ask>", "a", "b", "c"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ sep_token }} {{ m.content }}{% break %}{% endfor %}"
    settings = dict(tokenizer_class="PreTrainedTokenizerFast", sep_token="<ask>")
    settings["chat_template"] = [dict(name="default", template=template)]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def test_a_prompt_is_neither_cut_nor_padded(tmp_path):
    save_tokenizer(tmp_path)
    assert Text(tmp_path, chat=False).encode("a b c") == [2, 3, 4]
    assert Text(tmp_path, chat=True).encode("a b c") == [1, 2, 3, 4]


def test_a_damaged_file_is_named(tmp_path):
    save_tokenizer(save_small_model("llama", tmp_path))
    for path in list(tmp_path.iterdir()):
        whole = path.read_bytes()
        for damaged in (whole[: len(whole) // 2], b"version 1\noid sha256:00\nsize 9\n"):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"cannot read .*{path.name}"):
                load(tmp_path), Text(tmp_path, chat=True)
        path.write_bytes(whole)


@pytest.fixture(scope="module")
def smollm2():
    try:
        return checkpoint.find(SMOLLM2)
    except OSError as error:
        pytest.skip(f"cannot get {SMOLLM2}: {error}")


@pytest.mark.network
def test_smollm2_logits_agree_with_transformers(smollm2):
    assert_within_bfloat16_error(smollm2, [Text(smollm2, chat=False).encode("Water boils at one")])


@pytest.mark.network
def test_smollm2_chat_template_gives_transformers_tokens(smollm2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hé"}], add_generation_prompt=True
    )
    assert Text(smollm2, chat=True).encode("Hé") == chat["input_ids"]


@pytest.mark.network
def test_smollm2_knows_a_capital(smollm2):
    result = run("--model", smollm2, "--raw", "--max-tokens=2", "The capital of France is")
    assert "is\n Paris" in result.stdout, result.stderr[-2000:]
