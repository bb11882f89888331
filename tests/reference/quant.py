"""Quantization in NumPy. A `Quantized` here holds host arrays; `to_device` and `to_host` move it.

Dequantizing is in float64. Quantizing divides in float32, which is part of its definition.
"""

import dataclasses

import ml_dtypes
import numpy as np

import rtkernels as rk
from tests.support import device, fetch

CODE_DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "int8": np.int8,
    "int4": ml_dtypes.int4,
    "int2": ml_dtypes.int2,
}


def code_info(element):
    return (ml_dtypes.iinfo if "int" in element else ml_dtypes.finfo)(CODE_DTYPES[element])


def encode(x, element):
    """Rounds to nearest even, saturating, and packs along the last axis."""
    info, dtype = code_info(element), CODE_DTYPES[element]
    x = np.clip(x, float(info.min), float(info.max))
    x = x if element in ("e4m3", "e5m2") else np.nan_to_num(x)
    codes = (np.rint(x).astype(np.int8) if "int" in element else x).astype(dtype)
    if info.bits == 8:
        return codes
    fields = codes.view(np.uint8) & (2**info.bits - 1)
    shifts = np.arange(0, 8, info.bits)
    return sum(fields[..., i :: len(shifts)] << shift for i, shift in enumerate(shifts)).astype(
        "u1"
    )


def decode(values, element):
    bits = code_info(element).bits
    fields = values.view(np.uint8)[..., None] >> np.arange(0, 8, bits, np.uint8) & (2**bits - 1)
    fields = fields.reshape(*values.shape[:-1], values.shape[-1] * 8 // bits)
    with np.errstate(invalid="ignore"):
        return fields.view(CODE_DTYPES[element]).astype(np.float64)


def block_sizes(format, shape):
    block = (-1,) * len(shape) if format.block == -1 else format.block
    block = (1,) * (len(shape) - len(block)) + block
    return [max(size, 1) if b == -1 else b for size, b in zip(shape, block, strict=True)]


def grid_shape(format, shape):
    return [-(-n // size) for n, size in zip(shape, block_sizes(format, shape), strict=True)]


def per_block(ufunc, x, format):
    for axis, size in enumerate(block_sizes(format, x.shape)):
        x = ufunc.reduceat(x, np.arange(0, x.shape[axis], size), axis)
    return x


def per_element(blocks, format, shape):
    indices = [np.arange(n) // b for n, b in zip(shape, block_sizes(format, shape), strict=True)]
    return np.reshape(blocks, grid_shape(format, shape))[np.ix_(*indices)]


def arrange_scales(scales, layout):
    """Plain `[..., rows, columns]` scales in another layout, padded with zero bits."""
    if layout == "plain":
        return scales
    *leading, rows, columns = scales.shape
    row_multiple = {"swizzled_128x4": 128, "swizzled_8x4": 8}.get(layout, 4)
    rows += -rows % row_multiple
    columns += 0 if layout == "transposed" else -columns % 4
    padded = np.zeros((*leading, rows, columns), scales.dtype)
    padded[..., : scales.shape[-2], : scales.shape[-1]] = scales
    if layout == "transposed":
        return padded.swapaxes(-1, -2).copy()
    if layout == "transposed_x4":
        return padded.reshape(*leading, rows, -1, 4).swapaxes(-2, -3).copy()
    if layout == "swizzled_8x4":
        return padded.reshape(-1, 8, columns // 4, 4).swapaxes(1, 2).reshape(padded.shape)
    return padded.reshape(-1, 4, 32, columns // 4, 4).swapaxes(1, 3).reshape(padded.shape)


def plain_scales(q):
    """The scales of `q` in float64, with one axis per axis of its values."""
    grid = grid_shape(q.format, q.shape)
    numbers = np.arange(1, np.prod(grid) + 1).reshape(grid)
    places = arrange_scales(numbers, q.format.scale_layout).ravel()
    scales = np.zeros(numbers.size + 1)
    scales[places] = np.asarray(q.scales).view(q.format.scale_dtype).astype(np.float64).ravel()
    return scales[1:].reshape(grid)


def _per_matrix(global_scale, ndim):
    scale = np.asarray(1.0 if global_scale is None else global_scale, np.float32)
    return scale.reshape(() if scale.size == 1 else (*scale.shape, 1, 1)[:ndim])


def dequantize(q):
    zeros = 0 if q.zeros is None else per_element(q.zeros, q.format, q.shape)
    scales = per_element(plain_scales(q), q.format, q.shape)
    codes = decode(q.values, q.format.element)
    return (codes - zeros) * scales * _per_matrix(q.global_scale, len(q.shape))


def round_scales(scales, dtype):
    """Scales stay positive and finite, and powers of two round up."""
    info = ml_dtypes.finfo(dtype)
    least, most = max(float(info.smallest_subnormal), 2.0**-126), min(float(info.max), 2.0**126)
    scales = np.clip(scales, np.float32(least), np.float32(most))
    if dtype == "float8_e8m0fnu":
        scales = np.exp2(np.ceil(np.log2(scales, dtype=np.float64)))
    return np.asarray(scales).astype(dtype)


@np.errstate(over="ignore", invalid="ignore")
def quantize(x, format, *, scale=None, zeros=None, min_abs=0, max_abs=np.inf):
    x, info = np.asarray(x, np.float32), code_info(format.element)
    smallest, largest = np.float32(info.min), np.float32(info.max)
    high = np.fmin(np.fmax(per_block(np.fmax, x, format), np.float32(min_abs)), np.float32(max_abs))
    low = np.fmax(np.fmin(per_block(np.fmin, x, format), 0), np.float32(-max_abs))
    steps = largest - smallest if format.zero_point else largest
    spans = high - low if format.zero_point else np.maximum(high, -low)

    global_scale = None
    if format.scale_dtype == "float8_e4m3fn":
        whole_span = high.max() - low.min() if format.zero_point else spans.max()
        found = round_scales(whole_span / (steps * 448), "float32")
        global_scale, scale = np.asarray(found if scale is None else scale, np.float32), None
    outer = _per_matrix(global_scale, x.ndim)
    if scale is None:
        scales = round_scales(spans / steps / outer, format.scale_dtype)
    else:
        given = np.reshape(scale, spans.shape if np.size(scale) > 1 else ()).astype(np.float32)
        scales = round_scales(np.broadcast_to(given, spans.shape), format.scale_dtype)
    divisors = round_scales(scales.astype(np.float32) * outer, "float32")

    codes = x / per_element(divisors, format, x.shape)
    if format.zero_point:
        if zeros is None:
            zeros = np.clip(smallest - np.rint(low / divisors), smallest, largest).astype("i1")
        zeros = np.reshape(zeros, spans.shape)
        codes = np.rint(codes) if zeros.dtype == np.int8 else codes
        codes = codes + per_element(zeros, format, x.shape)
    values, scales = encode(codes, format.element), arrange_scales(scales, format.scale_layout)
    return rk.Quantized(values, scales, format, zeros=zeros, global_scale=global_scale)


def _map_arrays(function, q):
    arrays = {name: getattr(q, name) for name in ("values", "scales", "zeros", "global_scale")}
    return dataclasses.replace(
        q, **{n: function(a) for n, a in arrays.items() if hasattr(a, "shape")}
    )


def to_device(q):
    return _map_arrays(device, q)


def to_host(q):
    return _map_arrays(fetch, q)
