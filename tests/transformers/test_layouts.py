"""FP8 checkpoints in the layouts of models' own releases, against transformers' dequantization."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import rtkernels as rk
from rtkernels import checkpoints
from tests.torch_support import DEVICE
from tests.transformers.families import needs_recent_models, tiny_model

pytestmark = pytest.mark.usefixtures("inference")

QUANTIZED = re.compile(r"(?!.*(visual|vision|compressor)).*(_proj|\.w[123oq]\w*|value)(\.weight)?$")


def random_codes(shape, block, is_fp4):
    """The codes, their scales, and what transformers makes of both."""
    *stacked, rows, columns = shape
    block = (1, 32) if is_fp4 else block
    scales = torch.randint(-7, -4, (*stacked, -(-rows // block[0]), columns // block[1])).exp2()
    if is_fp4:
        codes = torch.randint(-128, 128, (*stacked, rows, columns // 2)).char()
    else:
        codes = (4 * torch.randn(shape)).to(torch.float8_e4m3fn)
    return codes, scales, Fp8Dequantize(None)._dequantize_one(codes, scales)


def write(folder, family, suffix="weight_scale_inv", scale_dtype=torch.float32, **settings):
    """A tiny checkpoint, with a layer for further tokens. Returns its model in float32."""
    auto = "AutoModelForImageTextToText" if "_vl" in family else "AutoModelForCausalLM"
    tiny_model(family, getattr(transformers, auto)).bfloat16().save_pretrained(folder)
    plain = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    stored = plain | {"mtp.layers.0.mlp.up_proj.weight": torch.empty(32, 32)}
    settings = dict(quant_method="fp8", weight_block_size=(32, 32)) | settings
    for name in list(filter(QUANTIZED.match, stored)):
        is_transposed = family == "qwen3_vl_moe" and "experts" in name
        is_fp4 = settings.get("expert_dtype") == "fp4" and ".experts." in name
        shape = (stored[name].mT if is_transposed else stored[name]).shape
        stored[name], scales, plain[name] = random_codes(
            shape, settings["weight_block_size"], is_fp4
        )
        if scale_dtype.itemsize == 1:
            scales = scales.to(torch.float8_e8m0fnu).view(scale_dtype)
        stem = name.removesuffix("weight")
        stored[f"{name}_scale_inv" if stem == name else stem + suffix] = scales
    save_file(plain, folder / "model.safetensors")
    exact = getattr(transformers, auto).from_pretrained(folder, dtype=torch.float32)
    (folder / "model.safetensors").unlink()  # the model may still map it
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | dict(quantization_config=settings)))
    return exact.to(DEVICE)


V4 = dict(suffix="scale", scale_dtype=torch.float8_e8m0fnu, scale_fmt="ue8m0", expert_dtype="fp4")
MX = dict(quant_method="mxfp8", weight_block_size=(1, 32), scale_dtype=torch.uint8)


@needs_recent_models
@pytest.mark.parametrize(
    ("family", "layout", "module", "held"),
    [
        ("deepseek_v4", V4, "experts", "experts in e2m1"),
        ("qwen3_vl_moe", {}, "experts", "experts in e4m3"),  # in one transposed tensor
        ("minimax_m3_vl", MX, "gate_up_proj", "linear in e4m3"),  # stored as two
        ("sarvam_moe", dict(suffix="qscale_weight"), "k_proj", "linear in e4m3"),  # cut from QKV
    ],
    ids=["v4", "stacked", "mxfp8", "cut"],
)
def test_it_gives_the_logits_of_transformers(tmp_path, family, layout, module, held):
    tokens = torch.arange(1, 4, device=DEVICE)[None]
    expected = write(tmp_path, family, **layout)(tokens).logits
    model = rk.transformers.load(tmp_path)
    tolerance = 0.15 * float(expected.std())
    torch.testing.assert_close(model(tokens).logits.float(), expected, rtol=0, atol=tolerance)
    replaced = rk.transformers.report(model).replaced
    assert held in {note for name, note in replaced.items() if name.endswith(module)}


@pytest.mark.parametrize("count", [1, 2, 8])
def test_stacked_experts_with_a_scale_for_each_matrix_half_or_row(count):
    codes = torch.randn(3, 8, 32, device=DEVICE).to(torch.float8_e4m3fn)
    scales = torch.rand(3, count, 1, device=DEVICE)
    tensors = {"experts.gate_up_proj": codes, "experts.gate_up_proj_scale_inv": scales}
    (stored,) = checkpoints.find_weights(
        checkpoints.read_config(dict(quant_method="fp8")), tensors
    ).values()
    expected = codes.float() * scales.repeat_interleave(8 // count, 1)
    torch.testing.assert_close(rk.dequantize(stored.read(tensors.get), dtype="float32"), expected)
