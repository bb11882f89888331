"""compressed-tensors, which llm-compressor writes. Groups of modules may differ in their format."""

import re

import torch

import rtkernels as rk
from rtkernels.checkpoints.integer import act_order
from rtkernels.checkpoints.scheme import (
    Config,
    Scheme,
    Tensors,
    byte_weight,
    check_keys,
    choice,
    group_size,
)

_KEYS = {
    *("quant_method", "version", "config_groups", "format", "ignore", "quantization_status"),
    *("kv_cache_scheme", "global_compression_ratio", "sparsity_config"),
}
_GROUP_KEYS = {"targets", "format", "weights", "input_activations", "output_activations"}
_WEIGHT_KEYS = {
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}
_FORMATS = [
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
]


class CompressedTensors(Scheme):
    marks = ("weight_scale",)
    tensors = (
        *("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_shape"),
        *("weight_g_idx", "weight_global_scale"),
        *("input_scale", "input_zero_point", "input_global_scale"),
        *("output_scale", "output_zero_point"),
    )

    def __init__(self, config: Config) -> None:
        check_keys(config, _KEYS)
        choice(config, "quantization_status", ["compressed", "frozen"], "compressed")
        if (sparsity := config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise ValueError(f"quantization_config has sparsity_config = {sparsity}; expected none")
        self.by_target: dict[str, Config] = {}
        for name, group in (config.get("config_groups") or {}).items():
            check_keys(group, _GROUP_KEYS, f"quantization_config's {name}")
            if weights := group.get("weights"):
                check_keys(weights, _WEIGHT_KEYS, f"quantization_config's {name}")
                choice(group, "format", _FORMATS, config.get("format"))
                is_float = choice(weights, "type", ["int", "float"], "int") == "float"
                choice(weights, "num_bits", [4, 8] if is_float else range(2, 9))
                _block(weights)
                self.by_target |= dict.fromkeys(group["targets"], weights)

    def _settings(self, module: str) -> Config:
        """A module's name comes before a pattern, and that before its class."""
        for target in sorted(self.by_target, key=lambda target: (target[:3] == "re:", target)):
            if re.match(target[3:], module) if target[:3] == "re:" else target == module:
                return self.by_target[target]
        kind = "Embedding" if "embed" in module.rpartition(".")[2] else "Linear"
        if kind not in self.by_target:
            raise ValueError(f"{module} has scales, but no group of quantization_config targets it")
        return self.by_target[kind]

    def bits(self, module: str) -> int:
        return self._settings(module)["num_bits"]

    def weight(self, module: str, tensors: Tensors) -> rk.Quantized:
        settings, scales = self._settings(module), tensors["weight_scale"]
        block = _block(settings)
        zeros = _zero_points(settings, tensors)
        g_idx = act_order(tensors.get("weight_g_idx"), block[1])
        if "weight_packed" not in tensors:
            if g_idx is not None:
                raise ValueError("it has weight_g_idx, which is read only with packed codes")
            return byte_weight(tensors["weight"], scales, block, zeros)
        codes = tensors["weight_packed"]
        if settings.get("type") == "float":
            if block[1] == 32 and "weight_global_scale" not in tensors:
                return rk.Quantized(codes, scales, rk.MXFP4)
            factor = 1 / float(tensors["weight_global_scale"])
            return rk.Quantized(
                codes, scales, rk.Format("e2m1", block, "e4m3"), global_scale=factor
            )
        return rk.import_weight(
            codes,
            scales.view(1, 1).repeat(len(codes), 1) if scales.numel() == 1 else scales,
            source="compressed-tensors",
            bits=settings["num_bits"],
            zeros=zeros,
            g_idx=g_idx,
            group_size=block[1],
            in_features=int(tensors["weight_shape"][-1]),
        )


def _zero_points(weights: Config, tensors: Tensors) -> torch.Tensor | None:
    if not weights.get("symmetric", True):
        return tensors["weight_zero_point"]
    if "weight_zero_point" in tensors and tensors["weight_zero_point"].float().any():
        raise ValueError("it has zero points, but quantization_config calls it symmetric")
    return None


def _block(weights: Config) -> tuple[int, int]:
    strategies = ["tensor", "channel", "group", "tensor_group", "block"]
    strategy = choice(weights, "strategy", strategies)
    if strategy == "block":
        rows, columns = weights["block_structure"]
        return rows, columns
    return 1, group_size(weights) if "group" in strategy else -1
