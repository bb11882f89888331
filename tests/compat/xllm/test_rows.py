"""Norms, activations, quantizers and products."""

import numpy as np
import pytest
import torch

from rtkernels.compat import xllm
from tests.compat.support import assert_close, host, ints, normal
from tests.compat.xllm.support import assert_int8_rows, codes, rounded, scales
from tests.reference import norm
from tests.reference.activation import ACTIVATIONS

WIDTH = 64
silu = ACTIVATIONS["silu"]


def assert_e4m3(actual, expected):
    assert actual.dtype == torch.float8_e4m3fn
    assert_close(actual, expected.clip(-448, 448), rtol=2**-4 + 2**-7, atol=2**-10)


def test_a_norm_adds_to_its_residual_in_place(rng):
    x, residual, weight = normal(rng, 3, WIDTH), normal(rng, 3, WIDTH), normal(rng, WIDTH)
    y, none = xllm.fused_layernorm(input=x, weight=weight, beta=weight, mode="rmsnorm", eps=0.1)
    assert_close(y, norm.rmsnorm(host(x), host(weight), eps=0.1))
    total = rounded(host(x) + host(residual))
    _, same = xllm.fused_layernorm(input=x, output=x, residual=residual, weight=weight, eps=0.1)
    assert none is None
    assert same is residual
    assert_close(residual, total)
    assert_close(x, norm.rmsnorm(total, host(weight), eps=0.1))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_layernorm_with_every_output(rng, is_dynamic):
    x, residual = normal(rng, 3, WIDTH), normal(rng, 3, WIDTH)
    weight, beta, bias = normal(rng, 3, WIDTH)
    before, total, normed = residual.clone(), torch.empty_like(x), torch.empty_like(x)
    out, factors, steps = codes(rng, 3, WIDTH), scales(rng, WIDTH, around=40), scales(rng, 3)
    xllm.fused_layernorm(
        **dict(input=x, output=out, residual=residual, weight=weight, beta=beta, bias=bias),
        **dict(mode="layernorm", eps=1e-5, quant_scale=factors, dynamic_quant=is_dynamic),
        **dict(residual_out=total, smooth_quant_scale=steps, normed_out=normed),
        **dict(store_output_before_norm=True, store_output_after_norm=True),
    )
    assert residual.equal(before)
    assert_close(total, host(x) + host(bias) + host(residual))
    assert_close(normed, norm.layernorm(host(total), host(weight), eps=1e-5) + host(beta))
    smoothed = host(normed) * host(factors)
    if is_dynamic:
        assert_int8_rows(out, steps, smoothed)
    else:
        assert_close(out.float(), smoothed.clip(-128, 127), rtol=0, atol=0.501)


def test_heads_are_normed_apart_and_quantized_together(rng):
    x, weight, factors = normal(rng, 3, 2, WIDTH), normal(rng, WIDTH), scales(rng, 2, WIDTH)
    fields = dict(quant_scale=factors, smooth_quant_scale=(steps := scales(rng, 3)))
    out, _ = xllm.fused_layernorm(input=x, weight=weight, eps=1e-6, dynamic_quant=True, **fields)
    expected = norm.rmsnorm(host(x), host(weight)) * host(factors)
    assert_int8_rows(out.flatten(1), steps, expected.reshape(3, -1), slack=2**-7)


def test_gemmas_norm_and_the_l2_norm(rng):
    x, gamma = normal(rng, 2, 3, WIDTH), normal(rng, WIDTH)
    y, rstd = xllm.gemma_rms_norm(x=x, gamma=gamma, epsilon=0.1)
    assert_close(y, norm.rmsnorm(host(x), host(gamma) + 1, eps=0.1))
    assert_close(rstd, ((host(x) ** 2).mean(-1, keepdims=True) + 0.1) ** -0.5)
    assert_close(xllm.l2_norm(x, 0.5), norm.l2_normalize(host(x), eps=0.5))


def test_norms_into_fp8(rng):
    x, residual = normal(rng, 2, 3, WIDTH), normal(rng, 2, 3, WIDTH)
    fields = dict(input=x, weight=normal(rng, WIDTH), scale=scales(rng, 1), epsilon=1e-6)
    factor, total = host(fields["weight"]) / host(fields["scale"]), host(x) + host(residual)
    assert_e4m3(xllm.rms_norm_static_fp8_quant(**fields), norm.rmsnorm(host(x), factor))
    y, same = xllm.fused_add_rms_norm_static_fp8_quant(**fields, residual=residual)
    assert same is residual
    assert_close(residual, total)
    assert_e4m3(y, norm.rmsnorm(host(residual), factor))


@pytest.mark.parametrize(
    ("kind", "group_size", "has_gate"), [("rms", -1, True), ("layer", 32, False)]
)
def test_a_gated_norm(rng, kind, group_size, has_gate):
    (x, z), (weight, bias) = normal(rng, 2, 3, WIDTH), normal(rng, 2, WIDTH)
    y = xllm.gated_layer_norm(
        **dict(x=x, weight=weight, bias=bias, eps=1e-6, z=z if has_gate else None),
        **dict(group_size=group_size, norm_before_gate=False, is_rms_norm=kind == "rms"),
    )
    options = dict(kind=kind, group_size=max(group_size, 0), norm_before_gate=False)
    factor = silu(host(z)) if has_gate else 1
    assert_close(y, norm.gated_norm(host(x), factor, host(weight), host(bias), **options))


