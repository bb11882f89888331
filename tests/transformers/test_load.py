"""Folders that the formats' own tools wrote, against those tools' dequantization (folders/make.py).

`RTKERNELS_FOLDERS` names another place with such folders, made from a real model.
"""

import copy
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import rtkernels as rk
from rtkernels import checkpoints
from tests.torch_support import DEVICE
from tests.transformers.families import tiny_model

FOLDERS = Path(os.environ.get("RTKERNELS_FOLDERS", Path(__file__).with_name("folders")))
NAMES = sorted(path.parent.name for path in FOLDERS.glob("*/expected.safetensors"))

pytestmark = pytest.mark.usefixtures("inference")


def expected_of(name):
    return load_file(FOLDERS / name / "expected.safetensors", DEVICE)


def assert_near(found, expected, share, rtol=0):
    atol = share * float(expected.std())
    torch.testing.assert_close(found.float(), expected, rtol=rtol, atol=atol)


def assert_logits(model, name):
    expected = expected_of(name)
    logits, exact = model(expected["tokens"]).logits[..., :64], expected["logits"]
    torchs = float((expected.get(str(model.dtype), exact) - exact).abs().max() / exact.std())
    assert_near(logits, exact, max(3 * torchs, 0.02 if model.dtype == torch.float16 else 0.15))


@pytest.mark.parametrize("name", NAMES)
def test_a_tools_folder(name):
    if "gguf" in name:
        pytest.importorskip("gguf")
    model, expected = rk.transformers.load(FOLDERS / name), expected_of(name)
    assert_logits(model, name)
    for parameter, products in expected.items():
        if parameter.endswith("_proj.weight"):
            linear = model.get_submodule(parameter.removesuffix(".weight"))
            x = expected[f"x{linear.in_features}"].to(model.dtype)
            y, bias = linear(torch.cat([x, 0 * x])).float().chunk(2)
            rounding = torch.finfo(model.dtype).eps / 2  # which shows in a real model's outliers
            assert_near(y - bias, products, 0.04, rounding)
    down = {key.rpartition("down_proj")[2] for key, _ in model.named_parameters()}
    assert down & {"_values", ".weight_values"}
    assert not down & {"", ".weight"}


def test_a_gguf_model_in_several_files(tmp_path):
    gguf = pytest.importorskip("gguf")
    whole = gguf.GGUFReader(FOLDERS / "gguf/model.gguf")
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=5)
    for key, field in whole.fields.items():
        if key.startswith("llama."):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, *_, last = sorted(tmp_path.iterdir())
    assert_logits(rk.transformers.load(tmp_path), "gguf")
    last.unlink()
    with pytest.raises(OSError, match=last.name):
        rk.transformers.load(first)
    with pytest.raises(ValueError, match="is one of 3 parts"):
        rk.transformers.load(first.rename(tmp_path / "renamed.gguf"))


def test_skipped_modules_keep_16_bits_and_the_layer_is_fused():
    replaced = rk.transformers.report(rk.transformers.load(FOLDERS / "awq")).replaced
    assert replaced["model.layers.0"] == "a fused decoder layer"
    assert replaced["model.layers.0.self_attn.q_proj"] == "linear in int4"
    assert replaced["model.layers.0.self_attn.o_proj"] == replaced["lm_head"] == "linear"


def test_it_stays_an_ordinary_model(tmp_path):
    model = rk.transformers.load(FOLDERS / "ct-w4a16")
    assert isinstance(model, transformers.Qwen3MoeForCausalLM)
    assert_logits(pickle.loads(pickle.dumps(model)), "ct-w4a16")
    assert_logits(copy.deepcopy(model).to("cpu").to(DEVICE).bfloat16(), "ct-w4a16")
    assert_logits(torch.compile(model, fullgraph=True, backend="eager"), "ct-w4a16")
    assert_logits(rk.transformers.unpatch(model), "ct-w4a16")
    with pytest.raises(ValueError, match="serializable"):
        model.save_pretrained(tmp_path)


def test_lora_on_quantized_layers():
    peft = pytest.importorskip("peft")
    linear = (model := rk.transformers.load(FOLDERS / "awq")).model.layers[0].mlp.up_proj
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    lora, x = model.model.layers[0].mlp.up_proj, expected_of("awq")["x64"]
    update = lora.lora_B["default"](lora.lora_A["default"](x))
    assert_near(lora(x.half()), linear(x.half()) + update, 0.02)


