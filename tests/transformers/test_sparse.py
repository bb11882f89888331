"""Models with compressed or indexed attention, at lengths where their indexers must choose."""

import copy

import pytest
import torch
import transformers

import rtkernels as rk
from tests.torch_support import DEVICE
from tests.transformers.families import (
    HEAD_DIM,
    INDEXER,
    VOCABULARY,
    halved,
    needs_recent_models,
    tiny_model,
)
from tests.transformers.test_patch import ops_of

pytestmark = [
    needs_recent_models,
    pytest.mark.usefixtures("inference"),
    pytest.mark.filterwarnings("ignore:.past_key_values. is deprecated"),
]
LENGTH, PADDING, STEPS = 22, (0, 5), 3
COMPRESSED = ["compressed_sparse_attention", "heavily_compressed_attention"]
INDEXED = dict(layer_types=["indexed_attention"] * 2, num_attention_heads=4)
FAMILIES = {
    "deepseek_v4": dict(
        layer_types=COMPRESSED, compress_rates=dict(zip(COMPRESSED, (4, 6), strict=True))
    )
    | dict(index_topk=2, index_n_heads=16, num_key_value_heads=1),
    "qwen4_text": INDEXED | INDEXER | dict(indexer_budget=8, indexer_compress_ratio=4),
    "minimax_m3_vl_text": INDEXED | dict(index_block_size=4, index_topk_blocks=3),
}
OPS = {
    "deepseek_v4": dict(compress_kv=3, indexer_select=1, mla_attention=2),
    "qwen4_text": dict(compress_kv=2, indexer_select=2, paged_attention=2),
    "minimax_m3_vl_text": dict(indexer_select_blocks=2, paged_attention=2),
}
over_families = pytest.mark.parametrize("family", FAMILIES)


def padded_prompts(length=LENGTH):
    tokens = torch.randint(3, VOCABULARY, (len(PADDING), length), device=DEVICE)
    mask = torch.arange(length) >= torch.tensor(PADDING)[:, None]
    return tokens, mask.long().to(DEVICE)


def logits_of(model, tokens, mask, cache):
    """Of the prompts' real tokens, and of the given tokens after them."""
    prompts = dict(input_ids=tokens[:, :LENGTH], attention_mask=mask[:, :LENGTH])
    output = model.generate(
        **prompts,
        prefix_allowed_tokens_fn=lambda row, so_far: [tokens[row, len(so_far)].item()],
        **dict(max_new_tokens=STEPS, do_sample=False, eos_token_id=None, pad_token_id=0),
        **dict(cache_implementation=cache, disable_compile=True),
        **dict(output_logits=True, return_dict_in_generate=True),
    )
    return torch.cat([model(**prompts).logits[mask[:, :LENGTH].bool()], *output.logits]).float()


@pytest.mark.parametrize(
    ("family", "cache"),
    [
        *((family, "dynamic") for family in FAMILIES),
        ("qwen4_text", "static"),
        ("minimax_m3_vl_text", "static"),
    ],
)
def test_logits_of_padded_prompts_and_steps(family, cache):
    original, inputs = tiny_model(family, **FAMILIES[family]), padded_prompts(LENGTH + STEPS)
    model = rk.transformers.patch(halved(original))
    found, expected = (logits_of(each, *inputs, cache) for each in (model, original))
    is_off = ~((found - expected).abs() < 0.03).all(1)
    assert is_off.sum() <= 1  # where scores all but tie, float16 selects other keys, unpatched too


@over_families
def test_the_layers_run_on_our_ops_until_unpatched(family):
    model = rk.transformers.patch(halved(tiny_model(family, **FAMILIES[family])))
    inputs = dict(zip(("input_ids", "attention_mask"), padded_prompts(), strict=True))
    called = ops_of(copy.deepcopy(model), **inputs)
    assert {op: called[op] for op in OPS[family]} == OPS[family]
    assert "attention" not in called
    rk.transformers.unpatch(model)
    assert not ops_of(model, **inputs)


@pytest.mark.parametrize("family", ["qwen4_text", "minimax_m3_vl_text"])
def test_the_weights_of_attention_may_be_asked_for(family):
    original, (tokens, _) = tiny_model(family, **FAMILIES[family]), padded_prompts()
    model = rk.transformers.patch(halved(original))
    with pytest.warns(UserWarning, match="runs its eager attention"):
        found = model(tokens, output_attentions=True).logits
    torch.testing.assert_close(found.float(), original(tokens).logits, rtol=0, atol=0.03)


@over_families
def test_an_indexer_that_computes_something_else_is_left(family, monkeypatch):
    model = halved(tiny_model(family, **FAMILIES[family]))
    scope = type(model).__module__

    def worst(scores, budget):
        return (-scores).nan_to_num(posinf=-1e30).topk(2).indices

    monkeypatch.setattr(f"{scope}.select_topk_indices", worst)
    called = ops_of(rk.transformers.patch(model), input_ids=padded_prompts()[0])
    assert called
    assert not {"indexer_select", "indexer_select_blocks"} & set(called)


def test_latents_without_a_rotary_part():
    sizes = dict(qk_rope_head_dim=0, qk_nope_head_dim=HEAD_DIM, index_topk=64)
    layers = dict(layer_types=["indexed_attention"] * 2)
    original = tiny_model("glm5_next_text", transformers.AutoModel, **sizes, **layers)
    model, (tokens, mask) = rk.transformers.patch(halved(original)), padded_prompts()

    def step(model):
        cache = transformers.DynamicCache(config=model.config)
        model(tokens[:, :-1], attention_mask=mask[:, :-1], cache=cache)
        return dict(input_ids=tokens[:, -1:], attention_mask=mask, cache=cache)

    found, expected = (each(**step(each)).last_hidden_state for each in (model, original))
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=0.03)
    assert ops_of(model, **step(model))["mla_attention"] == 2
