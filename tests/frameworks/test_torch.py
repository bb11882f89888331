import numpy as np
import pytest
import torch

import rtkernels as rk
from tests.conformance.support import Foreign
from tests.support import ON_GPU, device, run_python
from tests.torch_support import DEVICE


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def test_compiled_in_place_update_of_views():
    def normalize_q_and_k(qkv, weight):
        q, k, _ = qkv.view(-1, 3, 2, 64).unbind(1)
        rk.rmsnorm(q, weight, out=q)
        rk.add_rmsnorm(q, k, weight)
        return qkv * 2

    qkv, weight = randn(7, 384), randn(64)
    eager, compiled = qkv.clone(), qkv.clone()
    expected = normalize_q_and_k(eager, weight)
    assert torch.equal(torch.compile(normalize_q_and_k, fullgraph=True)(compiled, weight), expected)
    assert torch.equal(compiled, eager)
    assert not torch.equal(compiled, qkv)


def write_layer(k, pool, slots):
    k_cache, v_cache = pool[1]
    rk.write_kv_cache(k, k, k_cache, v_cache, slots)


def write_columns_past_the_tokens(k, pool, slots):
    rows = pool.flatten(0, -2)
    rk.rmsnorm(k[:, 0], out=rows[len(k) : 2 * len(k)])


def write_as_another_dtype(k, pool, slots):
    rk.scatter_rows(k[:, 0].view(torch.int32), slots, pool[1].flatten(0, -2).view(torch.int32))


def write_into_an_intermediate(k, pool, slots):
    doubled = 2 * pool
    write_layer(k, doubled, slots)
    pool.copy_(doubled)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("step", "mode"),
    [
        (write_layer, torch.no_grad),
        (write_layer, torch.inference_mode),
        (write_columns_past_the_tokens, torch.no_grad),
        (write_as_another_dtype, torch.no_grad),
        (write_into_an_intermediate, torch.no_grad),
    ],
)
def test_compiled_writes_into_views_of_views(step, mode, dynamic):
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    with mode():
        eager = randn(3, 2, 2, 4, 16, 3, 64)
        pools = eager.clone()
        for model, tokens in [(1, 5), (2, 5), (0, 7)]:
            k, slots = randn(tokens, 3, 64), torch.arange(tokens, device=DEVICE) + 9
            step(k, eager[model], slots)
            compiled(k, pools[model], slots)
            assert torch.equal(pools, eager)


@pytest.mark.parametrize("missing", ["x", "weight", "out"])
def test_a_tensor_without_memory_among_real_ones_is_refused(missing):
    arrays = dict(x=randn(4, 64), weight=randn(64), out=randn(4, 64))
    rk.rmsnorm(**arrays)
    with pytest.raises(ValueError, match="the meta device"):
        rk.rmsnorm(**arrays | {missing: arrays[missing].to("meta")})
    for index in range(2):
        freed = torch.stack([arrays[missing]] * 2)[index]
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=f"{missing} needs .* bytes, but its storage was cut"):
            rk.rmsnorm(**arrays | {missing: freed})


def test_autograd_notices_a_write_in_place():
    x, residual, factor = randn(4, 64), randn(4, 64), randn(4, 64).requires_grad_()
    loss = (residual * factor).sum()
    version = x._version
    rk.add_rmsnorm(x, residual)
    assert x._version == version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compiled_forward_with_parameters_runs_and_its_backward_raises():
    x, weight = randn(4, 64), torch.nn.Parameter(randn(64))
    y = torch.compile(lambda x: rk.rmsnorm(x, weight) + x, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(y, rk.rmsnorm(x, weight) + x)
    with pytest.raises(RuntimeError, match=r"rtkernels\.rmsnorm .* has no backward"):
        y.sum().backward()


def test_fp4_codes_in_their_own_dtype():
    def results(x, codes):
        weight = rk.Quantized(codes, q.scales, rk.MXFP4)
        products = (rk.linear(x, w) for w in (weight, rk.prepare_weight(weight)))
        return *products, rk.dequantize(weight, dtype=x.dtype)

    x, q = randn(3, 64).bfloat16(), rk.quantize(randn(8, 64), rk.MXFP4)
    for function in results, torch.compile(results, fullgraph=True):
        found = function(x, q.values.view(torch.float4_e2m1fn_x2))
        torch.testing.assert_close(found, results(x, q.values), rtol=0, atol=0)


def test_a_bad_argument_raises_while_compiling():
    with pytest.raises(Exception, match=r"weight has shape \[3\]; expected \[64\]"):
        torch.compile(rk.rmsnorm, fullgraph=True)(randn(4, 64), randn(3))


def test_meta_tensors_give_the_shape_of_the_result():
    y = rk.rmsnorm(torch.empty(4, 64, device="meta", dtype=torch.float16))
    assert (y.is_meta, y.shape, y.dtype) == (True, (4, 64), torch.float16)


@pytest.mark.parametrize("imports", ["rtkernels as rk, torch", "torch, rtkernels as rk"])
def test_the_very_first_call_may_be_a_compiled_one(imports):
    output = run_python(f"""
        import {imports}
        x = torch.full((2, 64), 3.0, device="{DEVICE}")
        print(torch.compile(rk.rmsnorm, fullgraph=True, backend="eager")(x).mean().item())
    """)
    assert float(output) == pytest.approx(1.0)


def test_arrays_of_two_frameworks_are_refused_by_name():
    other = "CuPy" if ON_GPU else "NumPy"
    with pytest.raises(TypeError, match=f"weight is a {other} array, but x is a torch array"):
        rk.rmsnorm(randn(4, 64), device(np.ones(64), "float32"))


def test_plain_dlpack_arrays_mix_with_the_kind_that_their_results_are():
    x, weight = randn(4, 64), device(np.ones(64), "float32")
    y = rk.rmsnorm(Foreign(x), weight)
    assert isinstance(y, type(weight))
    assert torch.equal(torch.from_dlpack(y), rk.rmsnorm(x, torch.from_dlpack(weight)))


@pytest.mark.gpu
def test_a_dlpack_producer_orders_its_stream_before_ours():
    x, ones = randn(4, 64), torch.ones(4, 64, device=DEVICE)
    rk.rmsnorm(Foreign(x))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        y = rk.rmsnorm(Foreign(x.copy_(ones)))
    np.testing.assert_allclose(y.get(), 1.0, rtol=1e-5)


@pytest.mark.gpu
def test_arrays_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="weight is on the host, but x is on GPU 0"):
        rk.rmsnorm(randn(4, 64), torch.ones(64))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_work_goes_to_the_arrays_gpu_not_the_current_one():
    x = randn(4, 64)
    y = rk.rmsnorm(x.to("cuda:1"))
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    assert torch.equal(y.cpu(), rk.rmsnorm(x).cpu())
