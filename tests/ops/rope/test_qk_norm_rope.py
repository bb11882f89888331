import numpy as np
import pytest

import rtkernels as rk
from tests.ops.kv_cache.test_quantized_kv_cache import HEADS, PAGE_SIZE, PAGES, random_cache
from tests.ops.rope.test_rope import ATOL, frequencies, table
from tests.quant_support import assert_identical
from tests.reference import kv_cache, norm, quant, rope
from tests.support import (
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    normal,
    ones,
    poisoned,
)


def expected_heads(x, weight, cos_sin, *, weight_offset=0.0, **rotation):
    if weight is not None:
        x = norm.rmsnorm(x, host(weight), weight_offset=weight_offset)
    return rope.rope(x, cos_sin, **rotation)


@pytest.mark.parametrize(
    ("dtype", "tokens", "head_dim", "rotary_dim", "interleaved", "normalized"),
    [
        ("bfloat16", 9, 128, 128, False, "qk"),
        ("bfloat16", 801, 64, 64, False, "qk"),
        ("float16", 9, 128, 128, True, ""),
        ("bfloat16", 9, 256, 64, False, "qk"),
        ("float16", 9, 80, 20, True, "k"),
        ("float32", 3, 7, 6, False, "q"),
        ("float32", 3, 520, 392, False, "qk"),
    ],
)
def test_matches_reference(rng, dtype, tokens, head_dim, rotary_dim, interleaved, normalized):
    qkv, cos_sin = normal(rng, (tokens, 16, head_dim), dtype, scale=3), table(rotary_dim)
    weights = [normal(rng, head_dim, dtype) if side in normalized else None for side in "qk"]
    caches = [poisoned((tokens, 3, 4, head_dim), dtype) for _ in "kv"]
    positions, slots = rng.integers(50, size=tokens), rng.permutation(3 * tokens)[:tokens]
    slots[-2:] = -1, 3 * tokens
    options = dict(magnitude=1.25, interleaved=interleaved, weight_offset=float(bool(normalized)))
    before = host(caches[0])

    q, k_cache, v_cache = rk.qk_norm_rope(
        *(qkv, device(positions), *caches, device(slots)),
        **dict(options, q_weight=weights[0], k_weight=weights[1], cos_sin=cos_sin),
    )

    assert k_cache is caches[0]
    assert v_cache is caches[1]
    x, rows = np.split(host(qkv), [8, 12], axis=1), host(cos_sin)[positions]
    assert_close(q, expected_heads(x[0], weights[0], rows, **options), atol=ATOL)
    keys = expected_heads(x[1], weights[1], rows, **options)
    assert_close(k_cache, kv_cache.write_cache(keys, before, slots), atol=ATOL)
    assert_close(v_cache, kv_cache.write_cache(x[2], before, slots), rtol=0.0)


@pytest.mark.parametrize(
    ("layout", "head_dim", "k_kind", "v_kind"),
    [
        ("NHD", 128, ("e4m3", "tensor"), ("e4m3", "head")),
        ("HND", 96, ("int8", "token"), ("e5m2", "token")),
        ("NHD", 72, ("int8", "channel"), ("e4m3", "token")),
        ("NHD", 70, ("int4", "token"), ("int4", "token")),
        ("HND", 128, ("int4", "channel with zeros"), ("int4", "token")),
        ("HND", 128, ("int4", "channel with fractions"), ("int4", "token")),
    ],
)
def test_quantized_caches_get_the_codes_of_write_kv_cache(rng, layout, head_dim, k_kind, v_kind):
    before = [random_cache(rng, *kind, head_dim, layout) for kind in (k_kind, v_kind)]
    qkv, weight = (
        normal(rng, (9, 3 * HEADS, head_dim), "bfloat16"),
        normal(rng, head_dim, "float32"),
    )
    slots = device(np.append(rng.permutation(PAGES * PAGE_SIZE)[:8], -1))
    k, options = poisoned((9, HEADS, head_dim), "bfloat16"), dict(layout=layout, layer=device(1))
    _, *caches = rk.qk_norm_rope(
        *(qkv, device(np.arange(9)), *map(quant.to_device, before), slots),
        **dict(options, k_weight=weight, cos_sin=table(64), out=(None, k)),
    )
    keys = expected_heads(host(qkv)[:, HEADS:-HEADS], weight, host(table(64))[:9])
    assert_close(k, keys, atol=ATOL)
    separate = rk.write_kv_cache(
        k, qkv[:, -HEADS:], *map(quant.to_device, before), slots, **options
    )
    for cache, expected in zip(caches, separate, strict=True):
        assert_identical(cache, quant.to_host(expected))


def test_heads_whose_squares_leave_the_range_of_float32(rng):
    sizes = np.array([1e30, 1, 1e-30, 1, 1e22, 1])[:, None]
    qkv = device(rng.standard_normal((5, 6, 128)) * sizes, "bfloat16")
    weight = ones(128, dtype="bfloat16")
    options = dict(kv_heads=1, q_weight=weight, k_weight=weight, cos_sin=table(128), eps=0.0)
    q, k, _ = rk.qk_norm_rope(qkv, device(np.arange(5)), **options)
    expected = rope.rope(norm.rmsnorm(host(qkv), eps=0.0), host(table(128))[:5])
    assert_close(q, expected[:, :4], atol=ATOL)
    assert_close(k, expected[:, 4:5], atol=ATOL)


