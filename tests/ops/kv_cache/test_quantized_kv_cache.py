import numpy as np
import pytest

import rtkernels as rk
from tests.quant_support import activations
from tests.reference import kv_cache as reference
from tests.reference import quant
from tests.support import Padded, assert_close, assign, device, fetch, host, normal, poisoned

LAYERS, PAGES, PAGE_SIZE, HEADS = 2, 4, 5, 3

# Along layers, pages, tokens, heads and channels.
BLOCKS = {
    "tensor": (-1, -1, -1, -1, -1),
    "head": (1, -1, -1, 1, -1),
    "channel": (-1, -1, -1, 1, 1),
    "channel with zeros": (1, -1, -1, 1, 1),
    "head with zeros": (-1, -1, -1, 1, -1),
    "channel with fractions": (1, -1, -1, 1, 1),
    "head with fractions": (-1, -1, -1, 1, -1),
    "token": (1, 1, 1, 1, -1),
}


def in_layout(axes, layout):
    return axes if layout == "NHD" else (*axes[:2], axes[3], axes[2], axes[4])


def random_cache(rng, element, scaled_per, head_dim, layout="NHD"):
    """On the host. Its fixed scales are small enough that some values saturate."""
    format = rk.Format(element, in_layout(BLOCKS[scaled_per], layout))
    shape = in_layout((LAYERS, PAGES, PAGE_SIZE, HEADS, head_dim), layout)
    scales = rng.uniform(0.01, 0.05, quant.grid_shape(format, shape)).astype("float32")
    codes = quant.encode(rng.uniform(-100, 100, shape), element)
    codes = codes if element == "int8" else codes.view("uint8")
    zeros = rng.integers(-7, 8, scales.shape, "int8") if "zeros" in scaled_per else None
    if "fractions" in scaled_per:
        zeros = rng.uniform(-7, 7, scales.shape).astype("float32")
    return rk.Quantized(codes, scales * (20 if element == "int4" else 1), format, zeros=zeros)


def written(cache, tokens, slots, **options):
    """The host cache after the write."""
    element, scales = cache.format.element, cache.scales
    if scales.shape[1] == PAGES:
        q = quant.quantize(tokens, rk.Format(element, (1, -1)))
        scales = reference.write_cache(q.scales, scales, slots, **options)

    def of_tokens(array):
        return reference.read_cache(np.broadcast_to(array, cache.shape), slots, **options)

    with np.errstate(divide="ignore", invalid="ignore"):
        steps = tokens / of_tokens(scales)
        if cache.zeros is not None:
            steps = np.rint(steps) if cache.zeros.dtype == "int8" else steps
            steps = steps + of_tokens(cache.zeros)
        codes = quant.encode(steps, element)
    values = reference.write_cache(codes.view(cache.values.dtype), cache.values, slots, **options)
    return rk.Quantized(values, scales, cache.format, zeros=cache.zeros)


@pytest.mark.parametrize(
    ("dtype", "layout", "k_kind", "v_kind"),
    [
        ("bfloat16", "NHD", ("e4m3", "tensor", 128), ("e4m3", "head", 128)),
        ("bfloat16", "HND", ("e4m3", "token", 192), ("e4m3", "token", 128)),
        ("float16", "HND", ("e5m2", "head", 64), ("int8", "token", 64)),
        ("float16", "NHD", ("int8", "channel", 24), ("e5m2", "token", 40)),
        ("float32", "NHD", ("int8", "tensor", 7), ("e4m3", "token", 301)),
        ("bfloat16", "HND", ("int4", "channel with zeros", 128), ("int4", "token", 128)),
        ("float16", "NHD", ("int4", "head with zeros", 6), ("int8", "channel with zeros", 7)),
        ("bfloat16", "NHD", ("int4", "channel with fractions", 128), ("int4", "token", 128)),
        (
            "float16",
            "HND",
            ("int4", "head with fractions", 6),
            ("int8", "channel with fractions", 7),
        ),
    ],
)
def test_write_then_gather(rng, dtype, layout, k_kind, v_kind):
    before = [random_cache(rng, *kind, layout) for kind in (k_kind, v_kind)]
    caches = [quant.to_device(cache) for cache in before]
    k, v = (activations(rng, (9, HEADS, cache.shape[-1]), dtype) for cache in before)
    assign(v[0, 1], 0.0)
    assign(k[-2:], np.nan)
    slots = np.append(rng.permutation(PAGES * PAGE_SIZE)[:7], [-1, PAGES * PAGE_SIZE])
    options = dict(layout=layout, layer=1)

    returned = rk.write_kv_cache(k, v, *caches, device(slots), **options)
    outs = [Padded(tokens.shape, dtype) for tokens in (k, v)]
    rk.gather_kv_cache(*caches, device(slots), out=[out.array for out in outs], **options)

    for side, tokens in enumerate((k, v)):
        assert returned[side] is caches[side]
        expected = written(before[side], host(tokens).astype("float32"), slots, **options)
        np.testing.assert_array_equal(fetch(caches[side].values), expected.values)
        np.testing.assert_array_equal(fetch(caches[side].scales), expected.scales)
        values = reference.read_cache(quant.dequantize(expected), slots, **options)
        assert_close(outs[side].array, values)
        outs[side].assert_padding_untouched()


