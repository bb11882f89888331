"""FP8 in blocks as DeepSeek and Qwen save it, ModelOpt's FP8 and NVFP4, and gpt-oss's MXFP4."""

import rtkernels as rk
from rtkernels.checkpoints.scheme import Config, Scheme, Tensors, byte_weight, check_keys, choice

_SKIP_LISTS = ("modules_to_not_convert", "modules_to_convert", "ignored_layers")


class Fp8(Scheme):
    marks = ("weight_scale_inv", "weight_scale")  # both multiply the codes
    tensors = (*marks, "weight", "input_scale", "activation_scale")

    def __init__(self, config: Config) -> None:
        about_inputs = "activation_scheme", "act_per_tensor"
        formats = "fmt", "scale_fmt", "expert_dtype", "weight_block_size", "weight_per_tensor"
        check_keys(config, {"quant_method", *formats, *about_inputs, *_SKIP_LISTS})
        choice(config, "fmt", ["e4m3"], "e4m3")
        choice(config, "scale_fmt", ["float", "ue8m0"], "float")
        choice(config, "expert_dtype", ["fp8"], "fp8")
        rows, columns = config.get("weight_block_size") or (1, -1)
        self.block = rows, columns

    def bits(self, module: str) -> int:
        return 8

    def weight(self, module: str, tensors: Tensors) -> rk.Quantized:
        scales = tensors.get("weight_scale_inv", tensors.get("weight_scale"))
        return byte_weight(tensors["weight"], scales, self.block)


class ModelOpt(Scheme):
    marks = ("weight_scale",)
    tensors = ("weight", "weight_scale", "weight_scale_2", "input_scale", "k_scale", "v_scale")

    def __init__(self, config: Config) -> None:
        config = config.get("quantization", config)  # as hf_quant_config.json nests it
        about_cache = "kv_cache_quant_algo", "kv_cache_scheme"
        lists = "exclude_modules", "ignore", "config_groups"
        algorithm = choice(config, "quant_algo", ["fp8", "nvfp4", "w4a16_nvfp4"])
        known = "quant_method", "quant_library", "quant_algo", "producer", "group_size"
        check_keys(config, {*known, *lists, *about_cache})
        self.is_fp8 = algorithm == "fp8"
        if not self.is_fp8:
            choice(config, "group_size", [16], 16)

    def bits(self, module: str) -> int:
        return 8 if self.is_fp8 else 4

    def weight(self, module: str, tensors: Tensors) -> rk.Quantized:
        codes, scales = tensors["weight"], tensors["weight_scale"]
        if self.is_fp8:
            return byte_weight(codes, scales, (1, -1))
        return rk.Quantized(codes, scales, rk.NVFP4, global_scale=float(tensors["weight_scale_2"]))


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
