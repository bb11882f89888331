"""FastDeploy's W4A8 experts, which `rtkernels.compat.fastdeploy_ops` refuses, to copy.

See docs/migrating.md.
"""

from typing import Any

import rtkernels as rk

Array = Any


def quantize_by_expert(x: Array, in_scale: Array, offsets: Array, rows: Array = None) -> Array:
    """`round(127 * in_scale[expert] * x)`."""
    return rk.quantize(x, rk.INT8_ROW, scale=1 / (127 * in_scale), offsets=offsets, rows=rows)


def w4a8_experts(
    x: Array,
    gate_up: rk.Quantized,
    down: rk.Quantized,
    weights: Array,
    ids: Array,
    in_scales: tuple[Array, Array],
    hadamard_size: int,
    hadamard_scale: float,
) -> Array:
    """The experts are the checkpoint's int4 codes. Their scales leave out those of their inputs."""
    order = rk.moe_sort(ids, num_experts=gate_up.shape[0])
    rows = quantize_by_expert(x, in_scales[0], order.offsets, order.tokens)
    inner = rk.grouped_linear(rows, gate_up, order.offsets, activation="silu", gated=True)
    inner = rk.hadamard_transform(inner, size=hadamard_size, scale=hadamard_scale)
    rows = quantize_by_expert(inner, in_scales[1], order.offsets)
    return rk.moe_combine(rk.grouped_linear(rows, down, order.offsets), weights, order.rows)
