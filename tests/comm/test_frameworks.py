"""Ranks that use torch, sgl-kernel's names or MPI, and the example."""

import contextlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

import rtkernels as rk
from examples import tensor_parallel
from rtkernels.comm.workspaces import current_memory
from tests.support import ON_GPU, checkout_environment

DEVICE = "cuda" if ON_GPU else "cpu"


def alone():
    return rk.comm.Communicator(lambda message: [message])


def use_a_torch_group(gather):
    import torch
    import torch.distributed as dist

    store = f"file://{gather.folder}/store"
    dist.init_process_group("gloo", store, rank=gather.rank, world_size=gather.size)
    with rk.comm.Communicator(dist.group.WORLD) as comm:
        sums = comm.all_reduce(torch.full((4,), comm.rank + 1.0, device=DEVICE)).tolist()
    dist.destroy_process_group()
    return comm.rank, sums


def test_a_torch_group(ranks):
    assert ranks.run(2, use_a_torch_group) == [(rank, [3] * 4) for rank in range(2)]


def test_torch_compile_traces_every_call():
    import torch

    def layer(x, residual, ids):
        y, residual = comm.all_reduce_add_rmsnorm(x, residual)
        sent = comm.dispatch(y, None, ids, num_experts=2, max_tokens=4)
        y = comm.all_gather(comm.all_reduce(comm.combine(sent.x, sent)))
        return signal.post(y, layer=0), residual

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with alone() as comm, rk.serving.LayerSignal(1) as signal:
        for tokens in (2, 3):
            x = torch.randn((tokens, 1024), dtype=torch.bfloat16, device=DEVICE)
            ids = torch.tensor([[0, 1]] * tokens, dtype=torch.int32, device=DEVICE)
            y, residual = compiled(x, x.clone(), ids)
            assert residual.equal(2 * x)
            assert y.equal(rk.rmsnorm(residual))
        signal.wait(layer=0, step=2)


def use_sgl_kernels_custom_all_reduce(gather):
    import torch

    from rtkernels.compat import sgl_kernel

    memory, num_bytes = current_memory(), sgl_kernel.meta_size()
    with contextlib.ExitStack() as cleanup:
        own, handle = memory.allocate(num_bytes, cleanup)
        addresses = [
            own if rank == gather.rank else memory.open(theirs.decode(), num_bytes, cleanup)
            for rank, theirs in enumerate(gather(handle.encode()))
        ]
        fa = sgl_kernel.init_custom_ar(addresses, torch.empty(8), gather.rank, True)
        sgl_kernel.register_buffer(fa, addresses)
        ramp = torch.arange(48.0, device=DEVICE).view(6, 8).T.bfloat16()
        inp, out = ramp * gather.rank + 1, torch.empty_like(ramp)
        sgl_kernel.all_reduce(fa, inp, out, own, num_bytes)
        assert out.equal(ramp + 2)
        if ON_GPU:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                sgl_kernel.all_reduce(fa, inp, out, 0, 0)
        handles, offsets = sgl_kernel.get_graph_buffer_ipc_meta(fa)
        sgl_kernel.register_graph_buffers(fa, [handles] * 2, [offsets] * 2)
        if ON_GPU:
            inp += 1
            graph.replay()
            assert out.equal(ramp + 4)
        sgl_kernel.dispose(fa)
        with pytest.raises(ValueError, match="disposed"):
            sgl_kernel.all_reduce(fa, inp, out, 0, 0)
        gather()
    return True


def test_sgl_kernels_custom_all_reduce(ranks):
    assert all(ranks.run(2, use_sgl_kernels_custom_all_reduce))


