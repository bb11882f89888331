import contextlib

import numpy as np
import pytest

import rtkernels as rk
from tests.support import assert_same_bits, normal, xp

MARK_MULTIPROCESSOR = r"""
extern "C" __global__ void mark(int* used) {
  unsigned number;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(number));
  used[number] = 1;
  __nanosleep(20000);
}
"""


@contextlib.contextmanager
def partitions(counts):
    with contextlib.ExitStack() as cleanup:
        streams = rk.serving.partition_streams(counts)
        yield [cleanup.enter_context(contextlib.closing(stream)) for stream in streams]


@contextlib.contextmanager
def running_on(stream):
    xp.cuda.Device().synchronize()
    with xp.cuda.Stream.from_external(stream) as current:
        yield
        current.synchronize()


@pytest.mark.gpu
def test_streams_keep_to_their_own_multiprocessors():
    total = rk.device_info().multiprocessors
    counts, mark = [7, 16, total - 24], xp.RawKernel(MARK_MULTIPROCESSOR, "mark")
    used = xp.zeros((3, 1024), "int32")
    with partitions(counts) as streams:
        for stream, row in zip(streams, used, strict=True):
            with running_on(stream):
                mark((4000,), (1024,), (row,))
    sizes = [stream.multiprocessors for stream in streams]
    assert used.sum(1).tolist() == sizes
    assert used.sum(0).max() == 1
    assert np.greater_equal(sizes, counts).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 700])
def test_ops_that_plan_for_the_whole_card_run_on_a_part(rng, tokens):
    x, weight = normal(rng, (tokens, 2048), "bfloat16"), normal(rng, (1024, 2048), "bfloat16", 0.02)

    def layer():
        qkv = rk.linear(x, weight).reshape(tokens, 8, 128)
        return rk.attention(qkv, qkv, qkv, causal=True)

    expected = layer()
    with partitions([8]) as (stream,), running_on(stream):
        assert_same_bits(layer(), expected)


@pytest.mark.gpu
def test_more_than_the_card_has_is_refused():
    with pytest.raises(ValueError, match="in groups of"):
        rk.serving.partition_streams([rk.device_info().multiprocessors, 1])


@pytest.mark.parametrize("counts", [[], [8, 0]])
def test_counts_must_be_positive(counts):
    with pytest.raises(ValueError, match="multiprocessors is"):
        rk.serving.partition_streams(counts)
