"""Patched models against their unpatched selves in float32."""

import collections
import copy
import pickle

import pytest
import torch
import transformers
from safetensors.torch import save_model

import rtkernels as rk
from tests.conformance.guards import intercepted
from tests.support import run_python
from tests.torch_support import DEVICE
from tests.transformers.families import halved, randomized, tiny_model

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
pytestmark = pytest.mark.usefixtures("inference")


def random_model(model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, **SMALL | MODELS[model_type] | options)
    eager = dict(attn_implementation="eager", experts_implementation="eager")
    model = transformers.AutoModelForCausalLM.from_config(config, **eager).eval()
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name and model_type != "gemma2"
        parameter.copy_((is_gain + torch.randn_like(parameter) / 8).half())
    return model.to(DEVICE)


def patched(original):
    return rk.transformers.patch(halved(original))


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


def ops_of(model, **inputs):
    called = collections.Counter()

    def note(framework, call, arrays):
        called[call.op._name] += 1
        return framework.skip(call, arrays)

    with intercepted(note):
        model(**inputs or prompts())
    return called


FUSED = dict(linear=9, qk_norm_rope=2, attention=2, add_rmsnorm=2, rmsnorm=1)


def test_a_layer_is_seven_kernels_also_once_moved_or_copied():
    model = patched(random_model("llama"))
    assert ops_of(model) == ops_of(copy.deepcopy(model)) == ops_of(model.bfloat16()) == FUSED


@pytest.mark.parametrize(
    ("family", "ops"),
    [
        ("gemma3_text", "rope rmsnorm attention linear"),
        ("deepseek_v3", "attention moe_route fused_moe"),
        ("gpt_oss", "rope grouped_linear moe_combine"),
        ("qwen3_next", "gated_delta_rule causal_conv1d normalize rope"),
        ("kimi_linear", "gated_delta_rule causal_conv1d"),
    ],
)
def test_it_is_our_ops_that_run(family, ops):
    assert set(ops_of(patched(tiny_model(family)))) >= set(ops.split())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_mla_decodes_on_its_latents(cache):
    original, inputs = tiny_model("deepseek_v3"), prompts()
    model, token = patched(original), inputs["input_ids"][:, :1]
    longer = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)

    def step(model):
        past = transformers.DynamicCache()
        if cache == "static":
            past = transformers.StaticCache(model.config, LENGTH + 4)
        model(**inputs, past_key_values=past)
        mask = torch.nn.functional.pad(longer, (0, 3 * (cache == "static")))
        return dict(input_ids=token, attention_mask=mask, past_key_values=past)

    assert_close(model(**step(model)).logits, original(**step(original)).logits)
    assert ops_of(model, **step(model))["batched_linear"] == 2
    for each in (model, original):
        each.model.layers[0].self_attn.kv_b_proj.register_forward_hook(negate)
    assert_close(model(**step(model)).logits, original(**step(original)).logits)


def negate(module, inputs, result):
    return (-result[0], *result[1:]) if isinstance(result, tuple) else -result


def test_hooks_and_wrappers_count_on_every_module_before_and_after_patching():
    original, inputs = random_model("qwen3", num_hidden_layers=1), prompts((0,))
    model = patched(original)
    names = [name for name, _ in original.named_modules() if name.startswith("model.layers.0.")]
    for name in names:
        pair = model.get_submodule(name), original.get_submodule(name)
        hooks = [module.register_forward_hook(negate) for module in pair]
        expected = original(**inputs).logits
        assert_close(model(**inputs).logits, expected)
        assert_close(patched(original)(**inputs).logits, expected)
        for hook in hooks:
            hook.remove()
        pair[0].forward = lambda *a, own=pair[0].forward, **k: negate(None, a, own(*a, **k))
        assert_close(model(**inputs).logits, expected)
        del pair[0].forward


