"""All-reduce: vLLM's, and TensorRT-LLM's with the residual sum, norm and quantizing after it."""

from rtkernels.compat._allreduce import all_reduce as vllm_all_reduce
from rtkernels.compat._allreduce import dispose as vllm_dispose
from rtkernels.compat._allreduce import get_graph_buffer_ipc_meta as vllm_get_graph_buffer_ipc_meta
from rtkernels.compat._allreduce import init_custom_ar as vllm_init_custom_ar
from rtkernels.compat._allreduce import meta_size as vllm_meta_size
from rtkernels.compat._allreduce import register_buffer as vllm_register_buffer
from rtkernels.compat._allreduce import register_graph_buffers as vllm_register_graph_buffers
from rtkernels.compat.flashinfer.comm.allreduce import (
    AllReduceFusionPattern,
    AllReduceFusionWorkspace,
    QuantizationSFLayout,
    allreduce_fusion,
    create_allreduce_fusion_workspace,
)
from rtkernels.compat.flashinfer.comm.cuda_ipc import create_shared_buffer, free_shared_buffer
from rtkernels.compat.flashinfer.comm.trtllm_ar import (
    compute_fp4_swizzled_layout_sf_size,
    trtllm_allreduce_fusion,
    trtllm_create_ipc_workspace_for_all_reduce_fusion,
    trtllm_destroy_ipc_workspace_for_all_reduce,
    trtllm_destroy_ipc_workspace_for_all_reduce_fusion,
)

__all__ = [
    "AllReduceFusionPattern",
    "AllReduceFusionWorkspace",
    "QuantizationSFLayout",
    "allreduce_fusion",
    "compute_fp4_swizzled_layout_sf_size",
    "create_allreduce_fusion_workspace",
    "create_shared_buffer",
    "free_shared_buffer",
    "trtllm_allreduce_fusion",
    "trtllm_create_ipc_workspace_for_all_reduce_fusion",
    "trtllm_destroy_ipc_workspace_for_all_reduce",
    "trtllm_destroy_ipc_workspace_for_all_reduce_fusion",
    "vllm_all_reduce",
    "vllm_dispose",
    "vllm_get_graph_buffer_ipc_meta",
    "vllm_init_custom_ar",
    "vllm_meta_size",
    "vllm_register_buffer",
    "vllm_register_graph_buffers",
]
