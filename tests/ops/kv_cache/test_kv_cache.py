import numpy as np
import pytest

import rtkernels as rk
from tests.reference import kv_cache as reference
from tests.support import (
    FLOATS,
    Padded,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    normal,
    poisoned,
)

PAGES, PAGE_SIZE, HEADS = 6, 5, 3


def cache_shape(head_dim, layout="NHD"):
    page = (PAGE_SIZE, HEADS) if layout == "NHD" else (HEADS, PAGE_SIZE)
    return PAGES, *page, head_dim


def write_and_compare(k, v, k_cache, v_cache, slots, *, layout="NHD", layer=None):
    options = dict(layout=layout, layer=None if layer is None else int(layer))
    expected = [
        reference.write_cache(fetch(tokens), fetch(cache), fetch(slots), **options)
        for tokens, cache in [(k, k_cache), (v, v_cache)]
    ]
    returned = rk.write_kv_cache(k, v, k_cache, v_cache, slots, layout=layout, layer=layer)
    assert returned[0] is k_cache
    assert returned[1] is v_cache
    assert_same_bits(k_cache, device(expected[0]))
    assert_same_bits(v_cache, device(expected[1]))
    gathered = rk.gather_kv_cache(k_cache, v_cache, slots, layout=layout, layer=layer)
    for tokens, cache in zip(gathered, expected, strict=True):
        assert_same_bits(tokens, device(reference.read_cache(cache, fetch(slots), **options)))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(
    ("dtype", "k_dim", "v_dim"),
    [*((dtype, 64, 64) for dtype in FLOATS), ("bfloat16", 576, 512), ("float16", 3, 7)],
)
def test_matches_reference(rng, dtype, k_dim, v_dim, layout):
    k, v = (normal(rng, (11, HEADS, dim), dtype) for dim in (k_dim, v_dim))
    caches = [normal(rng, cache_shape(dim, layout), dtype) for dim in (k_dim, v_dim)]
    slots = device(rng.permutation(PAGES * PAGE_SIZE)[:11], "int32")
    write_and_compare(k, v, *caches, slots, layout=layout)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("layer", [lambda: 0, lambda: 2, lambda: device(1, "int32")])
def test_layer_of_a_pool_that_holds_keys_and_values(rng, layout, layer):
    qkv = normal(rng, (4, 4 * HEADS, 64), "float16")
    pool = normal(rng, (3, 2, *cache_shape(64, layout)), "float16")
    k, v, slots = qkv[:, -2 * HEADS : -HEADS], qkv[:, -HEADS:], device([29, 0, 7, 11], "int64")
    write_and_compare(k, v, pool[:, 0], pool[:, 1], slots, layout=layout, layer=layer())


@pytest.mark.parametrize("shift", [0, 1])
def test_padding_and_slots_past_the_end_write_nothing(rng, shift):
    k = assign(poisoned((5, HEADS, 64), "float16"), np.nan)
    assign(k[0], rng.standard_normal((HEADS, 64)))
    caches = [Padded(cache_shape(64), "float16", shift=shift) for _ in "kv"]
    slots = device([7, -1, -1, PAGES * PAGE_SIZE, 2**32 + 3], "int64")
    write_and_compare(k, k, *(assign(cache.array, 0.0) for cache in caches), slots)
    for cache in caches:
        cache.assert_padding_untouched()


@pytest.mark.parametrize("layer", [-1, 2])
def test_device_layer_out_of_range_writes_nothing(rng, layer):
    k, pool = normal(rng, (1, HEADS, 64), "float16"), poisoned((2, 4, *cache_shape(64)), "float16")
    rk.write_kv_cache(k, k, pool[0, 1:3], pool[1, 1:3], device([3]), layer=device(layer))
    assert np.isnan(host(pool)).all()


def test_pages_beyond_32_bit_offsets(rng):
    k, v = normal(rng, (1, 1, 64), "float16"), normal(rng, (1, 1, 64), "float16")
    with huge((2**21 + 1, 2, 16, 1, 64), "float16") as pool:
        rk.write_kv_cache(k, v, pool[:, 0], pool[:, 1], device([2**21 * 16 + 5], "int32"))
        assert_same_bits(pool[-1, 0, 5], k[0])
        assert_same_bits(pool[-1, 1, 5], v[0])
        assert_same_bits(rk.gather_kv_cache(pool[:, 0], pool[:, 1], device([2**21 * 16 + 5]))[1], v)


def test_too_many_slots_are_refused():
    k, pool = rk.Spec((1, 1, 8), "float16"), rk.Spec((2**27, 16, 1, 8), "float16")
    with pytest.raises(ValueError, match="k_cache has 2147483648 slots; the limit is 2147483647"):
        rk.precompile(rk.write_kv_cache, k, k, pool, pool, rk.Spec((1,), "int32"))


def test_no_tokens(rng):
    k = poisoned((0, HEADS, 64), "float16")
    write_and_compare(k, k, *normal(rng, (2, *cache_shape(64)), "float16"), device([], "int32"))


def zeros(*shape, dtype="float16"):
    return device(np.zeros(shape), dtype)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"k": zeros(2, 24)}, ValueError, r"k has shape \[2, 24\]"),
        (lambda: {"v": zeros(3, HEADS, 8)}, ValueError, r"v has shape .*expected \[2, 3, 8\]"),
        (lambda: {"k": zeros(2, HEADS, 8, dtype="float32")}, TypeError, "k_cache has dtype"),
        (lambda: {"v_cache": zeros(7, 5, 3, 8)}, ValueError, r"v_cache .*\[6, 5, 3, head_dim\]"),
        (lambda: {"slots": zeros(2)}, TypeError, "slots has dtype float16"),
        (lambda: {"slots": device([1])}, ValueError, r"slots has shape \[1\]; expected \[2\]"),
        (lambda: {"layout": "HND"}, ValueError, r"k_cache .*expected \[pages, 3, page_size, 8\]"),
        (lambda: {"layout": "nhd"}, ValueError, "layout is 'nhd'; expected 'NHD' or 'HND'"),
        (lambda: {"layer": 0}, ValueError, r"k_cache .*expected \[layers, pages"),
        (lambda: {"k_cache": zeros(2, 6, 5, 3, 8), "layer": 2}, ValueError, "layer is 2"),
        (lambda: {"k_cache": zeros(2, 6, 5, 3, 8), "layer": device([0, 1])}, ValueError, "layer"),
    ],
)
def test_wrong_arguments_are_named_and_change_nothing(wrong, error, message):
    k, pool = poisoned((2, HEADS, 8), "float16"), zeros(2, *cache_shape(8))
    right = dict(k=k, v=k, k_cache=pool[0], v_cache=pool[1], slots=device([0, 1]))
    with pytest.raises(error, match=message):
        rk.write_kv_cache(**{**right, **wrong()})
    assert not host(pool).any()
