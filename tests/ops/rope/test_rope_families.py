"""Frequencies and magnitudes against the rotary module of each family of transformers."""

import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import rtkernels as rk

MODELS = Path(transformers.__file__).parent / "models"
FAMILIES = sorted(
    path.parent.name
    for path in MODELS.glob("*/modeling_*.py")
    if path.stem == f"modeling_{path.parent.name}" and "ROPE_INIT_FUNCTIONS[" in path.read_text()
)
ORIGINAL, STRETCHED = 4096, 131072
LONG = dict(
    short_factor=np.linspace(1, 2, 32).tolist(),
    long_factor=np.linspace(1, 40, 32).tolist(),
    original_max_position_embeddings=ORIGINAL,
)


def default_rotary_modules(family):
    """Each rotary class of a family, built from the default of the config class that it names."""
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    for name, kind in vars(source).items():
        if re.search("Rotary|Rope", name) and inspect.isclass(kind):
            config = inspect.signature(kind.__init__).parameters.get("config")
            try:
                config = config.annotation().get_text_config()
                if not hasattr(config, "head_dim"):
                    config.head_dim = 80  # some defaults rotate an odd number of channels
                module = kind(config)
            except Exception:  # it takes no config, or its default config is not a whole one
                continue
            if getattr(getattr(module, "config", None), "rope_parameters", None):
                yield module


def ropes_of(module):
    """The parameters, frequencies and magnitude for each type of layer."""
    parameters = module.config.rope_parameters
    by_layer = {f"{name}_": value for name, value in parameters.items() if isinstance(value, dict)}
    for prefix, scaling in (by_layer or {"": parameters}).items():
        if hasattr(module, f"{prefix}inv_freq") and scaling["rope_type"] != "axial":
            magnitude = getattr(module, f"{prefix}attention_scaling", 1.0)
            yield scaling, getattr(module, f"{prefix}inv_freq").numpy(), magnitude


def test_every_familys_default_rope():
    checked, wrong = set(), {}
    for family in FAMILIES:
        for module in default_rotary_modules(family):
            for scaling, inv_freq, magnitude in ropes_of(module):
                length = getattr(module.config, "max_position_embeddings", None)
                scaling = {"max_position_embeddings": length} | scaling
                ours = rk.rope_frequencies(
                    2 * len(inv_freq), theta=scaling["rope_theta"], scaling=scaling
                )
                if hasattr(module, "mrope_section"):  # some store them axis by axis
                    inv_freq = np.sort(inv_freq)[::-1]
                if not np.allclose(ours, inv_freq, rtol=1e-5, atol=0):
                    wrong[family] = "frequencies"
                if rk.rope_magnitude(scaling) != pytest.approx(magnitude):
                    wrong[family] = "magnitude"
                checked.add(family)
    assert wrong == {}
    assert len(checked) >= 0.9 * len(FAMILIES) > 100


def test_every_key_that_a_family_reads_is_known():
    read = re.compile(r"""rope_(?:parameters|scaling)(?:_dict)?(?:\[|\.get\()"(\w+)\"""")
    sources = [*MODELS.glob("*/modeling_*.py"), MODELS.parent / "modeling_rope_utils.py"]
    keys = {key for path in sources for key in read.findall(path.read_text())}
    keys -= {"full_attention", "sliding_attention"}
    assert {"alpha", "long_mscale"} < keys
    assert rk.rope_magnitude(dict.fromkeys(keys) | {"rope_type": "default"}) == 1


HUNYUAN = dict(alpha=50.0, factor=1.0, beta_fast=32, beta_slow=1, mscale=1.0, mscale_all_dim=1.0)
PHI_MOE = dict(LONG, long_factor=LONG["short_factor"], short_mscale=1.1, long_mscale=1.3)


@pytest.mark.parametrize("seq_len", [9, ORIGINAL + 1, STRETCHED + 9])
@pytest.mark.parametrize(
    ("family", "prefix", "scaling"),
    [
        ("hunyuan_v1_dense", "HunYuanDenseV1", dict(HUNYUAN, type="dynamic")),
        ("phimoe", "Phimoe", dict(PHI_MOE, type="longrope")),
        ("phi3", "Phi3", dict(LONG, type="su")),
        ("phi3", "Phi3", dict(LONG, type="yarn")),
        ("qwen2_vl", "Qwen2VL", dict(type="mrope", mrope_section=[8, 12, 12])),
    ],
)
def test_configs_as_their_publishers_wrote_them(family, prefix, scaling, seq_len):
    if "alpha" in scaling:
        seq_len = min(seq_len, STRETCHED)  # past it, some versions of transformers drop alpha
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    sizes = dict(hidden_size=64, head_dim=64, num_attention_heads=1, num_key_value_heads=1)
    length = {"max_position_embeddings": STRETCHED}
    config = getattr(source, f"{prefix}TextConfig", getattr(source, f"{prefix}Config"))(
        **sizes, **length, rope_theta=1e4, rope_scaling=dict(scaling)
    )
    positions = torch.tensor([[1, seq_len - 1]])
    positions = positions.expand(3, 1, 2) if "mrope_section" in scaling else positions
    tables = getattr(source, f"{prefix}RotaryEmbedding")(config)(torch.zeros(1), positions)
    cos, sin = (table.reshape(-1, 64)[0, :32].numpy() for table in tables)

    options = dict(scaling=scaling | length, seq_len=seq_len)
    ours = rk.rope_magnitude(**options) * np.exp(1j * rk.rope_frequencies(64, theta=1e4, **options))
    np.testing.assert_allclose(ours.real, cos, rtol=1e-5)
    np.testing.assert_allclose(ours.imag, sin, rtol=1e-5)