def test_paged_attention_sees_what_gather_gives(rng):
    shape, lengths = (6, 16, 2, 64), device([20, 33], "int32")
    caches = [
        rk.Quantized(poisoned(shape, "uint8"), poisoned(shape[:-1], "float32"), rk.FP8_ROW)
        for _ in "kv"
    ]
    table, starts = device([[4, 1, -1], [0, 5, 2]], "int32"), device([0, 20, 53], "int32")
    tokens = rk.token_positions(lengths, cu_seqlens_q=starts, num_tokens=53)
    slots = rk.kv_slots(table, *tokens, page_size=16)
    q, k, v = (normal(rng, (count, 2, 64), "float16") for count in (2, 53, 53))
    rk.write_kv_cache(k, v, *caches, slots)

    keys, values = map(host, rk.gather_kv_cache(*caches, slots, dtype="float32"))
    np.testing.assert_allclose(keys, host(k), rtol=2**-4, atol=1e-4)
    result = rk.paged_attention(q, *caches, table, lengths)
    for request, own in enumerate([slice(0, 20), slice(20, 53)]):
        weights = np.exp(np.einsum("hd,khd->hk", host(q)[request], keys[own]) / 8)
        expected = np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), values[own])
        assert_close(result[request], expected, atol=5e-3)


def cache(element="e4m3", block=-1, scale_dtype="float32", **fields):
    format, shape = rk.Format(element, block, scale_dtype), (PAGES, PAGE_SIZE, HEADS, 8)
    values = poisoned(shape, "int8" if element == "int8" else "uint8")
    return rk.Quantized(
        values, poisoned(quant.grid_shape(format, shape), scale_dtype), format, **fields
    )


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: poisoned((PAGES, PAGE_SIZE, HEADS, 8), "float16"), TypeError, "only one of"),
        (lambda: cache("int2"), TypeError, "v_cache has int2 codes"),
        (lambda: cache(scale_dtype="float16"), TypeError, "v_cache.scales has dtype float16"),
        (lambda: cache(global_scale=2.0), ValueError, "v_cache has a global_scale"),
        (lambda: cache(block=(1, -1, 1, -1)), ValueError, "v_cache has blocks of"),
        (lambda: cache(block=(-1, -1)), ValueError, "v_cache has blocks of"),
        (
            lambda: cache("int8", (1, -1), zeros=poisoned((PAGES, PAGE_SIZE, HEADS), "int8")),
            ValueError,
            "v_cache has zeros for each token",
        ),
        (
            lambda: cache("int8", zeros=poisoned((1,), "float16")),
            TypeError,
            "v_cache.zeros has dtype float16; expected int8 or float32",
        ),
        (lambda: cache(block=(1, 4)), ValueError, "v_cache has blocks of"),
    ],
)
def test_wrong_caches_are_named(wrong, error, message):
    k, slots = poisoned((1, HEADS, 8), "float16"), device([0])
    with pytest.raises(error, match=message):
        rk.write_kv_cache(k, k, cache(), wrong(), slots)
    with pytest.raises(error, match=message):
        rk.gather_kv_cache(cache(), wrong(), slots, dtype="float16")


def test_gather_needs_a_dtype_that_fits():
    plain, slots = poisoned((PAGES, PAGE_SIZE, HEADS, 8), "float16"), device([0])
    with pytest.raises(TypeError, match="dtype is None; expected float16, bfloat16 or float32"):
        rk.gather_kv_cache(cache(), cache(), slots)
    with pytest.raises(TypeError, match=r"dtype is float32; expected float16$"):
        rk.gather_kv_cache(plain, plain, slots, dtype="float32")