def use_sgl_kernels_mscclpp(gather):
    import torch

    from rtkernels.compat import sgl_kernel

    own = sgl_kernel.mscclpp_generate_unique_id().numpy().tobytes() if gather.rank == 0 else b""
    identifier, unused = torch.tensor(list(gather(own)[0]), dtype=torch.uint8), torch.empty(8)
    topology = 2, [0, 0], [0, 1], 1
    context = sgl_kernel.mscclpp_init_context(identifier, gather.rank, 2, unused, unused, *topology)
    inp, out = torch.full((2, 64), gather.rank + 1.0, device=DEVICE)
    sgl_kernel.mscclpp_allreduce(context, inp, out, 512, 21)
    sums = out.unique().tolist()
    sgl_kernel.dispose(context)
    return sums


@pytest.mark.gpu
def test_sgl_kernels_mscclpp(ranks):
    assert ranks.run(2, use_sgl_kernels_mscclpp) == [[3], [3]]


def use_flashinfers_fusion(gather):
    import torch
    import torch.distributed as dist

    from rtkernels.compat.flashinfer import comm

    store = f"file://{gather.folder}/store"
    dist.init_process_group("gloo", store, rank=gather.rank, world_size=2)
    handles, workspace = comm.trtllm_create_ipc_workspace_for_all_reduce_fusion(
        gather.rank, 2, 2, 64
    )
    x, residual, total, norm = torch.full((4, 128), gather.rank + 1.0, device=DEVICE).bfloat16()
    codes, gamma = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_full((64,), 3)
    fuse = torch.compile(comm.trtllm_allreduce_fusion, fullgraph=True, backend="eager")
    fuse(
        *(x, 2, gather.rank, 2, 64, workspace, False, True, False),
        *(comm.AllReduceFusionPattern.kARResidualRMSNormOutFP8Quant, None, None),
        *(residual, total, norm, codes, None, gamma, 0.0, 0.5, None),
    )
    found = [y.float().unique().item() for y in (residual, total, norm, codes)]
    comm.trtllm_destroy_ipc_workspace_for_all_reduce_fusion(handles)
    if ON_GPU:
        buffers = comm.create_shared_buffer(comm.vllm_meta_size())
        handle = comm.vllm_init_custom_ar(buffers, x, gather.rank, True)
        comm.vllm_all_reduce(handle, x, total, 0, 0, 36)
        assert total.unique().item() == 3
        comm.vllm_dispose(handle)
        comm.free_shared_buffer(buffers)
    dist.destroy_process_group()
    return found


def test_flashinfers_fusion(ranks):
    assert ranks.run(2, use_flashinfers_fusion) == [[1, 4, 3, 6], [2, 5, 3, 6]]


def test_jax_arrays_are_refused():
    import jax.numpy as jnp

    with alone() as comm, pytest.raises(TypeError, match="all_reduce cannot take JAX arrays"):
        comm.all_reduce(jnp.ones(4))


def test_an_mpi_communicator():
    pytest.importorskip("mpi4py")
    if not shutil.which("mpiexec"):
        pytest.skip("needs mpiexec")
    code = """if True:
        from mpi4py import MPI
        import rtkernels as rk
        from tests.support import xp
        with rk.comm.Communicator(MPI.COMM_WORLD) as comm:
            assert (comm.rank, comm.size) == (MPI.COMM_WORLD.rank, 2)
            assert comm.all_reduce(xp.full(4, comm.rank + 1, "float32")).tolist() == [3] * 4
    """
    only_this_machine = dict(
        HYDRA_IFACE="lo",
        UCX_TLS="self,sm",
        OMPI_MCA_pml="ob1",
        OMPI_MCA_btl="self,vader",
        OMPI_MCA_oob_tcp_if_include="lo",
    )
    as_any_user = dict(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    command = ["mpiexec", "-host", "localhost:2", "-n", "2", sys.executable, "-c", code]
    environment = checkout_environment() | only_this_machine | as_any_user
    subprocess.run(command, env=environment, check=True, timeout=120)


def test_the_example_gives_the_result_of_one_rank(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    whole, first, second = tensor_parallel.main()
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, whole, atol=0.01)
    assert whole.std() > 0.9
