"""FP8 as DeepSeek, Qwen and Mistral save it, ModelOpt's FP8 and NVFP4, and gpt-oss's MXFP4."""

import re
from collections.abc import Collection

import torch

import rtkernels as rk
from rtkernels.checkpoints.scheme import Config, Scheme, Tensors, byte_weight, check_keys, choice

_SKIP_LISTS = ("modules_to_not_convert", "modules_to_convert", "ignored_layers")
# A tensor that holds all of a layer's experts, or their scales.
_STACK = re.compile(r"(.+\.(?:gate_up|up|down)_proj)(?:_(scale_inv|activation_scale))?")
# ModelOpt's algorithms.
_BITS = dict(fp8=8, fp8_per_channel_per_token=8, fp8_pb_wo=8, mxfp8=8, nvfp4=4, w4a16_nvfp4=4)
_GROUP_SIZES = dict(fp8_pb_wo=128, mxfp8=32, nvfp4=16, w4a16_nvfp4=16)


class Fp8(Scheme):
    """Also MXFP8, and DeepSeek V4's mix of FP8 layers and MXFP4 experts."""

    marks = ("weight_scale_inv", "weight_scale", "scale_inv", "qscale_weight")
    _scales = (*marks, "scale")  # each multiplies the codes
    tensors = (*_scales, "weight", "input_scale", "activation_scale", "qscale_act")

    def __init__(self, config: Config) -> None:
        about_inputs = "activation_scheme", "act_per_tensor"
        formats = "fmt", "scale_fmt", "expert_dtype", "weight_block_size", "weight_per_tensor"
        check_keys(config, {"quant_method", *formats, *about_inputs, *_SKIP_LISTS})
        choice(config, "fmt", ["e4m3"], "e4m3")
        choice(config, "scale_fmt", ["float", "ue8m0"], "float")
        self.has_fp4_experts = choice(config, "expert_dtype", ["fp8", "fp4"], "fp8") == "fp4"
        is_mx = choice(config, "quant_method", ["fp8", "mxfp8"]) == "mxfp8"
        rows, columns = config.get("weight_block_size") or (1, 32 if is_mx else -1)
        self.block = rows, columns

    def split(self, name: str) -> tuple[str, str]:
        found = _STACK.fullmatch(name)
        return (found[1], found[2] or "weight") if found else super().split(name)

    def is_quantized(self, tensors: Collection[str]) -> bool:
        """By itself, "scale" may be a norm's or a router's own parameter."""
        return super().is_quantized(tensors) or ("scale" in tensors and "weight" in tensors)

    def bits(self, module: str) -> int:
        return 4 if self.has_fp4_experts and ".experts." in module else 8

    def weight(self, module: str, tensors: Tensors) -> rk.Quantized:
        codes, scales = tensors["weight"], next(tensors[s] for s in self._scales if s in tensors)
        if codes.dtype in (torch.int8, torch.float4_e2m1fn_x2):
            return rk.Quantized(codes.view(torch.uint8), _exponents(scales), rk.MXFP4)
        return byte_weight(codes, scales, self.block)


def _exponents(scales: torch.Tensor) -> torch.Tensor:
    """As e8m0, though a checkpoint may store them in a wider dtype."""
    if scales.element_size() == 1:
        return scales.view(torch.uint8)
    narrow = scales.to(torch.float8_e8m0fnu)
    if not narrow.float().equal(scales.float()):
        raise ValueError("its 4-bit codes have scales that are no powers of two")
    return narrow.view(torch.uint8)


class ModelOpt(Scheme):
    """Layers may differ in their algorithm. A layer's tensors show which it has."""

    marks = ("weight_scale",)
    tensors = ("weight", "weight_scale", "weight_scale_2", "input_scale", "k_scale", "v_scale")

    def __init__(self, config: Config) -> None:
        config = config.get("quantization", config)  # as hf_quant_config.json nests it
        about_cache = [key for key in config if key.startswith("kv_cache_")]
        lists = "exclude_modules", "ignore", "config_groups", "quantized_layers"
        is_mixed = choice(config, "quant_algo", [*_BITS, "mixed_precision"]) == "mixed_precision"
        known = "quant_method", "quant_library", "quant_algo", "producer", "group_size"
        check_keys(config, {*known, *lists, *about_cache})
        layers = config["quantized_layers"] if is_mixed else {"": config}
        self.bits_within = {name: _BITS[_algorithm(layer)] for name, layer in layers.items()}

    def bits(self, module: str) -> int:
        """A layer's experts are listed as one, by their parent."""
        parents = (module.rsplit(".", cuts)[0] for cuts in range(module.count(".") + 1))
        listed = next((name for name in parents if name in self.bits_within), "")
        return self.bits_within.get(listed, 8)

    def weight(self, module: str, tensors: Tensors) -> rk.Quantized:
        codes, scales = tensors["weight"], tensors["weight_scale"]
        if codes.dtype == torch.uint8:
            factor = float(tensors["weight_scale_2"])
            return rk.Quantized(codes, scales, rk.NVFP4, global_scale=factor)
        if scales.ndim == 4:
            return byte_weight(codes, scales[:, 0, :, 0], (128, 128))
        return byte_weight(codes, scales, (1, 32 if scales.dtype == torch.uint8 else -1))


def _algorithm(layer: Config) -> str:
    algorithm: str = choice(layer, "quant_algo", _BITS)
    if size := _GROUP_SIZES.get(algorithm):
        choice(layer, "group_size", [size], size)
    return algorithm


class Mxfp4(Scheme):
    """Each tensor holds all of a layer's experts, as `[experts, out_features, groups, ...]`."""

    marks = ("blocks",)
    tensors = ("blocks", "scales")

    def __init__(self, config: Config) -> None:
        check_keys(config, {"quant_method", *_SKIP_LISTS})

    def split(self, name: str) -> tuple[str, str]:
        parameter, _, tensor = name.rpartition("_")
        return parameter, tensor

    def bits(self, module: str) -> int:
        return 4

    def weight(self, module: str, tensors: Tensors) -> rk.Quantized:
        return rk.Quantized(tensors["blocks"].flatten(-2), tensors["scales"], rk.MXFP4)
