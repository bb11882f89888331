"""What passes between processes, in queues and files that these tests make and remove."""

import contextlib
import ctypes
import sys
import time
import types

import numpy as np
import pytest

from rtkernels.comm.workspaces import current_memory
from tests.fastdeploy.support import assert_equal, call, from_paddle, ints, ops, paddle, to_paddle
from tests.fastdeploy.test_attention import Layer

from rtkernels.compat.fastdeploy_ops import signals  # isort: skip (Paddle may be absent)

LIBC = ctypes.CDLL(None)
IPC_RMID, IPC_NOWAIT = 0, 0o4000


@pytest.fixture
def queues(monkeypatch, tmp_path):
    opened = {}

    def open_once(*name):
        assert name[0] == str(tmp_path)
        return opened.get(name) or opened.setdefault(name, signals.Queue(*name))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signals, "_queue", open_once)
    monkeypatch.setattr(signals, "LAYER_QUEUE_FOLDER", str(tmp_path))
    monkeypatch.setattr(signals, "_next_message", None)
    yield opened
    for queue in opened.values():
        LIBC.msgctl(queue.identifier, IPC_RMID, None)


def test_save_output(queues, monkeypatch):
    given = dict(accept_tokens=np.arange(1, 9).reshape(2, 4), accept_num=ints(3, 1))
    given |= dict(not_need_stop=np.array([False]), save_each_rank=False)
    call("speculate_save_output", given, rank_id=1)
    assert not queues
    monkeypatch.setenv("INFERENCE_MSG_QUEUE_ID", "9")
    monkeypatch.setenv("INFERENCE_MSG_ID", "5")
    call("speculate_save_output", given, rank_id=0)

    message, size = np.zeros(2 + 2 + 256 * 7, "int32"), 4 * (2 + 256 * 7)  # after its long type
    queue = LIBC.msgget(LIBC.ftok(b"./", 9), 0)
    assert (
        LIBC.msgrcv(queue, message.ctypes, ctypes.c_size_t(size), ctypes.c_long(0), IPC_NOWAIT)
        == size
    )
    assert_equal(message[2:7], [-5, 2, 3, 1, 0])
    assert_equal(message[260:273], [1, 2, 3, 4, 0, 0, 5, 6, 7, 8, 0, 0, 0])
    with pytest.raises(ValueError, match="a message holds 256 of 6"):
        call("speculate_save_output", given, rank_id=0, accept_num=ints(7, 1))


def test_a_message_for_each_layer(rng, queues, monkeypatch):
    monkeypatch.setenv("FLAGS_fmt_write_cache_completed_signal", "1")
    monkeypatch.setenv("FLAGS_use_pd_disaggregation_per_chunk", "1")
    layer, x = Layer(rng), paddle.zeros([10], "int32").cpu()
    lengths = {f"{name}_tensor": array for name, array in layer.step.items()}
    call("init_kv_signal_per_query", lengths, rank=1, num_layers=2)
    ops.get_output_kv_signal(x, 1, False)
    assert x.tolist()[:3] == [-1, -1, 0]
    for longest_prompt in 18, 0, 18:  # a step of decodes alone sends nothing
        call("append_attention", layer.arguments, set_max_lengths=ints(18, longest_prompt, 20, 22))
    for number in range(2):
        ops.get_output_kv_signal(x, 1, True)
        assert x.tolist() == [2, number, 0, 0, 18, 3, 20, 2, 0, 0]
    signals._relay()._thread.submit(int).result()
    ops.get_output_kv_signal(x, 1, False)
    assert x.tolist()[:2] == [-1, -1]


def test_the_shared_words(rng, monkeypatch, tmp_path):
    def word(kind):
        return np.fromfile(tmp_path / f"splitwise_complete_prefilled_{kind}_1.3", "int32").item()

    monkeypatch.setattr(signals, "SHARED_FOLDER", tmp_path)
    assert ops.open_shm_and_get_meta_signal(1, 3, False).tolist() == [-1, 0, -1]
    monkeypatch.setenv("FLAGS_fmt_write_cache_completed_signal", "true")
    metadata = ops.open_shm_and_get_meta_signal(1, 3, True)
    signal = ops.init_signal_layerwise(metadata, 7)
    assert signal.tolist() == [7, *metadata.tolist()[1:]]
    assert (word("layer"), word("step")) == (-1, 1)

    call("append_attention", Layer(rng).arguments, kv_signal_data=signal)
    deadline = time.monotonic() + 60
    while word("layer") != 7:
        assert time.monotonic() < deadline
    ops.open_shm_and_get_meta_signal(1, 3, True)
    assert (word("layer"), word("step")) == (7, 1)
    ops.open_shm_and_get_meta_signal(1, 3, False)
    assert (word("layer"), word("step")) == (-1, 2)
    with pytest.raises(ValueError, match="kv_signal_data is not from this module's"):
        call("append_attention", Layer(rng).arguments, kv_signal_data=np.array([7, 8, 9]))


def test_pinned_memory():
    address = ops.cuda_host_alloc(4096)
    ctypes.memset(address, 7, 4096)
    assert ctypes.string_at(address, 4096) == b"\7" * 4096
    ops.cuda_host_free(address)
    with pytest.raises(ops.CudaError, match="expected an address from cuda_host_alloc"):
        ops.cuda_host_free(address)
    with pytest.raises(ops.CudaError, match="flags is 8"):
        ops.cuda_host_alloc(4096, 8)


def test_shared_buffers_on_a_mock_of_the_runtime(monkeypatch):
    buffers, handle = {}, bytes(range(192, 256))
    runtime = types.SimpleNamespace(
        malloc=lambda size: buffers.update({512: b"?" * size}) or 512,
        memset=lambda address, byte, size: buffers.update({address: bytes([byte]) * size}),
        deviceSynchronize=lambda: None,
        ipcGetMemHandle={512: handle}.get,
        ipcOpenMemHandle={handle: 1024}.get,
        free=buffers.pop,
    )
    monkeypatch.setitem(sys.modules, "cupy.cuda", types.SimpleNamespace(runtime=runtime))
    address, tensor = ops.allocate_shared_buffer_and_handle(3)
    assert buffers == {address: bytes(3)}
    assert (tensor.dtype, tensor.shape) == (paddle.uint8, [64])
    assert ops.open_mem_handle(tensor) == 1024
    ops.free_shared_buffer(address)
    assert not buffers


def reduce_on_each_rank(gather):
    memory, num_bytes = current_memory(), ops.meta_size()
    with contextlib.ExitStack() as cleanup:
        own, handle = memory.allocate(num_bytes, cleanup)
        addresses = [
            own if rank == gather.rank else memory.open(theirs.decode(), num_bytes, cleanup)
            for rank, theirs in enumerate(gather(handle.encode()))
        ]
        fa = ops.init_custom_all_reduce(addresses, paddle.empty([8]), gather.rank, True)
        ops.register_buffer(fa, addresses)
        x = to_paddle(np.arange(48).reshape(6, 8) * gather.rank + 1, "bfloat16")
        ops.all_reduce(fa, x, out := paddle.empty_like(x), own, num_bytes)
        handles, offsets = ops.get_graph_buffer_ipc_meta(fa)
        ops.register_graph_buffers(fa, [handles] * 2, [offsets] * 2)
        result = from_paddle(out).ravel().tolist()
        gather()
        ops.dispose(fa)
        with pytest.raises(ValueError, match="expected one that has not been disposed of"):
            ops.dispose(fa)
    return result


def test_all_reduce(ranks):
    assert ranks.run(2, reduce_on_each_rank) == [list(range(2, 50))] * 2