@pytest.mark.parametrize("name", ["ct-fp8", "gptq-act-order"])
def test_other_code_reads_a_weight_and_cannot_change_it(name):
    peft = pytest.importorskip("peft")
    model, expected = rk.transformers.load(FOLDERS / name), expected_of(name)
    path = "model.layers.0.self_attn.q_proj"
    x, weight = expected["x64"], model.get_submodule(path).weight
    assert_near(x @ weight.float().T, expected[f"{path}.weight"], 0.04)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
    magnitudes = model.base_model.model.get_submodule(path).lora_magnitude_vector["default"].weight
    torch.testing.assert_close(magnitudes.float(), weight.float().norm(dim=1), rtol=0.01, atol=0)
    for safe_merge in True, False:
        with pytest.raises(RuntimeError, match="quantized weight cannot be changed"):
            model.merge_and_unload(safe_merge=safe_merge)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        rk.transformers.load(FOLDERS / name).load_state_dict({f"{path}.weight": weight.clone()})


def test_the_keywords_of_from_pretrained():
    options = dict(torch_dtype=torch.bfloat16, attn_implementation="eager", rms_norm_eps=0.5)
    model = rk.transformers.load(FOLDERS / "awq", **options)
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert model.model.norm.variance_epsilon == 0.5
    config = transformers.AutoConfig.from_pretrained(FOLDERS / "awq", rms_norm_eps=0.25)
    assert rk.transformers.load(FOLDERS / "awq", config=config).config.rms_norm_eps == 0.25
    with pytest.raises(ValueError, match="does not take quantization_config"):
        rk.transformers.load(FOLDERS / "awq", quantization_config=dict(bits=8))


@pytest.mark.parametrize(
    ("family", "quantize", "error"),
    [
        ("llama", "fp8", 0.2),
        ("qwen3_moe", "int4", 0.5),
        ("gpt_oss", rk.MXFP4, 0.5),
        ("nemotron_h", "int8", 0.1),
        ("gpt2", "int8", 0.05),
    ],
)
def test_quantizing_a_16_bit_folder(tmp_path, family, quantize, error):
    tiny_model(family).save_pretrained(tmp_path)
    exact, rounded = (rk.transformers.load(tmp_path, quantize=each) for each in (None, quantize))
    tokens = torch.arange(6, device=DEVICE)[None]
    logits = exact(tokens).logits.float()
    assert error / 10 < (rounded(tokens).logits - logits).std() / logits.std() < error
    assert rounded.get_memory_footprint() < 0.7 * exact.get_memory_footprint()
    assert rounded.lm_head.weight.equal(exact.lm_head.weight)
    replaced = rk.transformers.report(rounded).replaced
    assert not [name for name, note in replaced.items() if "_proj" in name and note == "linear"]


def test_a_transposed_layer_shows_its_weight_as_it_was(tmp_path):
    (model := tiny_model("gpt2")).half().save_pretrained(tmp_path)
    rounded = rk.transformers.load(tmp_path, quantize="int8")
    found, exact = (each.transformer.h[0].attn.c_attn.weight for each in (rounded, model))
    assert_near(found, exact.float(), 0.03)


def test_quantizing_nothing_is_refused(tmp_path):
    tiny_model("falcon").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="finds no layer of FalconForCausalLM"):
        rk.transformers.load(tmp_path, quantize="int8")


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_lossless_loading_changes_no_weight(tmp_path, family):
    sizes = dict(hidden_size=256, intermediate_size=256, head_dim=64)
    model = tiny_model(family, tie_word_embeddings=False, **sizes).bfloat16()
    attention = model.model.layers[0].self_attn
    for projection in attention.k_proj, attention.v_proj:
        projection.weight.data[::8, 3:9] *= 1e-9  # so that the stack needs their lists
    attention.o_proj.weight.data[:, ::2] *= 1e-9  # it will not shrink
    if family == "gpt_oss":
        model.model.layers[0].mlp.experts.gate_up_proj.data[:, ::2] *= 1e-9
    model.save_pretrained(tmp_path)
    exact, packed = (rk.transformers.load(tmp_path, quantize=each) for each in (None, "lossless"))
    tokens = torch.arange(6, device=DEVICE)[None]
    assert_near(
        packed(tokens).logits, exact(tokens).logits.float(), 0.03 if family == "gpt_oss" else 0
    )
    assert packed.get_memory_footprint() < 0.87 * exact.get_memory_footprint()
    assert "e4m7" in rk.transformers.report(packed).replaced["lm_head"]
    layer, plain_layer = packed.model.layers[0], exact.model.layers[0]
    assert layer.self_attn.o_proj.weight.equal(attention.o_proj.weight)
    if family == "llama":
        stacked, plain = (each._stacked(torch.bfloat16).weight for each in (layer, plain_layer))
        assert rk.dequantize(stacked, dtype="bfloat16").equal(plain)
        doubled = {k: v + v if "v_proj" in k else v for k, v in exact.state_dict().items()}
        exact.save_pretrained(tmp_path, state_dict=doubled)
        other = rk.transformers.load(tmp_path, quantize="lossless")
        packed.load_state_dict(other.state_dict())
        assert_near(packed(tokens).logits, other(tokens).logits.float(), 0.1)
    with pytest.raises(ValueError, match="need bfloat16"):
        rk.transformers.load(tmp_path, quantize="lossless", dtype="float16")


