"""Saves a tiny model in the quantized formats that people serve."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

PROJECTION = re.compile(r"(.*_proj(_with_mqa)?)\.weight")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn


def _spread(per_block, like):
    """One value for each block, as one for each element."""
    for axis in (0, 1):
        per_block = per_block.repeat_interleave(like.shape[axis] // per_block.shape[axis], axis)
    return per_block


def _largest(w, rows, columns):
    rows, columns = (min(n, size) for n, size in zip((rows, columns), w.shape, strict=True))
    return w.abs().view(len(w) // rows, rows, -1, columns).amax((1, 3))


def _words(codes, order=range(8)):
    """Eight 4-bit codes to an int32, along the last axis."""
    nibbles = codes.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (nibbles << 4 * torch.arange(8)).sum(-1).int()


def _int4(w, has_zeros):
    scales = (_largest(w, 1, 64) / 6).bfloat16()
    zeros = torch.randint(7, 10, scales.shape) if has_zeros else torch.full(scales.shape, 8)
    steps, offsets = _spread(scales.float(), w), _spread(zeros, w)
    codes = (w / steps).round() + offsets
    return (codes - offsets) * steps, codes, scales, zeros


def awq(w):
    value, codes, scales, zeros = _int4(w, has_zeros=True)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return value, dict(
        qweight=_words(codes.T, order), qzeros=_words(zeros.T, order), scales=scales.T
    )


def gptq(w):
    value, codes, scales, zeros = _int4(w, has_zeros=False)
    return value, dict(qweight=_words(codes).T, qzeros=_words(zeros.T - 1), scales=scales.T)


def w4a16(w):
    value, codes, scales, zeros = _int4(w, has_zeros=True)
    packed = dict(weight_packed=_words(codes), weight_zero_point=_words(zeros.T).T)
    return value, dict(packed, weight_scale=scales, weight_shape=torch.tensor(w.shape))


def symmetric_w4a16(w):
    value, codes, scales, _ = _int4(w, has_zeros=False)
    shape = torch.tensor(w.shape)
    return value, dict(weight_packed=_words(codes), weight_scale=scales, weight_shape=shape)


def _eight_bits(w, block, dtype=FP8):
    scales = _largest(w, *block) / (448 if dtype == FP8 else 127)
    scaled = w / _spread(scales, w)
    codes = (scaled if dtype == FP8 else scaled.round()).to(dtype)
    return codes.float() * _spread(scales, w), codes, scales


def fp8_blocks(w):
    value, codes, scales = _eight_bits(w, (128, 128))
    return value, dict(weight=codes, weight_scale_inv=scales)


def fp8_static(w):
    """Scales that are powers of two lose nothing when vLLM joins those of stacked projections."""
    scale = 2 ** (w.abs().max() / 64).log2().ceil() * 2 ** torch.randint(2, ())
    codes = (w / scale).to(FP8)
    return codes.float() * scale, dict(
        weight=codes, weight_scale=scale, input_scale=torch.tensor(0.05)
    )


def fp8_rows(w, dtype=FP8):
    value, codes, scales = _eight_bits(w, (1, w.shape[1]), dtype)
    return value, dict(weight=codes, weight_scale=scales)


def int8_rows(w):
    return fp8_rows(w, torch.int8)


def _fp4(w, scales):
    codes = (w / _spread(scales, w))[..., None].sub(E2M1).abs().argmin(-1)
    return E2M1[codes] * _spread(scales, w), (codes[:, ::2] + 16 * codes[:, 1::2]).byte()


def mxfp4(w):
    exponents = (_largest(w, 1, 32) / 6).log2().ceil()
    value, codes = _fp4(w, 2**exponents)
    return value, dict(weight_packed=codes, weight_scale=(exponents + 127).byte())


def nvfp4(w):
    factor = torch.tensor([1000.0])
    scales = (_largest(w, 1, 16) / 6 * factor).to(FP8)
    value, codes = _fp4(w, scales.float() / factor)
    globals = dict(weight_global_scale=factor, input_global_scale=factor / 3)
    return value, dict(globals, weight_packed=codes, weight_scale=scales)


def modelopt_fp8(w):
    return fp8_static(w)


def modelopt_nvfp4(w):
    value, parts = nvfp4(w)
    factor = 1 / parts["weight_global_scale"][0]
    scales = dict(weight_scale=parts["weight_scale"], weight_scale_2=factor, input_scale=factor)
    return value, dict(scales, weight=parts["weight_packed"])


def _compressed_tensors(format, weights, inputs=None):
    group = dict(targets=["Linear"], weights=weights, input_activations=inputs and weights | inputs)
    ignored = ["lm_head", "re:.*mlp.gate$"]
    return dict(
        quant_method="compressed-tensors",
        format=format,
        config_groups=dict(all=group),
        ignore=ignored,
    )


PER_TOKEN = dict(strategy="token", dynamic=True)
INT4 = dict(num_bits=4, type="int", strategy="group", group_size=64)
FP4 = dict(num_bits=4, type="float", symmetric=True)
SKIPPED = dict(modules_to_not_convert=["lm_head", *(f"model.layers.{i}.mlp.gate" for i in (0, 1))])
MODELOPT = dict(quant_method="modelopt", ignore=SKIPPED["modules_to_not_convert"])
CONFIGS = {
    awq: dict(quant_method="awq", bits=4, group_size=64, zero_point=True, version="gemm"),
    gptq: dict(quant_method="gptq", bits=4, group_size=64, sym=True, desc_act=False),
    w4a16: _compressed_tensors("pack-quantized", dict(INT4, symmetric=False)),
    symmetric_w4a16: _compressed_tensors("pack-quantized", dict(INT4, symmetric=True)),
    fp8_blocks: dict(
        SKIPPED, quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128]
    ),
    fp8_static: dict(SKIPPED, quant_method="fp8", activation_scheme="static"),
    modelopt_fp8: dict(MODELOPT, quant_algo="FP8"),
    modelopt_nvfp4: dict(MODELOPT, quant_algo="NVFP4", group_size=16),
    fp8_rows: _compressed_tensors(
        "float-quantized", dict(num_bits=8, type="float", strategy="channel"), PER_TOKEN
    ),
    int8_rows: _compressed_tensors(
        "int-quantized", dict(num_bits=8, type="int", strategy="channel"), PER_TOKEN
    ),
    mxfp4: _compressed_tensors(
        "mxfp4-pack-quantized",
        dict(FP4, strategy="group", group_size=32, scale_dtype="torch.uint8"),
    ),
    nvfp4: _compressed_tensors(
        "nvfp4-pack-quantized",
        dict(FP4, strategy="tensor_group", group_size=16),
        dict(dynamic="local"),
    ),
}


def _rewrite(folder, tensors, quantization):
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | dict(quantization_config=quantization)))


def save_quantized(model, scheme, folder):
    """Gives the model with the values that the checkpoint's codes stand for."""
    model.save_pretrained(folder)
    values, stored = load_file(folder / "model.safetensors"), {}
    for name, tensor in values.items():
        if found := PROJECTION.fullmatch(name):
            values[name], parts = scheme(tensor)
            stored |= {f"{found[1]}.{suffix}": part.clone() for suffix, part in parts.items()}
        else:
            stored[name] = tensor
    model.save_pretrained(folder / "values")
    save_file(values, folder / "values/model.safetensors")
    _rewrite(folder, stored, CONFIGS[scheme])
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder / "values", attn_implementation="eager"
    )


def save_gpt_oss(model, folder):
    """With experts in MXFP4, as it was published. The model gets the rounded values."""
    model.save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    for name, stack in model.named_parameters():
        if name.endswith("_proj"):
            values, parts = zip(*(mxfp4(matrix.T.contiguous()) for matrix in stack), strict=True)
            stack.copy_(torch.stack(values).mT)
            del stored[name]
            stored[f"{name}_blocks"] = torch.stack([p["weight_packed"] for p in parts]).unflatten(
                -1, (-1, 16)
            )
            stored[f"{name}_scales"] = torch.stack([p["weight_scale"] for p in parts])
    _rewrite(folder, stored, dict(quant_method="mxfp4"))
    return model
