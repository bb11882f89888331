"""Patched models against their unpatched selves in float32."""

import copy

import pytest
import torch
import transformers

import rtkernels as rk
from tests.conformance.guards import intercepted
from tests.support import ON_GPU

DEVICE = "cuda" if ON_GPU else "cpu"
VOCABULARY, LENGTH = 96, 13
TOLERANCE = 0.03  # of logits of size 1, after two layers in float16
SMALL = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=32,
    head_dim=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=1e4,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=16,
)
MODELS = {
    "llama": dict(rope_parameters=LLAMA3_ROPE, mlp_bias=True),
    "mistral": dict(sliding_window=5),
    "mixtral": dict(num_local_experts=4, sliding_window=5),
    "qwen2": dict(use_sliding_window=True, sliding_window=5, max_window_layers=1),
    "qwen3": dict(rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, factor=4.0))
    | dict(max_position_embeddings=8),
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    | dict(mlp_only_layers=[0]),
    "gemma2": dict(sliding_window=5, attn_logit_softcapping=2.0, query_pre_attn_scalar=48),
    "gpt_oss": dict(num_local_experts=4, num_experts_per_tok=2, sliding_window=5),
}
over_models = pytest.mark.parametrize("model_type", MODELS)


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def random_model(model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, **SMALL | MODELS[model_type] | options)
    eager = dict(attn_implementation="eager", experts_implementation="eager")
    model = transformers.AutoModelForCausalLM.from_config(config, **eager).eval()
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name and model_type != "gemma2"
        parameter.copy_((is_gain + torch.randn_like(parameter) / 8).half())
    return model.to(DEVICE)


def patched(original):
    model = copy.deepcopy(original)
    for parameter in model.parameters():  # the rope's frequencies stay float32, as when loaded
        parameter.data = parameter.data.half()
    return rk.transformers.patch(model)


def prompts(padding=(0, 4, 9)):
    tokens = torch.randint(VOCABULARY, (len(padding), LENGTH), device=DEVICE)
    mask = torch.arange(LENGTH) >= torch.tensor(padding)[:, None]
    return dict(input_ids=tokens, attention_mask=mask.long().to(DEVICE))


def assert_close(actual, expected):
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=TOLERANCE)


@over_models
@pytest.mark.parametrize("padding", [(0, 0), (0, 4, 9)])
def test_logits(model_type, padding):
    original, inputs = random_model(model_type), prompts(padding)
    real = inputs["attention_mask"].bool()
    assert_close(patched(original)(**inputs).logits[real], original(**inputs).logits[real])


@over_models
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(model_type, cache):
    original, inputs = random_model(model_type), prompts()
    options = dict(max_new_tokens=5, do_sample=False, cache_implementation=cache)
    options |= dict(disable_compile=True, output_logits=True, return_dict_in_generate=True)
    ours = patched(original).generate(**inputs, **options)

    def our_token(row, tokens):  # lest a near tie send the two down different paths
        return [ours.sequences[row, len(tokens)].item()]

    theirs = original.generate(**inputs, **options, prefix_allowed_tokens_fn=our_token)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


def test_right_padding_packed_sequences_and_a_mask_of_the_users():
    original, inputs = random_model("mistral"), prompts()
    model, tokens, padding = patched(original), inputs["input_ids"], inputs["attention_mask"]
    positions = torch.arange(LENGTH, device=DEVICE)[None] % 7
    anything = torch.randn(3, 1, LENGTH, LENGTH, device=DEVICE)
    for options, real in [
        (dict(attention_mask=padding.flip(1)), padding.flip(1).bool()),
        (dict(position_ids=positions, use_cache=False), ...),
        (dict(attention_mask=anything), ...),
    ]:
        assert_close(
            model(tokens, **options).logits[real], original(tokens, **options).logits[real]
        )


def test_it_is_our_ops_that_run():
    called = set()

    def note(framework, call, arrays):
        called.add(call.op._name)
        return framework.skip(call, arrays)

    with intercepted(note):
        patched(random_model("qwen3_moe"))(**prompts())
    assert called >= {"attention", "rmsnorm", "rope", "gated_activation", "moe_route", "fused_moe"}


def test_a_saved_model_is_unchanged_and_a_loaded_state_counts(tmp_path):
    original, other, inputs = random_model("gpt_oss"), random_model("gpt_oss"), prompts((0,))
    model = rk.transformers.patch(patched(original))
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    torch.testing.assert_close(saved.to(DEVICE).state_dict(), original.state_dict(), rtol=0, atol=0)
    model.load_state_dict(other.state_dict())
    assert_close(model(**inputs).logits, other(**inputs).logits)


def test_adapters_gradient_mode_and_another_attention_still_work():
    original, inputs = random_model("llama"), prompts((0,))
    model = patched(original)
    for mlp in (model.model.layers[0].mlp, original.model.layers[0].mlp):
        mlp.up_proj = torch.nn.Sequential(mlp.up_proj, torch.nn.Tanh())
    with torch.enable_grad():
        assert_close(model(**inputs).logits, original(**inputs).logits)
    model.set_attn_implementation("eager")
    assert_close(model(**inputs).logits, original(**inputs).logits)


def test_compiles_whole():
    original, inputs = random_model("qwen3_moe"), prompts()
    real = inputs["attention_mask"].bool()
    compiled = torch.compile(patched(original), fullgraph=True, backend="aot_eager")
    assert_close(compiled(**inputs).logits[real], original(**inputs).logits[real])


@pytest.mark.parametrize(
    ("model_type", "spoil", "message"),
    [
        ("llama", lambda model: model.float(), "dtype torch.float32"),
        ("llama", lambda model: setattr(model.config, "model_type", "t5"), "type 't5'"),
        ("llama", lambda model: setattr(model.config, "hidden_act", "relu"), "activation 'relu'"),
        ("llama", lambda model: setattr(model.model.norm, "forward", abs), "model.norm has a"),
        ("mixtral", lambda model: setattr(model, "is_quantized", True), "quantized experts"),
        ("gpt_oss", lambda model: setattr(model.model.layers[1].mlp.experts, "limit", 9), "limit"),
    ],
)
def test_a_refused_model_is_unchanged(model_type, spoil, message):
    model = random_model(model_type).half()
    spoil(model)
    with pytest.raises(ValueError, match=message):
        rk.transformers.patch(model)
    assert model.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) for module in model.model.layers.modules())