def test_an_activation_with_the_biases_of_some_experts(rng):
    x, bias = normal(rng, 5, WIDTH), normal(rng, 2, WIDTH)
    experts = dict(cusum_token_count=ints([0, 4, 6, 9, 11]), start_expert_id=1, expert_size=2)
    y = xllm.active(input=x, bias=bias, act_mode="gelu_pytorch_tanh", is_gated=False, **experts)
    expected = ACTIVATIONS["gelu_tanh"](host(x) + host(bias)[[0, 0, 1, 1, 1]])
    assert_close(y, expected, atol=1e-4)


@pytest.mark.parametrize(("is_in_place", "name"), [(False, "swish"), (True, "swiglu")])
def test_a_gated_activation(rng, is_in_place, name):
    x = normal(rng, 3, 2 * WIDTH)
    gate, up = np.split(host(x), 2, 1)
    out = x[:, :WIDTH] if is_in_place else normal(rng, 3, WIDTH)
    xllm.active(input=x, output=out, act_mode=name, is_gated=True)
    assert_close(out, silu(gate) * up, atol=1e-4)


def test_quantizing_to_fp8(rng):
    x, given = normal(rng, 3, WIDTH), scales(rng, 1)
    y, scale = xllm.fp8_scaled_quantize(input=x)
    assert_close(scale, np.abs(host(x)).max() / 448)
    assert_e4m3(y, host(x) / host(scale))
    assert_close(xllm.fp8_scaled_quantize(input=x * 0)[1], 1e-12, atol=0)
    assert_e4m3(xllm.fp8_scaled_quantize(input=x, scale=given)[0], host(x) / host(given))
    xllm.static_scaled_fp8_quant(output=y, input=x, scale=given)
    assert_e4m3(y, host(x) / host(given))


def test_quantizing_the_rows_of_some_experts(rng):
    x, smooth = normal(rng, 4, WIDTH), scales(rng, 2, WIDTH)
    y, steps = xllm.scaled_quantize(
        **dict(x=x, smooth=smooth, token_count=ints([1, 2]), is_gated=True),
        **dict(gather_index=ints([0, 1, 3, 2, 0, 1]), gather_index_start_position=ints([2])),
    )
    assert y.shape == (6, WIDTH)
    assert_int8_rows(y[:3], steps[:3], host(x)[[3, 2, 0]] * host(smooth)[[0, 1, 1]])


def test_quantizing_after_a_gate(rng):
    x, smooth = normal(rng, 3, 2 * WIDTH), scales(rng, WIDTH)
    out = dict(output=codes(rng, 3, 2 * WIDTH)[:, :WIDTH], output_scale=scales(rng, 3))
    xllm.scaled_quantize(x=x, smooth=smooth, act_mode="silu", is_gated=True, **out)
    gate, up = np.split(host(x), 2, 1)
    assert_int8_rows(*out.values(), silu(gate) * up * host(smooth), slack=2**-7)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_matmul(rng, batch):
    a, b = normal(rng, *batch, 3, WIDTH), normal(rng, *batch, 32, WIDTH)
    bias, c = normal(rng, 32), normal(rng, *batch, 3, 32)
    product = host(a) @ host(b).swapaxes(-1, -2)
    y = xllm.matmul(a=a, b=b, bias=bias, c=c, alpha=0.5, beta=2.0)
    assert_close(y, 0.5 * product + 2 * host(c) + host(bias), atol=1e-4)
    assert_close(xllm.matmul(a=a, b=b, bias=bias, c=c), product + host(bias), atol=1e-4)


def test_int8_products(rng):
    a, b, bias, c = codes(rng, 3, 256), codes(rng, 32, 256), normal(rng, 32), normal(rng, 3, 32)
    fields = dict(a=a, b=b, a_scale=scales(rng, 3), bias=bias, output_dtype=torch.bfloat16)
    x, by_row, by_group = (
        host(a) * host(fields["a_scale"])[:, None],
        scales(rng, 32),
        scales(rng, 32, 2),
    )
    y = xllm.scaled_matmul(**fields, b_scale=by_row, act_mode="silu", a_quant_bit_size=8)
    assert_close(y, silu(x @ host(b).T * host(by_row) + host(bias)), atol=1e-4)
    y = xllm.scaled_matmul(**fields, b_scale=by_group, c=c, alpha=0.5, beta=2.0)
    product = x @ (host(b) * host(by_group).repeat(128, 1)).T
    assert_close(y, 0.5 * (product + host(bias)) + 2 * host(c), atol=1e-4)


def test_fp8_products(rng):
    a, b = (normal(rng, rows, 256, dtype=torch.float8_e4m3fn) for rows in (6, 200))
    fields, bias = dict(a=a, b=b, output_dtype=torch.bfloat16), normal(rng, 200)
    of_a, of_b = scales(rng, 1, around=1), scales(rng, 1, around=1)
    y = xllm.fp8_scaled_matmul(
        **fields, a_scale=of_a, b_scale=of_b, bias=bias, input_shape=[2, 3, 256]
    )
    expected = host(a) @ host(b).T * host(of_a) * host(of_b) + host(bias)
    assert_close(y, expected.reshape(2, 3, 200), atol=0.1)  # Hopper's FP8 sums have 14 bits
    of_a, of_b = scales(rng, 6, 2, around=1), scales(rng, 2, 2, around=1)
    y = xllm.scaled_matmul(**fields, a_scale=of_a, b_scale=of_b, a_quant_bit_size=8)
    weight = host(b) * np.kron(host(of_b), np.ones((128, 128)))[:200]
    assert_close(y, host(a) * host(of_a).repeat(128, 1) @ weight.T, atol=0.1)
