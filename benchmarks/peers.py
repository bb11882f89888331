"""The rival libraries, imported only by the rows that need them (the `peers` extra, and vLLM)."""

import functools
import os
from types import ModuleType

import torch


def flashinfer() -> ModuleType:
    os.environ.setdefault("FLASHINFER_USE_CUDA_NORM", "1")  # its C++ norms, not the CuTe DSL ones
    import flashinfer

    return flashinfer


@functools.cache
def set_up_vllm() -> None:
    """Its workspace, and for the Triton experts the H200's tuned files: an H100 has none."""
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cuda"))
    fused_moe.get_device_name_as_file_name = lambda: "NVIDIA_H200"