def edited(name, tmp_path, **changes):
    folder = shutil.copytree(FOLDERS / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    if not changes:
        del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "gptq-v2"])
def test_settings_in_a_file_of_their_own(tmp_path, name):
    assert_logits(rk.transformers.load(edited(name, tmp_path)), name)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("awq", "quant_method", "bitsandbytes"),
        ("awq", "version", "gemv"),
        ("awq", "group_size", 24),
        ("gptq-v1", "checkpoint_format", "marlin"),
        ("gptq-v1", "rotation", "hadamard"),
        ("gptq-v1", "dynamic", {".*": {"adapter": {"rank": 8}}}),
        ("ct-fp8", "config_groups", ["group_0"]),
        ("ct-fp8", "transform_config", {"config_groups": {}}),
        ("ct-fp8", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("modelopt-fp8", "quant_algo", "W4A8_AWQ"),
        ("fp8-blocks", "expert_dtype", "int2"),
    ],
)
def test_what_is_not_implemented_is_named_before_weights_are_read(tmp_path, name, key, value):
    folder = edited(name, tmp_path, **{key: value})
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=key):
        rk.transformers.load(folder)


@pytest.mark.parametrize(
    ("added", "removed", "message"),
    [
        ("q_proj.pre_quant_scale", None, "q_proj.pre_quant_scale"),
        (None, "q_proj.weight_scale", "q_proj.weight is F8_E4M3, but has no scales"),
        (None, "model.norm.weight", "lacks 1 tensors, such as model.norm.weight"),
    ],
)
def test_a_tensor_too_many_or_too_few(tmp_path, added, removed, message):
    path = shutil.copytree(FOLDERS / "modelopt-fp8", tmp_path / "copy") / "model.safetensors"
    tensors = {k: v.clone() for k, v in load_file(path).items() if not k.endswith(str(removed))}
    save_file(
        tensors | ({f"model.layers.0.self_attn.{added}": torch.ones(64)} if added else {}), path
    )
    with pytest.raises(ValueError, match=message):
        rk.transformers.load(path.parent)


def test_settings_that_contradict_the_tensors(tmp_path):
    with pytest.raises(ValueError, match="no block size"):
        rk.transformers.load(edited("fp8-blocks", tmp_path, weight_block_size=None))
    config = shutil.copytree(FOLDERS / "ct-w4a16", tmp_path / "copy") / "config.json"
    config.write_text(config.read_text().replace('"symmetric": false', '"symmetric": true'))
    with pytest.raises(ValueError, match="has zero points"):
        rk.transformers.load(config.parent)


def test_codes_without_their_settings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="no quantization_config"):
        rk.transformers.load(edited("ct-fp8", tmp_path))
    with pytest.raises(ValueError, match="quantized already"):
        rk.transformers.load(FOLDERS / "awq", quantize="fp8")


@pytest.mark.parametrize("file", ["awq/model.safetensors", "gguf/model.gguf"])
def test_a_damaged_file_is_named(tmp_path, file):
    if "gguf" in file:
        pytest.importorskip("gguf")
    path = shutil.copytree((FOLDERS / file).parent, tmp_path / "copy") / Path(file).name
    for damaged in (path.read_bytes()[:-1000], b"version 1\noid sha256:00\nsize 9\n"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"cannot read {path}"):
            rk.transformers.load(path.parent)


@pytest.mark.parametrize("format", [rk.NVFP4, rk.FP8_BLOCK])
def test_experts_whose_parts_have_their_own_scales(format):
    """A global scale for each of gate and up, or rows that do not fill a block."""
    parts = [rk.quantize(3**i * torch.randn(48, 128, device=DEVICE), format) for i in range(4)]
    if format is rk.NVFP4:
        parts = [
            rk.Quantized(p.values, p.scales, format, global_scale=float(p.global_scale))
            for p in parts
        ]
    experts = checkpoints.stack([checkpoints.concatenate(pair) for pair in (parts[:2], parts[2:])])
    expected = torch.cat([rk.dequantize(part, dtype="float32") for part in parts]).view(2, 96, 128)
    torch.testing.assert_close(rk.dequantize(experts, dtype="float32"), expected)