def test_parameters_and_children_may_change_after_patching():
    original, inputs = random_model("llama"), prompts((0,))
    model = patched(original)
    for first, second in (each.model.layers for each in (model, original)):
        first.self_attn.k_proj.weight.mul_(-2)
        first.self_attn.scaling *= 2
        first.mlp.act_fn = torch.nn.Tanh()
        second.self_attn.v_proj.weight.data = -second.self_attn.v_proj.weight
        second.mlp.up_proj.bias = torch.nn.Parameter(second.mlp.up_proj.bias + 1)
    assert_close(model(**inputs).logits, original(**inputs).logits)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("granite", dict(residual_multiplier=0.999)),
        ("smollm3", dict(no_rope_layers=[0, 0])),
        ("ministral3", {}),  # it scales the queries of far positions only
        ("llama", dict(attention_dropout=0.1)),
    ],
)
def test_a_layer_that_differs_a_little_is_not_fused(family, change):
    report = rk.transformers.report(patched(tiny_model(family, **change)))
    assert "model.layers.0" not in report.replaced
    assert report.replaced["model.layers.0.mlp"] == "linear with a gated activation"


def test_the_report_says_what_is_left_and_why():
    model = halved(random_model("llama", hidden_act="mish"))
    model.model.norm.forward = abs
    report = rk.transformers.report(rk.transformers.patch(model))
    assert report.left["model.norm"] == "it has been given another forward"
    assert "model.layers.0.mlp" not in report.replaced
    assert "    2 model.layers.*.self_attn: rope; attention" in str(report)
    report = rk.transformers.report(patched(tiny_model("bloom")))
    assert "attention interface" in report.left["transformer.h.0.self_attention"]


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_unpatch(model_type):
    model, inputs = halved(random_model(model_type)), prompts()

    def state():
        layouts = [parameter.stride() for parameter in model.parameters()]
        return [(type(module), set(vars(module))) for module in model.modules()], layouts

    logits, before = model(**inputs).logits, state()
    rk.transformers.unpatch(rk.transformers.patch(rk.transformers.patch(model)))
    assert state() == before
    assert not ops_of(model)
    assert model(**inputs).logits.equal(logits)


def test_pickling_and_other_savers(tmp_path):
    original, inputs = random_model("qwen3_moe"), prompts((0,))
    model = patched(original)
    save_model(model, tmp_path / "model.safetensors")
    assert_close(pickle.loads(pickle.dumps(model))(**inputs).logits, original(**inputs).logits)


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("llama", dict(target_modules="all-linear")),
        ("gpt_oss", dict(target_modules=[], target_parameters=["experts.gate_up_proj"])),
    ],
)
def test_peft_before_and_after_patching(model_type, targets):
    peft = pytest.importorskip("peft")
    base, inputs = random_model(model_type), prompts((0,))

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **targets))

    expected = adapted(copy.deepcopy(base))(**inputs).logits
    assert (expected - base(**inputs).logits).abs().max() > 2 * TOLERANCE
    assert_close(rk.transformers.patch(adapted(halved(base)))(**inputs).logits, expected)
    assert_close(adapted(patched(base))(**inputs).logits, expected)


def test_torchao_before_and_after_patching():
    quantization = pytest.importorskip("torchao.quantization")
    original, inputs = random_model("llama"), prompts((0,))
    before, after = halved(original), patched(original)
    for model in (before, after):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    expected = before(**inputs).logits.float()
    assert_close(rk.transformers.patch(before)(**inputs).logits, expected)
    assert_close(after(**inputs).logits, expected)


