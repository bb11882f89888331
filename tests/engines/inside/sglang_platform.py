"""Makes SGLang run its scheduler, model runner and models on the CPU, without its own kernels."""

import torch
from sglang.srt.environ import envs
from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities


class Simulator(CpuSRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(graph_capture=True)

    def get_default_attention_backend(self):
        return "torch_native"

    def get_graph_runner_cls(self):
        from sglang.srt.model_executor.runner import DecodeCudaGraphRunner

        return DecodeCudaGraphRunner

    def supports_speculative_algorithm(self, algorithm):
        return True

    def support_mamba_cache_extra_buffer(self):
        return True


def pass_for_hopper():
    """So that a model gets the modules, the parameters and the graphs that it has on a GPU."""
    from sglang.kernels.ops.speculative import cache_locs, spec_tree
    from sglang.srt.layers import quantization
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
    from sglang.srt.layers.quantization import marlin_utils
    from sglang.srt.layers.quantization.awq import awq
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.model_executor.forward_mode import ForwardMode
    from sglang.srt.model_executor.runner import prefill_cuda_graph_runner

    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph  # a verify step is replayed too
    prefill_cuda_graph_runner.is_cuda = lambda: True  # then rows of padding are not zeroed
    envs.SGLANG_ROPE_CACHE_FP32.set(True)
    factory.get_rope_cpu = lambda *options: factory.get_rope(*options[:-1])
    cache_locs._is_xpu = spec_tree._is_xpu = True  # which has these steps in Triton
    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
    Indexer._can_use_dsa_indexer_fusion = lambda _, config, is_neox_style: not is_neox_style
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.Tensor.pin_memory = lambda tensor: tensor
    awq._is_cuda = marlin_utils._is_cuda = True
    marlin_utils.get_device_capability = lambda: (9, 0)
    config = compressed_tensors.CompressedTensorsConfig
    config._check_scheme_supported = lambda _, least, error=True: least <= 90
