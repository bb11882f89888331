"""AWQ and GPTQ, which pack integer codes into words."""

import dataclasses
import re

import torch

import rtkernels as rk
from rtkernels.checkpoints.scheme import Config, Scheme, Tensors, check_keys, choice, group_size

# How a checkpoint was made, or how another library should run it.
_HISTORY = """quant_method method meta backend lm_head modules_to_not_convert exllama_config
    damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse dataset
    tokenizer batch_size pad_token_id model_seqlen max_input_length cache_block_outputs
    model_name_or_path model_file_base_name block_name_to_quantize modules_in_block_to_quantize
    module_name_preceding_first_block use_cuda_fp16 use_exllama disable_exllama do_fuse
    fuse_max_seq_len modules_to_fuse autoround_version provider amp iters lr minmax_lr nsamples
    seqlen train_bs gradient_accumulate_steps low_gpu_mem_usage scale_dtype enable_minmax_tuning
    enable_quanted_input"""
_SHARED = {*_HISTORY.split(), "bits", "group_size", "sym", "desc_act", "pack_dtype"}
_SHARED |= {"format", "checkpoint_format"}


class Awq(Scheme):
    marks = ("qweight",)
    tensors = ("qweight", "scales", "qzeros")

    def __init__(self, config: Config) -> None:
        check_keys(config, {*_SHARED, "zero_point", "version"})
        for key in ("version", "format", "checkpoint_format"):
            choice(config, key, ["gemm"], "gemm")
        choice(config, "backend", ["auto", "autoawq", "gemm", "marlin", "torch_awq"], "auto")
        choice(config, "bits", [4], 4)
        choice(config, "pack_dtype", ["int32"], "int32")
        self.group_size = group_size(config)

    def bits(self, module: str) -> int:
        return 4

    def weight(self, module: str, tensors: Tensors) -> rk.Quantized:
        codes, scales, zeros = (tensors[name] for name in self.tensors)
        return rk.import_weight(
            codes, scales, source="awq", zeros=zeros, group_size=self.group_size
        )


class Gptq(Scheme):
    marks = ("qweight",)
    tensors = ("qweight", "scales", "qzeros", "g_idx")

    def __init__(self, config: Config) -> None:
        check_keys(config, {*_SHARED, "dynamic"})
        self.config, self.overrides = config, config.get("dynamic") or {}
        for pattern, override in {"": {}, **self.overrides}.items():
            check_keys(override, _SHARED, f"quantization_config.dynamic[{pattern!r}]")
            settings = {**config, **override}
            choice(settings, "bits", [2, 3, 4, 8])
            choice(settings, "pack_dtype", ["int32"], "int32")
            group_size(settings)
            self._source(settings)

    @staticmethod
    def _source(settings: Config) -> str:
        versions = ["gptq", "gptq_v2"]
        default = choice(settings, "format", versions, "gptq")
        return choice(settings, "checkpoint_format", versions, default)

    def _settings(self, module: str) -> Config:
        """GPTQModel's `dynamic`: the first pattern that fits a module changes its settings."""
        for pattern, override in self.overrides.items():
            if re.match(pattern.removeprefix("+:").removeprefix("-:"), module):
                return {**self.config, **override}
        return self.config

    def bits(self, module: str) -> int:
        return self._settings(module)["bits"]

    def weight(self, module: str, tensors: Tensors) -> rk.Quantized:
        settings = self._settings(module)
        size = group_size(settings)
        weight = rk.import_weight(
            *(tensors["qweight"], tensors["scales"]),
            source=self._source(settings),
            bits=settings["bits"],
            zeros=tensors["qzeros"],
            g_idx=act_order(tensors.get("g_idx"), size),
            group_size=size,
        )
        if not settings.get("sym", True) or weight.zeros is None or weight.zeros.any():
            return weight
        format = dataclasses.replace(weight.format, zero_point=False)
        return dataclasses.replace(weight, format=format, zeros=None)  # which is quicker


def act_order(g_idx: torch.Tensor | None, size: int) -> torch.Tensor | None:
    """`g_idx`, unless the columns are in their groups' order already."""
    if g_idx is None or size == -1:
        return None
    in_order = torch.arange(len(g_idx), device=g_idx.device) // size
    return None if (g_idx == in_order).all() else g_idx
