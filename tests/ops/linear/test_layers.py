"""`layer=` gives the bits of a call on that layer's weights alone, which other tests check."""

import dataclasses

import numpy as np
import pytest

import rtkernels as rk
from tests.support import assert_same_bits, device, fetch, normal

LAYERS = 3


def layer_of(weight, layer):
    if not isinstance(weight, rk.Quantized):
        return weight[layer]
    return dataclasses.replace(weight, values=weight.values[layer], scales=weight.scales[layer])


@pytest.mark.parametrize(
    ("shape", "format"),
    [((1, 16, 8192), None), ((70, 144, 128), None), ((3, 64, 256), rk.INT4_GROUP)],
    ids=["split", "tiled", "prepared"],
)
def test_a_layer_of_a_stack(rng, shape, format):
    tokens, features, depth = shape
    x, bias = normal(rng, (tokens, depth), "bfloat16"), normal(rng, (LAYERS, features), "bfloat16")
    stack = normal(rng, (LAYERS, features, depth), "bfloat16")
    stack = rk.prepare_weight(rk.quantize(stack, format)) if format else stack
    on_device = [
        device(np.array(n, dtype)) for n, dtype in [(1, "int32"), (-1, "int32"), ([2**32], "int64")]
    ]
    for given, layer in zip([2, *on_device], [2, 1, 0, 2], strict=True):
        y = rk.linear(x, stack, bias=bias, layer=given, constant_weight=True)
        assert_same_bits(y, rk.linear(x, layer_of(stack, layer), bias=bias[layer]))


def test_a_lossless_stack_with_a_norm_and_a_gate(rng):
    x, norm_weight = normal(rng, (2, 256), "bfloat16"), normal(rng, 256, "bfloat16")
    stack = normal(rng, (LAYERS, 64, 256), "bfloat16")
    options = dict(activation="silu", gated=True, norm_weight=norm_weight)
    y = rk.linear(x, rk.quantize(stack, rk.LOSSLESS), layer=device(np.array(2)), **options)
    assert_same_bits(y, rk.linear(x, stack[2], **options))


@pytest.mark.parametrize(
    ("tokens", "format"),
    [(1, None), (40, None), (9, rk.INT8_ROW), (9, rk.INT4_GROUP), (40, rk.LOSSLESS)],
)
def test_a_layer_of_experts(rng, tokens, format):
    stacks = [normal(rng, (LAYERS, 4, rows, 64), "bfloat16") for rows in (128, 64)]
    stacks = [rk.prepare_weight(rk.quantize(w, format)) if format else w for w in stacks]
    x, bias = normal(rng, (tokens, 64), "bfloat16"), normal(rng, (LAYERS, 4, 64), "bfloat16")
    ids = device(rng.integers(-1, 5, (tokens, 2)))
    y = rk.fused_moe(x, *stacks, None, ids, down_bias=bias, layer=device(np.array(1)))
    own = [layer_of(stack, 1) for stack in stacks]
    assert_same_bits(y, rk.fused_moe(x, *own, None, ids, down_bias=bias[1]))
    assert fetch(y).any()


def test_bad_layers(rng):
    x, stack = normal(rng, (1, 64), "bfloat16"), normal(rng, (2, 4, 64, 64), "bfloat16")
    with pytest.raises(ValueError, match="layer is 4; weight has the layers 0 to 3"):
        rk.linear(x, stack[0], layer=4)
    with pytest.raises(ValueError, match=r"expected \[layers, out_features, 64\]"):
        rk.linear(x, stack[0, 0], layer=0)
    with pytest.raises(ValueError, match="weight has no layers"):
        rk.linear(x, stack[0, :0], layer=device(np.array(0)))
    with pytest.raises(ValueError, match="axes of layers and of experts that do not merge"):
        rk.fused_moe(x, stack[:, :3], stack[:, :3], None, device([[0]]), gated=False, layer=0)
