"""sgl-kernel 0.3.9's functions, for torch tensors."""

from rtkernels.compat.sgl_kernel.allreduce import (
    all_reduce,
    dispose,
    get_graph_buffer_ipc_meta,
    init_custom_ar,
    meta_size,
    mscclpp_allreduce,
    mscclpp_generate_unique_id,
    mscclpp_init_context,
    register_buffer,
    register_graph_buffers,
)
from rtkernels.compat.sgl_kernel.kvcacheio import (
    copy_to_gpu_no_ce,
    transfer_kv_all_layer,
    transfer_kv_all_layer_mla,
    transfer_kv_per_layer,
    transfer_kv_per_layer_mla,
)
from rtkernels.compat.sgl_kernel.spatial import create_greenctx_stream_by_value, get_sm_available

__all__ = [
    "all_reduce",
    "copy_to_gpu_no_ce",
    "create_greenctx_stream_by_value",
    "dispose",
    "get_graph_buffer_ipc_meta",
    "get_sm_available",
    "init_custom_ar",
    "meta_size",
    "mscclpp_allreduce",
    "mscclpp_generate_unique_id",
    "mscclpp_init_context",
    "register_buffer",
    "register_graph_buffers",
    "transfer_kv_all_layer",
    "transfer_kv_all_layer_mla",
    "transfer_kv_per_layer",
    "transfer_kv_per_layer_mla",
]
