"""Layers that few families have: they run on our ops, and give the same logits."""

import copy

import pytest
import torch

import rtkernels as rk
from tests.torch_support import DEVICE
from tests.transformers.families import HIDDEN, VOCABULARY, halved, tiny_model
from tests.transformers.test_families import FAIL_WHEN_LOADED, check, loaded_in_float16
from tests.transformers.test_patch import ops_of

pytestmark = pytest.mark.usefixtures("inference")
OPS = {
    "nemotron_h": "mamba2_scan causal_conv1d normalize router_logits moe_route fused_moe",
    "deepseek_v4": "moe_route fused_moe",
}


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
