import numpy as np
import pytest

import rtkernels as rk

ORIGINAL = {"original_max_position_embeddings": 4096}
YARN = {"rope_type": "yarn", "factor": 32.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, **ORIGINAL}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": np.linspace(1, 2, 32).tolist(),
    "long_factor": np.linspace(1, 40, 32).tolist(),
    **ORIGINAL,
}
SCALINGS = [
    {"rope_type": "linear", "factor": 4.0},
    {"type": "dynamic", "factor": 2.0},
    {**LLAMA3, "high_freq_factor": 4.0},
    {**LLAMA3, "high_freq_factor": 1.0},
    YARN,
    {**YARN, "factor": None},
    {**YARN, "truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
    {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707},
    {**YARN, "attention_factor": 0.9},
    {"rope_type": "yarn", "factor": 4.0},
    LONGROPE,
    {**LONGROPE, "factor": 4.0},
    {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
]


@pytest.mark.parametrize("seq_len", [0, 5000, 200000])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_scalings_match_transformers(scaling, seq_len):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    length = {"max_position_embeddings": 131072}
    config = LlamaConfig(head_dim=64, rope_parameters={**scaling, "rope_theta": 1e4}, **length)
    compute = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]]
    inv_freq, magnitude = compute(config, seq_len=seq_len)
    ours = rk.rope_frequencies(64, theta=1e4, scaling={**scaling, **length}, seq_len=seq_len)
    np.testing.assert_allclose(ours, inv_freq.numpy(), rtol=3e-6)
    assert rk.rope_magnitude({**scaling, **length}) == pytest.approx(magnitude)


@pytest.mark.parametrize("scaling", [None, {}, {"rope_type": "default", "rope_theta": 1e4}])
def test_without_scaling(scaling):
    inv_freq = rk.rope_frequencies(8, theta=1e4, scaling=scaling)
    np.testing.assert_allclose(inv_freq, [1, 0.1, 0.01, 0.001], rtol=1e-15)
    assert rk.rope_magnitude(scaling) == 1


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"rotary_dim": 7}, ValueError, "rotary_dim is 7; expected an even number"),
        ({"rotary_dim": 8.0}, TypeError, "rotary_dim is 8.0; expected an int"),
        ({"theta": 0.0}, ValueError, "theta is 0.0"),
        ({"seq_len": "long"}, TypeError, "seq_len is 'long'"),
        ({"scaling": "yarn"}, TypeError, "scaling is 'yarn'; expected a dict"),
        ({"scaling": {"rope_type": "ntk"}}, ValueError, "is 'ntk'; expected 'default', 'linear'"),
        ({"scaling": {"factor": 2.0}}, ValueError, r"scaling\['rope_type'\] is None"),
        ({"scaling": {"rope_type": "linear", "factor": -1}}, ValueError, r"\['factor'\] is -1"),
        ({"scaling": {**YARN, "beta_slwo": 2}}, ValueError, "unknown key 'beta_slwo'"),
        ({"scaling": {**YARN, "attn_factor": 0.88}}, ValueError, r"\['attn_factor'\] is 0.88"),
        ({"scaling": {**YARN, "rope_theta": 1e6}}, ValueError, "theta is 10000.0, but"),
        ({"scaling": {"full_attention": YARN}}, ValueError, "one type of layer"),
        ({"scaling": LLAMA3}, ValueError, "scaling has no 'high_freq_factor'"),
        ({"scaling": LONGROPE}, ValueError, r"\['short_factor'\] has shape \[32\]; expected \[4\]"),
    ],
)
def test_wrong_arguments_are_named(wrong, error, message):
    with pytest.raises(error, match=message):
        rk.rope_frequencies(**{"rotary_dim": 8, "theta": 1e4, **wrong})
