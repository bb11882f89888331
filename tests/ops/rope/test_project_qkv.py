import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.recording import record
from tests.ops.kv_cache.test_quantized_kv_cache import HEADS, PAGE_SIZE, PAGES, random_cache
from tests.ops.rope.test_rope import frequencies, table
from tests.quant_support import assert_identical
from tests.reference import kv_cache, linear, norm, quant, rope
from tests.support import (
    Padded,
    assert_close,
    assert_same_bits,
    device,
    host,
    normal,
    poisoned,
    rounding_error,
)

DEPTH = 256


def kernels(*args, **options):
    return [kernel.name for _, kernel in record(rk.project_qkv, args, options)]


@pytest.mark.parametrize(
    ("dtype", "format", "tokens", "head_dim", "rotary_dim", "interleaved"),
    [
        ("bfloat16", None, 5, 64, 64, False),
        ("bfloat16", rk.LOSSLESS, 1, 64, 32, False),
        ("float16", rk.INT4_GROUP, 1, 40, 16, True),
        ("bfloat16", rk.FP8_BLOCK, 13, 80, 20, False),
    ],
)
def test_matches_reference(rng, dtype, format, tokens, head_dim, rotary_dim, interleaved):
    x, norm_weight = normal(rng, (tokens, DEPTH), dtype), normal(rng, DEPTH, dtype)
    weight = normal(rng, (7 * head_dim, DEPTH), dtype, scale=DEPTH**-0.5)
    bias, weight_values = normal(rng, 7 * head_dim, "float32"), host(weight)
    if format:
        weight = rk.quantize(weight, format)
    if format not in (None, rk.LOSSLESS):
        weight_values = quant.dequantize(quant.to_host(weight))
    caches = [poisoned((tokens, 3, 2, head_dim), dtype) for _ in "kv"]
    positions, slots = rng.integers(50, size=tokens), rng.permutation(3 * tokens)[:tokens]
    slots[1:3] = [-1, 3 * tokens][: tokens - 1]
    before, out = host(caches[0]), Padded((tokens, 3, head_dim), dtype)
    rotation = dict(magnitude=1.25, interleaved=interleaved)
    options = dict(rotation, bias=bias, norm_weight=norm_weight, cos_sin=table(rotary_dim))
    arguments = x, weight, device(positions), *caches, device(slots)

    q, k_cache, v_cache = rk.project_qkv(*arguments, **options, out=out.array)

    assert kernels(*arguments, **options, out=out.array)[-1] == "project_qkv"
    assert (q is out.array, k_cache is caches[0], v_cache is caches[1]) == (True, True, True)
    out.assert_padding_untouched()
    product = linear.linear(norm.rmsnorm(host(x), host(norm_weight)), weight_values) + host(bias)
    heads = np.split(product.reshape(tokens, 7, head_dim), [3, 5], axis=1)
    rows, atol = host(table(rotary_dim))[positions], 12 * rounding_error(dtype)
    assert_close(q, rope.rope(heads[0], rows, **rotation), atol=atol)
    keys = rope.rope(heads[1], rows, **rotation)
    assert_close(k_cache, kv_cache.write_cache(keys, before, slots), atol=atol)
    assert_close(v_cache, kv_cache.write_cache(heads[2], before, slots), atol=atol)


@pytest.mark.parametrize(
    ("tokens", "layout", "k_kind", "v_kind", "has_norm", "last_kernel"),
    [
        (9, "HND", ("e4m3", "tensor"), ("int4", "channel with zeros"), False, "project_qkv"),
        (9, "NHD", ("e4m3", "head"), ("int8", "token"), False, "qk_norm_rope"),
        (9, "NHD", ("e4m3", "head"), ("e4m3", "head"), True, "qk_norm_rope"),
        (40, "NHD", ("e4m3", "head"), ("e4m3", "head"), True, "qk_norm_rope"),
    ],
)
def test_it_has_the_bits_of_its_two_ops(rng, tokens, layout, k_kind, v_kind, has_norm, last_kernel):
    before = [random_cache(rng, *kind, 64, layout) for kind in (k_kind, v_kind)]
    x = rk.quantize(normal(rng, (tokens, DEPTH), "bfloat16"), rk.FP8_ROW)
    weight = rk.quantize(normal(rng, (3 * HEADS * 64, DEPTH), "bfloat16", scale=0.1), rk.FP8_ROW)
    slots = np.append(rng.permutation(PAGES * PAGE_SIZE)[:8], [-1] * (tokens - 8))
    positions, slots = device(rng.integers(131072, size=(3, tokens))), device(slots)
    options = dict(layout=layout, layer=device(1), inv_freq=device(frequencies(64)))
    options.update(sections=(10, 11, 11), k_weight=normal(rng, 64, "float16") if has_norm else None)
    arguments = x, weight, positions, *map(quant.to_device, before), slots

    q, *caches = rk.project_qkv(*arguments, out_dtype="float16", **options)

    assert kernels(*arguments, **options)[-1] == last_kernel
    heads = rk.linear(x, weight, out_dtype="float16").reshape(tokens, -1, 64)
    separate = rk.qk_norm_rope(heads, positions, *map(quant.to_device, before), slots, **options)
    assert_same_bits(q, separate[0])
    for cache, expected in zip(caches, separate[1:], strict=True):
        assert_identical(cache, quant.to_host(expected))


