"""Makes vLLM take the simulator for its GPU: the scheduler, model runner and models stay its own.

The model runner's Triton kernels go through Triton's interpreter.
"""

import contextlib
import re
from unittest import mock

import torch
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from tests.engines.inside import graphs, vllm_cache, watch

# vLLM's last compile pass looks for these among the nodes. Their library needs CUDA to load.
COMPILED_OPS = (
    *("rotary_embedding", "rms_norm", "fused_add_rms_norm", "fused_qk_norm_rope", "silu_and_mul"),
    *("rms_norm_static_fp8_quant", "fused_add_rms_norm_static_fp8_quant", "silu_and_mul_quant"),
    "rms_norm_dynamic_per_token_quant",
)


class Simulator(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    get_device_name = classmethod(lambda cls, device_id=0: "simulator")
    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
    get_current_memory_usage = classmethod(lambda cls, device=None: 0)
    num_compute_units = classmethod(lambda cls, device_id=0: 2)
    current_device = classmethod(lambda cls: "cpu")
    set_device = manual_seed_all = import_kernels = classmethod(lambda cls, *_: None)
    is_pin_memory_available = classmethod(lambda cls: False)
    get_punica_wrapper = classmethod(
        lambda cls: "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
    )
    opaque_attention_op = support_hybrid_kv_cache = classmethod(lambda cls: True)
    support_static_graph_mode = classmethod(lambda cls: True)
    get_static_graph_wrapper_cls = classmethod(
        lambda cls: "vllm.compilation.cuda_graph.CUDAGraphWrapper"
    )

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def get_mla_prefill_backend_cls(cls, _):
        return mock.Mock()  # the layer makes one, which only vLLM's own backends use

    @classmethod
    def check_and_update_config(cls, config):
        config.compilation_config.compile_sizes = []
        cache = config.cache_config
        cache.enable_extensible_kv_cache = cache.num_gpu_blocks_override is None
        cache._extensible_kv_cache_resolved = True
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "vllm.v1.worker.gpu_worker.Worker"


def _quantize_to_fp8(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _adapt_quantization():
    """vLLM's methods choose among its CUDA kernels as they are made, before any is replaced."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fp8, mxfp4
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w8a8_fp8,
        compressed_tensors_moe_wna16,
    )

    users = auto_awq, auto_gptq, fp8, mxfp4
    for module in *users, compressed_tensors_moe_w8a8_fp8, compressed_tensors_moe_wna16:
        for name in filter(re.compile(r"select_\w+_moe_backend").fullmatch, dir(module)):
            setattr(module, name, lambda *_, **__: (mock.Mock(), mock.Mock()))
    marlin = mxfp4.Mxfp4MoeBackend.MARLIN  # for which vLLM pads the experts
    mxfp4.select_mxfp4_moe_backend = lambda _: (marlin, mock.Mock())
    for module in auto_awq, config:  # the second refuses ungated experts elsewhere
        platform = module.current_platform
        module.current_platform = mock.Mock(wraps=platform, is_cuda_alike=lambda: True)
    fp8.cutlass_fp8_supported = lambda: True
    _custom_ops.scaled_fp8_quant = _quantize_to_fp8


def _silence_kda(model):
    """Triton's interpreter cannot run it. The test's checkpoint gives it an output of zero too."""
    for module in model.modules():
        if type(module).__name__ == "Glm5NextLinearAttention":
            module.forward = lambda hidden_states, positions: torch.zeros_like(hidden_states)


def _mla_reserve(layer, tokens):
    """The bytes that MLA takes while vLLM measures its memory, on a step of so many tokens."""
    q = torch.empty(()).bfloat16().expand(tokens, layer.num_heads, layer.qk_head_dim)
    with torch.profiler.profile(profile_memory=True) as profile:
        layer.forward_impl(q, None, None, None, None, torch.empty(0))
    return max(event.cpu_memory_usage for event in profile.events())


def adapt_worker():
    """Takes out of the GPU worker what only a GPU has."""
    import vllm.v1.worker.cpu.shm  # noqa: F401  (stands in for streams and events)
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.worker_base import CompilationTimes

    def init_device(self):
        self.device = torch.device("cpu")
        _adapt_quantization()
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self._init_workspace_and_model_runner()

    def determine_available_memory(self):
        _silence_kda(self.get_model())
        with gpu_worker.set_current_vllm_config(self.vllm_config):
            self.model_runner._dummy_run(7, skip_attn=True, is_profile=True)
        return vllm_cache.RESERVED * self.cache_config.kv_cache_memory_bytes

    def warm_up(self):
        watch.start()
        if not self.model_config.enforce_eager:
            with graphs.without_kernels():
                self.model_runner.capture_model()
        blocks = self.model_runner.kv_cache_config.num_blocks // vllm_cache.RESERVED
        return CompilationTimes(0.0, 0.0, num_kv_blocks=blocks)

    def observations(self):
        report = getattr(self, "rtkernels_report", None)
        cache = self.model_runner.extensible_kv_cache
        mapped = cache and cache.num_committed_blocks / cache.capacity_blocks
        return dict(watch.seen(), table=report and report.rows(), mapped=mapped)

    def mla_reserve(self, tokens):
        return _mla_reserve(self.get_model().model.layers[0].self_attn.mla_attn.mla_attn, tokens)

    watch.install()
    graphs.install()
    vllm_cache.install()
    torch.ops._C.weak_ref_tensor = torch.Tensor.detach
    for name in COMPILED_OPS:
        torch.library.define(f"_C::{name}", "() -> ()")
    worker = gpu_worker.Worker
    worker.init_device, worker.determine_available_memory = init_device, determine_available_memory
    worker._compile_or_warm_up_model, worker.observations = warm_up, observations
    worker.mla_reserve = mla_reserve
    worker._maybe_get_memory_pool_context = lambda *_, **__: contextlib.nullcontext()
    torch.accelerator.empty_host_cache = lambda: None
