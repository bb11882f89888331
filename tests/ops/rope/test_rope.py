import numpy as np
import pytest

import rtkernels as rk
from tests.reference import rope as reference
from tests.support import (
    FLOATS,
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    host,
    huge,
    normal,
    poisoned,
)

ATOL = 1e-5  # a rotation can cancel, and the GPU's sine is good to 1e-6


def frequencies(rotary_dim):
    return 500000.0 ** (-np.arange(0, rotary_dim, 2) / rotary_dim)


def table(rotary_dim, dtype="float32", rows=50):
    return device(reference.cos_sin_table(np.arange(rows), frequencies(rotary_dim)), dtype)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dtype", "table_dtype", "head_dim", "rotary_dim"),
    [
        *((dtype, "float32", 128, 128) for dtype in FLOATS),
        ("bfloat16", "bfloat16", 256, 64),
        ("float16", "float32", 80, 20),
        ("float32", "float16", 7, 6),
    ],
)
def test_table_matches_reference(rng, dtype, table_dtype, head_dim, rotary_dim, interleaved):
    inputs = [normal(rng, (9, heads, head_dim), dtype) for heads in (5, 2)]
    cos_sin, positions = table(rotary_dim, table_dtype), rng.integers(50, size=9)
    out = tuple(poisoned(x.shape, dtype) for x in inputs)
    options = dict(magnitude=1.25, interleaved=interleaved)
    results = rk.rope(*inputs, device(positions), cos_sin=cos_sin, out=out, **options)
    for x, y, given in zip(inputs, results, out, strict=True):
        assert y is given
        assert_close(y, reference.rope(host(x), host(cos_sin)[positions], **options), atol=ATOL)