@pytest.mark.parametrize(("format", "tokens"), [(None, 3), (rk.FP8_ROW, 1)])
def test_layer_picks_among_stacked_weights_too(rng, format, tokens):
    x, bias = normal(rng, (tokens, 1024), "float16"), normal(rng, (3, 256), "float16")
    weight = normal(rng, (3, 256, 1024), "float16", scale=1 / 32)
    stacked, own = (rk.quantize(w, format) if format else w for w in (weight, weight[2]))
    slots, options = device(np.arange(tokens)), dict(cos_sin=table(64), layer=device(2))

    def results(weight, bias):
        caches = [poisoned((3, 1, 4, 1, 64), "float16") for _ in "kv"]
        return rk.project_qkv(x, weight, slots, *caches, slots, bias=bias, **options)

    for result, expected in zip(results(stacked, bias), results(own, bias[2]), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90a"])
@pytest.mark.parametrize(("hidden", "head_dim"), [(4096, 128), (2048, 64)])
def test_a_llama_decode_step_takes_one_kernel(target, hidden, head_dim):
    x, weight = rk.Spec((1, hidden), "bfloat16"), rk.Spec((48 * head_dim, hidden), "bfloat16")
    one, pool = rk.Spec((1,), "int32"), rk.Spec((64, 16, 8, head_dim), "bfloat16")
    options = dict(norm_weight=rk.Spec((hidden,), "bfloat16"))
    options.update(inv_freq=rk.Spec((head_dim // 2,), "float32"))
    call = rk.project_qkv, (x, weight, one, pool, pool, one), options
    assert len(record(*call, device=TYPICAL_DEVICES[target])) == 1


@pytest.mark.parametrize(
    ("x_shape", "rows", "message"),
    [
        ((2, 16), 100, r"weight has 100 rows; expected \(heads \+ 2 x 2\) x 8"),
        ((2, 16), 24, "weight has 24 rows"),
        ((1, 2, 16), 48, r"x has shape \[1, 2, 16\]; expected \[tokens, in_features\]"),
    ],
)
def test_wrong_shapes_are_refused_by_name(rng, x_shape, rows, message):
    x, weight = normal(rng, x_shape, "float16"), normal(rng, (rows, 16), "float16")
    caches, indices = [poisoned((1, 2, 2, 8), "float16") for _ in "kv"], device(np.arange(2))
    with pytest.raises(ValueError, match=message):
        rk.project_qkv(x, weight, indices, *caches, indices, cos_sin=table(8))


@pytest.mark.parametrize(("tokens", "depth"), [(0, 16), (2, 0)])
def test_empty_inputs(rng, tokens, depth):
    x, weight = normal(rng, (tokens, depth), "float16"), normal(rng, (48, depth), "float16")
    caches, indices = [poisoned((1, 2, 2, 8), "float16") for _ in "kv"], device(np.arange(tokens))
    expected = kv_cache.write_cache(np.zeros((tokens, 2, 8)), host(caches[0]), np.arange(tokens))
    q, *caches = rk.project_qkv(x, weight, indices, *caches, indices, cos_sin=table(8))
    assert_close(q, np.zeros((tokens, 2, 8)))
    for cache in caches:
        assert_close(cache, expected)


@pytest.mark.hopper
def test_the_gemv_has_the_bits_of_its_two_ops(rng):
    before = [random_cache(rng, *kind, 64, "NHD") for kind in [("e4m3", "head")] * 2]
    x, rows = normal(rng, (1, 1088), "bfloat16"), 3 * HEADS * 64
    weight = rk.quantize(normal(rng, (rows, 1088), "bfloat16"), rk.FP8_ROW)
    product = dict(bias=normal(rng, rows, "bfloat16"), norm_weight=x[0])
    position, slot = device([77]), device([5])
    options = dict(inv_freq=device(frequencies(32)), layer=1)
    arguments = x, weight, position, *map(quant.to_device, before), slot

    q, *caches = rk.project_qkv(*arguments, **product, **options)

    assert kernels(*arguments, **product, **options) == ["gemv_qkv"]
    heads = rk.linear(x, weight, **product).reshape(1, -1, 64)
    separate = rk.qk_norm_rope(heads, position, *map(quant.to_device, before), slot, **options)
    assert_same_bits(q, separate[0])
    for cache, expected in zip(caches, separate[1:], strict=True):
        assert_identical(cache, quant.to_host(expected))
