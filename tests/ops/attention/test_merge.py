import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import Batch
from tests.reference import attention as reference
from tests.support import Padded, assert_close, assert_same_bits, assign, device, host, normal


def assert_merged(results, outs, lses):
    expected, expected_lse = reference.merge_states(outs, lses)
    assert_close(results[0], expected, atol=2e-5)
    assert_close(results[1], expected_lse, atol=1e-5)


@pytest.mark.parametrize("parts", [0, 1, 2, 19])
@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 128), ("float16", 5), ("float32", 512)])
def test_matches_reference(rng, dtype, width, parts):
    outs, lses = normal(rng, (parts, 7, 3, width), dtype), normal(rng, (parts, 7, 3), "float32", 4)
    assert_merged(rk.merge_states(outs, lses), host(outs), host(lses))


def test_parts_along_another_axis_into_a_view(rng):
    outs = normal(rng, (7, 2, 3, 128), "bfloat16").transpose(1, 0, 2, 3)
    lses = normal(rng, (7, 3, 2), "float32").transpose(2, 0, 1)
    out, lse = Padded((7, 3, 128), "bfloat16"), Padded((7, 3), "float32")
    assert_merged(rk.merge_states(outs, lses, out=(out.array, lse.array)), host(outs), host(lses))
    out.assert_padding_untouched()
    lse.assert_padding_untouched()


def test_lists_in_place(rng):
    outs = [normal(rng, (9, 3, 512), "float16") for _ in range(3)]
    lses = [normal(rng, (9, 3), "float32") for _ in range(3)]
    before = [np.stack([host(array) for array in arrays]) for arrays in (outs, lses)]
    out, lse = rk.merge_states(outs, lses, out=(outs[0], lses[0]))
    assert out is outs[0]
    assert_merged((out, lse), *before)


@pytest.mark.parametrize("empty", [-np.inf, np.inf])
def test_empty_parts_change_nothing(rng, empty):
    outs, lses = normal(rng, (3, 2, 4, 128), "bfloat16"), normal(rng, (3, 2, 4), "float32")
    for unused in (np.s_[::2], np.s_[1, 1]):
        assign(outs[unused], np.nan)
        assign(lses[unused], empty)
    out, lse = rk.merge_states(outs, lses)
    assert_same_bits(out[0], outs[1, 0])
    assert_same_bits(lse[0], lses[1, 0])
    assert not host(out[1]).any()
    assert (host(lse[1]) == -np.inf).all()


def test_base_2_with_a_mask(rng):
    outs, lses = normal(rng, (3, 6, 3, 128), "bfloat16"), normal(rng, (3, 6, 3), "float32", 4)
    out, lse = rk.merge_states(outs, lses, lse_base=2, mask=device([True, False] * 3))
    expected, expected_lse = reference.merge_states(host(outs), host(lses) * np.log(2))
    assert_close(out[::2], expected[::2], atol=2e-5)
    assert_close(lse[::2], expected_lse[::2] / np.log(2), atol=1e-5)
    assert_same_bits(out[1::2], outs[0, 1::2])
    assert_same_bits(lse[1::2], lses[0, 1::2])
    with pytest.raises(ValueError, match="lse_base is 1"):
        rk.merge_states(outs, lses, lse_base=1)


def test_attention_in_two_parts_is_attention_over_all(rng):
    batch = Batch(rng, [(3, 200)])
    parts = [
        rk.attention(**batch.ragged(), **bound, return_lse=True)
        for bound in ({"kv_end": 77}, {"kv_start": 77})
    ]
    out, lse = rk.merge_states(*zip(*parts, strict=True))
    expected, expected_lse, magnitude = batch.expected()
    assert_close(out, expected, atol=magnitude / 128)
    assert_close(lse, expected_lse, atol=1e-4)


def test_no_tokens(rng):
    outs, lses = normal(rng, (2, 0, 4, 128), "bfloat16"), normal(rng, (2, 0, 4), "float32")
    assert [array.shape for array in rk.merge_states(outs, lses)] == [(0, 4, 128), (0, 4)]


def ones(*shape, dtype="float32"):
    return device(np.ones(shape), dtype)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: (ones(2, 3, 8), ones(2, 3)), ValueError, "outs has shape"),
        (lambda: (ones(2, 3, 4, 8), ones(2, 4, 3)), ValueError, "lses has shape"),
        (lambda: (ones(2, 3, 4, 8), ones(2, 3, 4, dtype="float16")), TypeError, "lses has dtype"),
        (lambda: ([ones(3, 4, 8)], ones(1, 3, 4)), TypeError, "two arrays or two lists"),
        (lambda: ([ones(3, 4, 8)] * 9, [ones(3, 4)] * 9), ValueError, "1 to 8"),
        (lambda: ([ones(3, 4, 8), ones(3, 4, 4)], [ones(3, 4)] * 2), ValueError, r"outs\[1\] has"),
    ],
)
def test_wrong_arguments_are_named(wrong, error, message):
    with pytest.raises(error, match=message):
        rk.merge_states(*wrong())