@pytest.mark.parametrize("frequency_dtype", ["float32", "float64"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_frequencies_are_exact_at_far_positions(rng, dtype, frequency_dtype):
    positions = [0, 1, -77, 8191, 131071, 10_000_001, 2**31 - 1]
    q, inv_freq = normal(rng, (7, 3, 128), dtype), device(frequencies(128), frequency_dtype)
    y, no_k = rk.rope(q, None, device(positions, "int32"), inv_freq=inv_freq)
    assert no_k is None
    cos_sin = reference.cos_sin_table(positions, host(inv_freq))
    assert_close(y, reference.rope(host(q), cos_sin), atol=ATOL)


@pytest.mark.parametrize("tokens", [4, 700])
@pytest.mark.parametrize("shift", [0, 1])
def test_in_place_on_slices_of_a_fused_projection(rng, shift, tokens):
    qkv, cos_sin = Padded((tokens, 9, 64), "float16", shift=shift), table(32)
    expected = host(assign(qkv.array, rng.standard_normal((tokens, 9, 64))))
    positions = rng.integers(50, size=tokens)
    expected[:, :7] = reference.rope(expected[:, :7], host(cos_sin)[positions])
    q, k = qkv.array[:, :5], qkv.array[:, 5:7]
    rk.rope(q, k, device(positions), cos_sin=cos_sin, out=(q, k))
    assert_close(qkv.array, expected, atol=ATOL)
    qkv.assert_padding_untouched()


def test_q_and_k_with_different_strides(rng):
    q = normal(rng, (5, 4, 64), "float16").transpose(1, 0, 2)
    k = normal(rng, (4, 2, 192), "float16")[..., 128:]
    positions, cos_sin = device(np.arange(8))[::2], table(32)
    for x, y in zip((q, k), rk.rope(q, k, positions, cos_sin=cos_sin), strict=True):
        assert_close(y, reference.rope(host(x), host(cos_sin)[:8:2]), atol=ATOL)


def test_positions_outside_the_table_are_not_rotated(rng):
    q, k = normal(rng, (3, 5, 64), "float16"), normal(rng, (3, 2, 64), "float16")
    turned = rk.rope(q, k, device([-1, 50, 2**32 + 1]), cos_sin=table(32))
    assert_same_bits(turned[0], q)
    assert_same_bits(turned[1], k)


def test_offsets_pick_among_stacked_tables(rng):
    q, cos_sin = normal(rng, (4, 3, 64), "float16"), table(32)
    positions, offsets = device([3, 3, 24, 24], "int32"), device([0, 25, 25, 26])
    y, _ = rk.rope(q, None, positions, cos_sin=cos_sin, table_offsets=offsets)
    assert_close(y[:3], reference.rope(host(q)[:3], host(cos_sin)[[3, 28, 49]]), atol=ATOL)
    assert_same_bits(y[3], q[3])


@pytest.mark.parametrize(
    ("sections", "in_turns", "has_table"),
    [
        ((16, 24, 24), False, True),
        ((5, 0, 9, 2), False, False),
        ((24, 20, 20), True, False),
        ((11, 11, 10), True, True),
    ],
)
def test_multimodal_sections(rng, sections, in_turns, has_table):
    q, rotary_dim = normal(rng, (9, 3, 128), "bfloat16"), 2 * sum(sections)
    positions = rng.integers(50, size=(9, len(sections)))
    angles = dict(inv_freq=device(frequencies(rotary_dim)))
    if has_table:
        angles = dict(cos_sin=table(rotary_dim))
    options = dict(sections=sections, interleaved_sections=in_turns)
    y, _ = rk.rope(q, None, device(positions).T, **angles, **options)
    rows = host(table(rotary_dim))[positions.T]
    rows = reference.section_table(rows, sections, interleaved=in_turns)
    assert_close(y, reference.rope(host(q), rows), atol=ATOL)


def test_tokens_beyond_32_bit_offsets(rng):
    values, positions, cos_sin = rng.standard_normal((3, 1, 64)), device([1, 2, 3]), table(32)
    expected, _ = rk.rope(device(values, "float16"), None, positions, cos_sin=cos_sin)
    with huge((3, 1, 2**31 + 64), "float16") as whole:
        q = assign(whole[..., :64], values)
        rk.rope(q, None, positions, cos_sin=cos_sin, out=(q, None))
        assert_same_bits(q, expected)


def test_no_tokens():
    q, k = poisoned((0, 4, 64), "float16"), poisoned((0, 2, 64), "float16")
    results = rk.rope(q, k, device([], "int32"), cos_sin=table(64))
    assert [y.shape for y in results] == [q.shape, k.shape]


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"q": poisoned((2, 32), "float16")}, ValueError, r"q has shape \[2, 32\]"),
        (lambda: {"k": poisoned((2, 1, 8), "float32")}, TypeError, "k has dtype float32"),
        (lambda: {"k": poisoned((2, 1, 4), "float16")}, ValueError, r"\[2, kv_heads, 8\]"),
        (lambda: {"positions": device([0.0, 1.0])}, TypeError, "positions has dtype float64"),
        (lambda: {"positions": device([0])}, ValueError, r"positions has shape \[1\]"),
        (lambda: {"table_offsets": device([0])}, ValueError, r"table_offsets has shape \[1\]"),
        (lambda: {"sections": (2, 2)}, ValueError, r"positions .* expected \[2, 2\]"),
        (lambda: {"sections": (2, 3)}, ValueError, "sections .* add up to rotary_dim / 2, 4"),
        (lambda: {"sections": (5, -1)}, ValueError, "sections .* not negative"),
        (lambda: {"interleaved_sections": True}, ValueError, "but sections is None"),
        (lambda: {"cos_sin": None}, ValueError, "exactly one of .* got neither"),
        (lambda: {"inv_freq": device([1.0])}, ValueError, "exactly one of .* got both"),
        (lambda: {"cos_sin": table(16)}, ValueError, "cos_sin .* rotates 16 channels"),
        (lambda: {"cos_sin": table(8)[:, :7]}, ValueError, "cos_sin .* rotates 7 channels"),
        (lambda: {"out": poisoned((2, 4, 8), "float16")}, TypeError, r"out is .*expected \(an"),
        (lambda: {"out": (poisoned((2, 4, 8), "float16"),) * 2}, ValueError, "k is None"),
    ],
)
def test_wrong_arguments_are_named(wrong, error, message):
    right = dict(q=poisoned((2, 4, 8), "float16"), k=None, positions=device([0, 1]))
    with pytest.raises(error, match=message):
        rk.rope(**{**right, "cos_sin": table(8), **wrong()})
