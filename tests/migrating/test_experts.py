import numpy as np

import rtkernels as rk
from examples.migrating import w4a8_experts
from tests.reference import quant
from tests.reference.activation import gated_activation
from tests.reference.hadamard import hadamard_transform
from tests.support import assert_close, device, host, normal, rounding_error

TOKENS, EXPERTS, TOP_K, HIDDEN, INNER = 9, 6, 2, 128, 64


def as_int8(x, in_scale):
    return np.clip(np.rint(127 * in_scale * x), -128, 127) / (127 * in_scale)


def test_w4a8_experts(rng):
    """Some choices are of other ranks' experts."""
    x, format = normal(rng, (TOKENS, HIDDEN), "float16"), rk.Format("int4", (1, -1))
    shapes = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    experts = [rk.quantize(normal(rng, shape, "float16", 0.1), format) for shape in shapes]
    ids = np.argsort(rng.random((TOKENS, EXPERTS + 1)))[:, :TOP_K] - 1
    weights = rng.random((TOKENS, TOP_K), "float32")
    in_scales = rng.uniform(0.2, 0.3, (2, EXPERTS)).astype("float32")
    choices = device(weights), device(ids)
    y = w4a8_experts(x, *experts, *choices, tuple(device(in_scales)), 32, 32**-0.5)

    gate_up, down = (quant.dequantize(quant.to_host(w)) for w in experts)
    expected = np.zeros((TOKENS, HIDDEN))
    for token, j in np.argwhere(ids >= 0):
        e = ids[token, j]
        inner = gated_activation(gate_up[e] @ as_int8(host(x)[token], in_scales[0, e]))
        inner = as_int8(hadamard_transform(inner, size=32, scale=32**-0.5), in_scales[1, e])
        expected[token] += weights[token, j] * (down[e] @ inner)
    typical = np.sqrt(np.mean(expected**2, axis=-1, keepdims=True))
    assert_close(y, expected, atol=12 * rounding_error(y.dtype) * typical)
