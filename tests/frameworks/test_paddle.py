"""What is particular to Paddle. tests/conformance/test_paddle.py runs every op."""

import numpy as np
import pytest

import rtkernels as rk
from tests.paddle_support import from_paddle, paddle, to_paddle
from tests.support import run_python


def test_a_layers_parameters_give_paddles_own_result(rng):
    layer = paddle.nn.LayerNorm(64)
    layer.weight.set_value(rng.standard_normal(64, np.float32))
    x = to_paddle(rng.standard_normal((3, 64)), "float32")
    with paddle.no_grad():
        y = rk.layernorm(x, layer.weight, layer.bias, eps=1e-5)
    assert type(y) is paddle.Tensor
    assert y.stop_gradient
    np.testing.assert_allclose(y.numpy(), layer(x).numpy(), atol=1e-5)


def test_views_are_read_and_written_where_they_lie(rng):
    values = rng.standard_normal((4, 96)).astype("bfloat16")
    x = to_paddle(values)
    part = x[1:, 32:]
    assert rk.scaled_add(part, part, out=part) is part
    values[1:, 32:] *= 2
    np.testing.assert_array_equal(from_paddle(x), values)
    assert part.inplace_version == 1


def test_a_tensor_that_needs_a_gradient_may_be_its_own_out():
    x = paddle.to_tensor(np.ones((2, 64), "float32"), stop_gradient=False)
    y = rk.scaled_add(x[:1], x[1:], out=x[:1])
    assert x.numpy()[:, 0].tolist() == [2, 1]
    with pytest.raises(Exception, match="has no backward"):
        y.backward()


def test_dtypes_are_paddles():
    codes = rk.quantize(paddle.ones([2, 128], "bfloat16"), rk.MXFP8)
    assert (codes.values.dtype, codes.scales.dtype) == (paddle.float8_e4m3fn, paddle.uint8)
    y = rk.dequantize(codes, dtype=paddle.float16)
    assert y.dtype == paddle.float16
    assert (y.numpy() == 1).all()


def test_precompile_gives_zeros():
    results = []
    rk.precompile(lambda: results.append(rk.rmsnorm(paddle.ones([2, 64], "bfloat16"))))
    assert not from_paddle(results[0]).any()


def test_a_tensor_without_memory_is_refused():
    x = paddle.ones([2, 64])
    rk.rmsnorm(x, paddle.ones([64]))
    with paddle.LazyGuard():
        layer = paddle.nn.LayerNorm(64)
    with pytest.raises(ValueError, match="has a shape but no memory"):
        rk.rmsnorm(x, layer.weight)


def test_a_sparse_tensor_is_refused():
    with pytest.raises(TypeError, match="expected a dense one"):
        rk.rmsnorm(paddle.ones([2, 64]).to_sparse_coo(2))


def test_other_frameworks_arrays_do_not_mix():
    with pytest.raises((TypeError, ValueError), match=r"weight is .*, but x is"):
        rk.rmsnorm(paddle.ones([2, 64], device="cpu"), np.ones(64, "float32"))


def test_the_stream_is_asked_of_paddle_at_each_call(monkeypatch):
    from rtkernels.frameworks.paddle import FRAMEWORK

    streams = {1: 700}
    monkeypatch.setattr(paddle._C, "_cuda_getCurrentRawStream", streams.get)
    current_stream = FRAMEWORK.stream_getter(1)
    streams[1] = 800
    assert current_stream() == 800


@pytest.mark.gpu
def test_work_follows_that_of_the_current_stream():
    with paddle.device.stream_guard(paddle.device.Stream()):
        x = paddle.ones([4096, 4096])
        for _ in range(20):
            x = x @ x / 4096
        assert (rk.scaled_add(x, x).numpy() == 2).all()


def test_it_shares_a_process_with_torch_and_jax():
    code = """
        import paddle, torch, jax.numpy as jnp, rtkernels as rk
        for x in paddle.ones([1, 8]), torch.ones(1, 8, device="cpu"), jnp.ones((1, 8)):
            y = rk.scaled_add(x, x)
            assert type(y) is type(x) and y.tolist() == [[2] * 8]
    """
    run_python(code, RTKERNELS_SIMULATE="1", CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
