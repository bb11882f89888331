"""Layers that few families have: they run on our ops, and give the same logits."""

import copy

import pytest
import torch

import rtkernels as rk
from tests.torch_support import DEVICE
from tests.transformers.families import HIDDEN, VOCABULARY, halved, needs_recent_models, tiny_model
from tests.transformers.test_families import FAIL_WHEN_LOADED, check, loaded_in_float16
from tests.transformers.test_patch import assert_close, negate, ops_of, prompts, random_model

pytestmark = pytest.mark.usefixtures("inference")
OPS = {
    "nemotron_h": "mamba2_scan causal_conv1d normalize router_logits moe_route fused_moe",
    "deepseek_v4": "hyper_connection hyper_mix hyper_head moe_route fused_moe",
    "qwen4_text": "hyper_gate hyper_mix gated_delta_rule",
}


@needs_recent_models
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", OPS)
def test_a_family_runs_on_our_ops(family):
    assert check(family)
    load = halved if family in FAIL_WHEN_LOADED else loaded_in_float16
    assert set(ops_of(rk.transformers.patch(load(tiny_model(family))))) >= set(OPS[family].split())


@pytest.mark.filterwarnings("ignore:.past_key_values. is deprecated")
@pytest.mark.parametrize("family", ["nemotron_h", "falcon_h1", "granitemoehybrid"])
def test_mamba_scans_prompts_and_steps(family):
    original = tiny_model(family, n_groups=2) if family == "nemotron_h" else tiny_model(family)
    model = rk.transformers.patch(halved(original))
    tokens = torch.randint(VOCABULARY, (2, 13), device=DEVICE)
    expected, cache = original(tokens).logits, None
    for span in slice(0, 11), slice(11, 12), slice(12, 13):
        called = ops_of(model, input_ids=tokens[:, span], past_key_values=copy.deepcopy(cache))
        assert called["mamba2_scan"] > 0
        output = model(tokens[:, span], past_key_values=cache, use_cache=True)
        torch.testing.assert_close(output.logits.float(), expected[:, span], rtol=0, atol=0.03)
        cache = output.past_key_values
    assert not [name for name in rk.transformers.report(model).left if "norm" in name]


def test_deepseek_v4s_routers_and_clamps():
    options = dict(mlp_layer_types=["hash_moe", "moe"], num_experts_per_tok=2, swiglu_limit=0.5)
    original = tiny_model("deepseek_v4", **options)
    table = original.model.layers[0].mlp.gate.tid2eid
    table.copy_(torch.rand(VOCABULARY, 4).topk(2).indices)
    model = rk.transformers.patch(halved(original))
    x, tokens = torch.randn(2, 3, HIDDEN).half().to(DEVICE), torch.arange(6).view(2, 3).to(DEVICE)
    for ours, theirs in zip(model.model.layers, original.model.layers, strict=True):
        called = ops_of(ours.mlp, hidden_states=x, input_ids=tokens)
        assert called == dict(linear=3, moe_route=1, fused_moe=1)
        expected = theirs.mlp(x.float(), tokens)
        torch.testing.assert_close(ours.mlp(x, tokens).float(), expected, rtol=0, atol=3e-3)


@pytest.mark.parametrize("change", ["hook", "wrapper", "module", "scores"])
def test_the_activations_of_experts_and_routers_may_change(change):
    original = tiny_model("deepseek_v4", mlp_layer_types=["moe"] * 2)
    model, x = rk.transformers.patch(halved(original)), torch.randn(2, 3, HIDDEN).half().to(DEVICE)
    ours, theirs = (each.model.layers[0].mlp for each in (model, original))
    ours(x)
    for mlp in ours, theirs:
        if change == "hook":
            mlp.experts.act_fn.register_forward_hook(negate)
        elif change == "wrapper":
            mlp.experts.act_fn.forward = torch.tanh
        elif change == "module":
            mlp.experts.act_fn = torch.nn.Tanh()
        else:
            mlp.gate.score_fn.register_forward_hook(lambda _, args, scores: scores**4)
    torch.testing.assert_close(ours(x).float(), theirs(x.float()), rtol=0, atol=3e-3)


@needs_recent_models
@pytest.mark.parametrize(
    ("family", "connection", "shape", "fused_ops"),
    [
        ("deepseek_v4", "ffn_hc", (4, HIDDEN), dict(hyper_connection=4, hyper_mix=2, hyper_head=1)),
        ("qwen4_text", "mlp_hyper_connection", (4 * HIDDEN,), dict(hyper_gate=5, hyper_mix=4)),
    ],
)
def test_hyper_connections_alone_fused_and_hooked(family, connection, shape, fused_ops):
    original, inputs = tiny_model(family), prompts((0, 0))
    model = rk.transformers.patch(halved(original))
    ours, theirs = (getattr(each.model.layers[0], connection) for each in (model, original))
    streams = torch.randn(2, 3, *shape).half().to(DEVICE)
    for found, expected in zip(ours(streams), theirs(streams.float()), strict=True):
        torch.testing.assert_close(found.float(), expected, rtol=2e-3, atol=3e-3)

    assert {op: count for op, count in ops_of(model).items() if "hyper" in op} == fused_ops
    fused, seen = model(**inputs, output_hidden_states=True), []
    ours.register_forward_hook(lambda module, args, result: seen.append(args[0].shape))
    hooked = model(**inputs, output_hidden_states=True)
    assert seen == [(*inputs["input_ids"].shape, *shape)]
    torch.testing.assert_close(fused.hidden_states, hooked.hidden_states, rtol=0.01, atol=0.03)


def test_pefts_adapters_alone_mixed_and_switched_off():
    peft = pytest.importorskip("peft")
    base, inputs = random_model("llama"), prompts((0, 0, 0))

    def adapted(model):
        torch.manual_seed(1)
        options = dict(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, **options))
        model.add_adapter("small", peft.LoraConfig(r=3, lora_dropout=0.5, **options))
        return model.eval()

    ours, theirs = rk.transformers.patch(adapted(halved(base))), adapted(copy.deepcopy(base))
    for names, calls in [({}, 4), (dict(adapter_names=["small", "__base__", "default"]), 8)]:
        assert ops_of(ours, **inputs, **names)["add_lora"] == calls
        assert_close(ours(**inputs, **names).logits, theirs(**inputs, **names).logits)
    with ours.disable_adapter():
        assert_close(ours(**inputs).logits, base(**inputs).logits)


@needs_recent_models
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_next"])
def test_states_roll_back_after_rejected_drafts(family):
    """Prompt lookup drafts what came after a token before, which a random model mostly rejects."""
    original = tiny_model(family)
    tokens = torch.arange(VOCABULARY, device=DEVICE).flip(0)[None, : VOCABULARY // 2].repeat(1, 2)
    options = dict(max_new_tokens=6, do_sample=False, eos_token_id=None, pad_token_id=0)
    options |= dict(output_logits=True, return_dict_in_generate=True)
    model, lengths = rk.transformers.patch(halved(original)), []
    model.lm_head.register_forward_hook(lambda _, args, result: lengths.append(result.shape[1]))
    ours = model.generate(tokens, prompt_lookup_num_tokens=3, **options)
    assert sum(lengths) > options["max_new_tokens"]
    expected = original(ours.sequences).logits[0, tokens.shape[1] - 1 : -1]
    assert_close(torch.cat(ours.logits), expected)
