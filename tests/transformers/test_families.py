"""Every causal family, patched, against its eager self in float32.

A run takes a part of them, which `RTKERNELS_FAMILIES` seeds; "all" takes every one.
"""

import copy
import os
import random

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import rtkernels as rk
from tests.torch_support import DEVICE
from tests.transformers.families import VOCABULARY, halved, tiny_model

ALL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# Chunked masks, rope in pairs, layers without rope, MLA, the delta rule, and masks that are edited.
TRICKY = ["llama4_text", "ernie4_5", "smollm3", "deepseek_v3", "qwen3_next", "doge"]
FAIL_WHEN_LOADED = ["deepseek_v4"]  # unpatched, on what transformers keeps in float32
SEED = os.environ.get("RTKERNELS_FAMILIES", "0")
CHOSEN = ALL if SEED == "all" else sorted({*TRICKY, *random.Random(SEED).sample(ALL, 8)})
LENGTH, PADDING, STEPS = 9, (0, 3), 2


def logits_of(model, tokens):
    """Of a left-padded prompt's last token, and of the given tokens after it, through a cache."""
    mask = torch.arange(LENGTH, device=DEVICE) >= torch.tensor(PADDING, device=DEVICE)[:, None]
    output = model.generate(
        input_ids=tokens[:, :LENGTH],
        attention_mask=mask.long(),
        prefix_allowed_tokens_fn=lambda row, so_far: [tokens[row, len(so_far)].item()],
        **dict(max_new_tokens=STEPS + 1, do_sample=False, eos_token_id=None, pad_token_id=0),
        **dict(forced_eos_token_id=None, output_logits=True, return_dict_in_generate=True),
    )
    inputs = dict(input_ids=tokens[:1, :LENGTH])
    if model.config.model_type == "moshi":  # in 5.17 its eager attention is causal only with a mask
        inputs["attention_mask"] = mask[:1].long()
    whole = model(**inputs).logits[0]
    return torch.cat([*output.logits, whole]).float()


def loaded_in_float16(original):
    """By transformers, which knows what each family keeps in float32."""
    state, config = copy.deepcopy((original.state_dict(), original.config))
    options = dict(attn_implementation="eager", experts_implementation="eager", dtype="float16")
    model = type(original).from_pretrained(None, config=config, state_dict=state, **options)
    return model.to(DEVICE)


@torch.no_grad()
def check(family):
    """Gives whether it uses our attention, or None if it does not run unpatched."""
    torch.manual_seed(0)
    tokens = torch.randint(3, VOCABULARY, (len(PADDING), LENGTH + STEPS + 1), device=DEVICE)
    try:
        original = tiny_model(family)
        model = (halved if family in FAIL_WHEN_LOADED else loaded_in_float16)(original)
        exact, rounded = logits_of(original, tokens), logits_of(model, tokens)
        assert rounded.isfinite().all()
    except Exception:
        return None
    found = logits_of(rk.transformers.patch(model), tokens)
    tolerance = 3 * (rounded - exact).abs().max() + 0.005 * exact.std()
    torch.testing.assert_close(
        found, exact, rtol=0, atol=float(tolerance), msg=lambda m: m + family
    )
    return any("attention" in note for note in rk.transformers.report(model).replaced.values())


@pytest.mark.filterwarnings("ignore")
def test_no_family_gives_other_logits():
    results = {family: check(family) for family in CHOSEN}
    assert all(results[family] for family in TRICKY)
    assert list(results.values()).count(True) >= (140 if SEED == "all" else len(TRICKY))