def test_without_caches_it_splits_and_takes_sections_at_far_positions(rng):
    qkv, weight = normal(rng, (5, 7, 128), "bfloat16"), normal(rng, 128, "bfloat16")
    positions, sections = rng.integers(131072, size=(3, 5)), (11, 11, 10)
    angles = dict(inv_freq=device(frequencies(64)), sections=sections, interleaved_sections=True)
    q, k, v = rk.qk_norm_rope(
        qkv, device(positions), kv_heads=2, q_weight=weight, k_weight=weight, **angles
    )
    rows = np.stack([rope.cos_sin_table(axis, frequencies(64)) for axis in positions])
    rows = rope.section_table(rows, sections, interleaved=True)
    expected = expected_heads(host(qkv), weight, rows)
    assert_close(q, expected[:, :3], atol=ATOL)
    assert_close(k, expected[:, 3:5], atol=ATOL)
    assert_same_bits(v, qkv[:, 5:])


@pytest.mark.parametrize("shift", [0, 1])
def test_in_place_on_parts_with_different_strides(rng, shift):
    fused, weight = Padded((5, 8, 64), "float16", shift=shift), normal(rng, 64, "float16")
    expected = host(assign(fused.array, rng.standard_normal((5, 8, 64))))
    q, k, used = fused.array[:, :6:2], fused.array[:, 6:], [0, 2, 4, 6, 7]
    expected[:, used] = expected_heads(expected[:, used], weight, host(table(32))[1:6])
    angles = dict(cos_sin=table(32), table_offsets=device(np.ones(5), "int32"))
    *_, v = rk.qk_norm_rope(
        (q, k, None), device(np.arange(5)), q_weight=weight, k_weight=weight, out=(q, k), **angles
    )
    assert v is None
    assert_close(fused.array, expected, atol=ATOL)
    fused.assert_padding_untouched()


def test_tokens_and_pages_beyond_32_bit_offsets(rng):
    values, indices = rng.standard_normal((3, 3, 64)), device([2, 1, 0])
    near = [poisoned((3, 1, 1, 64), "float16") for _ in "kv"]
    expected = rk.qk_norm_rope(
        device(values, "float16"), indices, *near, indices, cos_sin=table(64)
    )
    with huge((3, 2**25 + 1, 64), "float16") as whole:
        qkv, far = assign(whole[:, :3], values), (whole[:, None, 3:4], whole[:, None, 4:5])
        results = rk.qk_norm_rope(qkv, indices, *far, indices, cos_sin=table(64))
        for result, wanted in zip(results, expected, strict=True):
            assert_same_bits(result, wanted)


NO_CACHES = dict(k_cache=None, v_cache=None, slots=None)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"qkv": ones(2, 48)}, ValueError, r"qkv has shape \[2, 48\]"),
        (lambda: {"qkv": ones(2, 3, 8)}, ValueError, "qkv has 3 heads, which cannot hold 2 x 2"),
        (lambda: {"qkv": ones(2, 6, 1026)}, ValueError, "heads of 1026; the limit is 1024"),
        (lambda: {"qkv": ones(2, 6, 8, dtype="float32")}, TypeError, "k_cache has dtype float16"),
        (lambda: {"qkv": (ones(2, 2, 8),) * 2}, TypeError, "qkv is .*; expected an array or"),
        (lambda: {"qkv": (*ones(2, 2, 2, 8), None)}, TypeError, r"qkv\[2\] is None"),
        (lambda: {"qkv": (*ones(2, 2, 2, 8), ones(2, 2, 4))}, ValueError, r"qkv\[2\] has shape"),
        (lambda: {"kv_heads": 1}, ValueError, r"k_cache .*expected \[pages, page_size, 1, 8\]"),
        (lambda: {"slots": None}, ValueError, "k_cache is given, which needs all of"),
        (lambda: NO_CACHES, ValueError, "kv_heads is None"),
        (lambda: {"q_weight": ones(4)}, ValueError, r"q_weight has shape \[4\]"),
        (
            lambda: {"q_weight": ones(8), "k_weight": ones(8, dtype="float32")},
            TypeError,
            "k_weight has dtype float32; expected float16",
        ),
        (lambda: {"weight_offset": 1.0}, ValueError, "there is no weight"),
        (lambda: {"out": (None, ones(2, 1, 8))}, ValueError, r"out\[1\] has shape"),
    ],
)
def test_wrong_arguments_are_named_and_change_nothing(wrong, error, message):
    caches = dict(k_cache=ones(1, 2, 2, 8), v_cache=ones(1, 2, 2, 8), slots=device([0, 1]))
    right = dict(caches, qkv=2 * ones(2, 6, 8), positions=device([0, 1]), cos_sin=table(8))
    with pytest.raises(error, match=message):
        rk.qk_norm_rope(**{**right, **wrong()})
    assert (fetch(caches["v_cache"]) == 1).all()
