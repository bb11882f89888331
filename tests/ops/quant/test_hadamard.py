import pytest

import rtkernels as rk
from tests.reference import hadamard as reference
from tests.support import (
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    host,
    huge,
    normal,
    poisoned,
)

ATOL = 2e-6  # of float32 sums that cancel


# Runs within a vector, a warp, a thread's vectors and a block; and rows of several tiles.
@pytest.mark.parametrize(
    ("dtype", "width", "size"),
    [
        ("float16", 7, 1),
        ("float16", 24, 4),
        ("bfloat16", 1120, 32),
        ("float32", 1024, 1024),
        ("bfloat16", 3 * 4096, 4096),
        ("float16", 32768, 32768),
    ],
)
def test_matches_reference(rng, dtype, width, size):
    x, out = normal(rng, (5, width), dtype), poisoned((5, width), dtype)
    assert rk.hadamard_transform(x, size=size, out=out) is out
    assert_close(out, reference.hadamard_transform(host(x), size=size, scale=size**-0.5), atol=ATOL)


@pytest.mark.parametrize("shift", [0, 1])
def test_in_place_on_a_view_with_a_scale(rng, shift):
    x = Padded((2, 3, 128), "float16", shift=shift)
    values = host(assign(x.array, rng.standard_normal((2, 3, 128))))
    rk.hadamard_transform(x.array, scale=0.1, out=x.array)
    assert_close(x.array, reference.hadamard_transform(values, size=128, scale=0.1), atol=ATOL)
    x.assert_padding_untouched()


def test_rows_beyond_32_bit_offsets(rng):
    small = normal(rng, (3, 128), "float16")
    with huge((3, 2**31 + 128), "float16") as whole:
        x = assign(whole[:, :128], host(small))
        assert_same_bits(rk.hadamard_transform(x, out=x), rk.hadamard_transform(small))


@pytest.mark.parametrize(("width", "size"), [(96, None), (96, 64), (96, 0), (96, 3), (2**16, None)])
def test_wrong_sizes_are_named(width, size):
    with pytest.raises(ValueError, match=r"size is \d+; expected a power of two, at most 32768"):
        rk.hadamard_transform(poisoned((1, width), "float16"), size=size)