def test_an_offloaded_model(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    original, inputs = random_model("qwen3_moe"), prompts((0,))
    model = accelerate.disk_offload(halved(original), tmp_path, torch.device(DEVICE))
    assert_close(rk.transformers.patch(model)(**inputs).logits, original(**inputs).logits)
    assert ops_of(model).keys() >= {"linear", "rmsnorm", "attention", "fused_moe"}


def test_autocast_and_float32():
    original, inputs = random_model("llama"), prompts((0,))
    expected = original(**inputs).logits
    with pytest.warns(UserWarning, match="is torch.float32"):
        model = rk.transformers.patch(copy.deepcopy(original))
    assert_close(model(**inputs).logits, expected)
    model.set_attn_implementation("rtkernels")
    with pytest.warns(UserWarning, match="runs its eager attention"):
        assert_close(model(**inputs).logits, expected)
    with torch.autocast(DEVICE, torch.float16):
        assert_close(model(**inputs).logits, expected)
        assert_close(patched(original)(**inputs).logits, expected)


def test_is_causal_of_a_call_or_a_layer():
    original, inputs = random_model("llama"), prompts()
    original.set_attn_implementation("sdpa")
    model, real = patched(original), inputs["attention_mask"].bool()
    logits = [each(**inputs, is_causal=False).logits[real] for each in (model, original)]
    assert_close(*logits)
    for each in (model, original):
        each.model.layers[0].self_attn.is_causal = False
    assert_close(model(inputs["input_ids"]).logits, original(inputs["input_ids"]).logits)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("way", ["offsets", "positions", "compiled"])
def test_packed_sequences_do_not_see_each_other(model_type, way):
    original, tokens = random_model(model_type), prompts((0,))["input_ids"]
    model, lengths = patched(original), [7, 1, 5]
    packing = dict(position_ids=torch.cat([torch.arange(n) for n in lengths])[None].to(DEVICE))
    if way == "offsets":
        starts = torch.tensor([0, 7, 8, 13], dtype=torch.int32, device=DEVICE)
        packing = dict(cu_seq_lens_q=starts, cu_seq_lens_k=starts)
    if way == "compiled":
        model = torch.compile(model, fullgraph=True, backend="eager")
    expected = torch.cat([original(part).logits for part in tokens.split(lengths, 1)], 1)
    assert_close(model(tokens, **packing).logits, expected)


def test_layers_that_are_compiled_one_by_one():
    original, inputs = random_model("mistral", num_hidden_layers=1), prompts()
    model, real = patched(original), inputs["attention_mask"].bool()
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_close(model(**inputs).logits[real], original(**inputs).logits[real])


def test_generate_batch():
    pytest.importorskip("psutil")
    model, lists = patched(random_model("llama")), [[5, 9, 2, 7], [3, 8]]
    options = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
    results = model.generate_batch(lists, options, continuous_batching_config=sizes)
    assert model.config._attn_implementation == "rtkernels"
    for prompt, result in zip(lists, results.values(), strict=True):
        tokens = result.generated_tokens
        logits = model(torch.tensor([prompt + tokens[:-1]], device=DEVICE)).logits[0, -3:]
        assert (logits[range(3), tokens] > logits.amax(1) - TOLERANCE).all()


@pytest.mark.parametrize("family", ["bert", "modernbert", "t5", "bart"])
def test_encoders(family):
    options = dict(is_decoder=False) if family in ("bert", "t5", "bart") else {}
    original, inputs = tiny_model(family, transformers.AutoModel, **options), prompts()
    real = inputs["attention_mask"].bool()
    if original.config.is_encoder_decoder:
        inputs, real = inputs | dict(decoder_input_ids=inputs["input_ids"][:, :4]), ...
    model = patched(original)
    assert "attention" in ops_of(model, **inputs)
    assert_close(model(**inputs)[0][real], original(**inputs)[0][real])


def test_a_vision_language_model():
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[8, 12, 12])
    vision = dict(depth=1, embed_dim=64, hidden_size=64, num_heads=2, patch_size=2)
    config = transformers.Qwen2VLConfig(
        text_config=SMALL
        | dict(num_attention_heads=1, num_key_value_heads=1, rope_parameters=rope),
        vision_config=vision,
        **dict(image_token_id=90, vision_start_token_id=91, video_token_id=92),
    )
    original = randomized(transformers.Qwen2VLForConditionalGeneration(config))
    tokens = torch.tensor([[4, 91, 90, 90, 90, 90, 7, 8]], device=DEVICE)
    inputs = dict(input_ids=tokens, mm_token_type_ids=(tokens == 90).int())
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]], device=DEVICE)
    inputs["pixel_values"] = torch.randn(16, 24, device=DEVICE)
    model = patched(original)
    assert_close(model(**inputs).logits, original(**inputs).logits)
    assert "attention" in rk.transformers.report(model).replaced["model.visual.blocks.0.attn"]


def test_the_implementations_need_only_the_import(tmp_path):
    random_model("mixtral").save_pretrained(tmp_path)
    code = f"""
        import rtkernels, transformers
        ours = dict(attn_implementation="rtkernels", experts_implementation="rtkernels")
        model = transformers.MixtralModel.from_pretrained("{tmp_path}", dtype="float16", **ours)
        print(*rtkernels.transformers.report(model).replaced.values())
    """
    assert run_python(code).split() == 2 * ["attention", "experts"]
