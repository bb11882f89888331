import itertools

import numpy as np
import pytest

import rtkernels as rk
from tests.reference import convolution as reference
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

ATOL = 4e-6  # the products can cancel


def expected_results(x, weight, states, bounds, slots, has_initial_state, padding, **options):
    y, states = padding.copy(), states.copy()
    requests = zip(itertools.pairwise(bounds), slots, has_initial_state, strict=True)
    for (start, end), slot, carries_on in requests:
        if 0 <= slot < len(states) and end > start:
            history = states[slot] if carries_on else np.zeros_like(states[slot])
            y[start:end] = reference.causal_conv1d(x[start:end], weight, history, **options)
            states[slot] = np.concatenate([history, x[start:end]])[end - start :]
    return y, states


@pytest.mark.parametrize("wild", [-5, 2**30])
def test_a_wild_offset_gives_no_token_to_another_request(rng, wild):
    x, weight = normal(rng, (100, 8), "float32"), normal(rng, (8, 4), "float32")
    states = normal(rng, (4, 3, 8), "float32")
    expected = expected_results(
        *(host(x), host(weight), host(states), [3, 40, 50, 60, 95], [0, -1, -1, 3], [True] * 4),
        padding=np.zeros((100, 8)),
    )
    y, _ = rk.causal_conv1d(x, weight, states, cu_seqlens=device([3, 40, wild, 60, 95], "int32"))
    assert_close(y, expected[0], atol=ATOL)
    np.testing.assert_array_equal(host(states), expected[1])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "channels", "width", "rows", "longest", "channels_first"),
    [
        ("bfloat16", "bfloat16", 520, 4, 3, 70, False),
        ("bfloat16", "bfloat16", 24, 4, 5, 2500, False),
        ("float16", "float32", 7, 3, 2, 70, False),
        ("float32", "float32", 6, 16, 15, 70, False),
        ("float32", "float16", 8, 1, 0, 70, False),
        ("bfloat16", "bfloat16", 6, 4, 3, 4500, True),
        ("float32", "float32", 5, 7, 8, 300, True),
    ],
)
def test_ragged_requests_match_reference(
    rng, dtype, weight_dtype, channels, width, rows, longest, channels_first, in_place
):
    bounds = np.cumsum([0, 5, 0, longest, 1, 21, 32, 2, 3])
    slots, carries_on = [3, 0, 6, 1, -1, 5, 4, 7], np.array([1, 0, 1, 1, 1, 0, 0, 1], bool)
    weight, bias = (normal(rng, shape, weight_dtype) for shape in [(channels, width), channels])

    def stored(values):
        return values.swapaxes(-1, -2) if channels_first else values

    x, states = rng.standard_normal((bounds[-1] + 19, channels)), rng.random((7, rows, channels))
    x[bounds[-1] :] = states[4:6] = np.nan
    x, states = device(stored(x), dtype), device(stored(states), dtype)
    inputs = stored(host(x))
    expected = expected_results(
        *(inputs, host(weight), stored(host(states)), bounds, slots, carries_on),
        padding=inputs if in_place else np.zeros_like(inputs),
        bias=host(bias),
        activation="silu",
    )
    y, updated = rk.causal_conv1d(
        *(x, weight, states, device(slots)),
        **dict(bias=bias, activation="silu", channels_first=channels_first),
        cu_seqlens=device(bounds, "int32"),
        has_initial_state=device(np.repeat(carries_on, 2))[::2],
        out=x if in_place else None,
    )
    assert updated is states
    assert_close(y, stored(expected[0]), atol=ATOL)
    np.testing.assert_array_equal(host(states), stored(expected[1]))


@pytest.mark.parametrize("is_ring", [False, True])
def test_requests_start_from_other_slots(rng, is_ring):
    """Two share a cached prefix, one carries on in its own slot, and two start from nothing."""
    origins, slots, bounds = [0, 0, 3, -1, 7], [1, 2, 3, 4, 5], np.cumsum([0, 1, 40, 2, 1, 2])
    x, weight = normal(rng, (bounds[-1], 8), "float32"), normal(rng, (8, 4), "float32")
    states = normal(rng, (7, 5, 8), "float32")
    copied = fetch(states)
    copied[slots] = [copied[slot] if 0 <= slot < 7 else 0 * copied[0] for slot in origins]
    options = dict(cu_seqlens=device(bounds), ring_positions=device([7] * 5) if is_ring else None)
    expected = rk.causal_conv1d(x, weight, device(copied), device(slots), **options)
    results = rk.causal_conv1d(
        x, weight, states, device(slots), initial_state_indices=device(origins), **options
    )
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(host(result), host(wanted))


@pytest.mark.parametrize("shape", [(3, 50, 24), (50, 24), (3, 3, 24), (3, 1, 24)])
def test_batched_without_states(rng, shape):
    x, weight = normal(rng, shape, "float16"), normal(rng, (24, 4), "float16")
    y, no_states = rk.causal_conv1d(x, weight)
    assert no_states is None
    expected = [reference.causal_conv1d(r, host(weight)) for r in host(x).reshape(-1, *shape[-2:])]
    assert_close(y, np.reshape(expected, shape), atol=ATOL)


@pytest.mark.parametrize("channels_first", [False, True])
def test_prefill_then_decode_has_the_bits_of_one_long_prefill(rng, channels_first):
    x, weight = normal(rng, (2, 90, 24), "float16"), normal(rng, (24, 4), "float16")
    expected, _ = rk.causal_conv1d(x, weight)
    y, states = poisoned(x.shape, "float16"), poisoned((2, 3, 24), "float16")
    if channels_first:
        x, y, states = (device(fetch(a).swapaxes(1, 2)).swapaxes(1, 2) for a in (x, y, states))
    for start, end in itertools.pairwise([0, 2, 50, 84, 85, 86, 88, 89, 90]):
        part = (slice(None), slice(start, end))
        rk.causal_conv1d(x[part], weight, states, has_initial_state=start > 0, out=y[part])
    assert_same_bits(y, expected)
    assert_same_bits(states, x[:, -3:])


@pytest.mark.parametrize("option", ["num_accepted", "ring_positions"])
def test_rejected_drafts_are_forgotten(rng, option):
    requests, drafts = 3, 3
    weight, states = normal(rng, (8, 4), "float32"), poisoned((requests, 3 + drafts, 8), "float32")
    kept, accepted = [np.zeros((0, 8))] * requests, [drafts] * requests
    for step in range(12):
        is_prefill = step in (0, 7)
        lengths = rng.integers(1, 12 if is_prefill else drafts + 2, requests)
        if is_prefill and step:
            lengths += drafts + 1
        x, bounds = normal(rng, (lengths.sum(), 8), "float32"), np.cumsum([0, *lengths])
        cursors = {option: device(accepted if option == "num_accepted" else list(map(len, kept)))}
        if step == 0 and option == "num_accepted":
            cursors = {}
        options = dict(cursors, cu_seqlens=device(bounds), has_initial_state=step > 0)
        y, _ = rk.causal_conv1d(x, weight, states, **options)
        for request, (start, end) in enumerate(itertools.pairwise(bounds)):
            tokens = host(x)[start:end]
            expected = reference.causal_conv1d(tokens, host(weight), kept[request])
            assert_close(y[start:end], expected, atol=ATOL)
            accepted[request] = drafts if is_prefill else int(rng.integers(end - start))
            taken = tokens if is_prefill else tokens[: accepted[request] + 1]
            kept[request] = np.concatenate([kept[request], taken])


def test_layer_picks_among_pools(rng):
    x, weight = normal(rng, (2, 1, 24), "float16"), normal(rng, (24, 4), "float16")
    pools = normal(rng, (3, 2, 3, 24), "float16")
    expected = device(fetch(pools))
    for layer in (2, device(1), device([1], "int32")):
        y, _ = rk.causal_conv1d(x, weight, pools, layer=layer)
        pool = expected[layer if isinstance(layer, int) else 1]
        assert_same_bits(y, rk.causal_conv1d(x, weight, pool)[0])
    assert not host(rk.causal_conv1d(x, weight, pools, layer=device(3))[0]).any()
    assert_same_bits(pools, expected)


def test_a_ring_holds_each_token_at_its_position(rng):
    x, states = normal(rng, (1, 3, 8), "float32"), normal(rng, (1, 5, 8), "float32")
    expected = host(states)
    expected[:, [3, 4, 0]] = host(x)
    rk.causal_conv1d(x, normal(rng, (8, 4), "float32"), states, ring_positions=device([2**40 + 2]))
    np.testing.assert_array_equal(host(states), expected)


@pytest.mark.parametrize("shift", [0, 1])
def test_views_with_any_strides_and_alignment(rng, shift):
    x, out, states = (Padded((2, rows, 24), "float16", shift=shift) for rows in (40, 40, 3))
    weight = normal(rng, (24, 4), "float16")
    dense = [device(fetch(assign(a.array, rng.random(a.array.shape)))) for a in (x, states)]
    rk.causal_conv1d(x.array, weight, states.array, out=out.array)
    for view, expected in zip(
        (out, states), rk.causal_conv1d(dense[0], weight, dense[1]), strict=True
    ):
        assert_same_bits(view.array, expected)
        view.assert_padding_untouched()


@pytest.mark.parametrize("shift", [0, 1, 2])
def test_channels_first_into_rows_that_are_aligned_otherwise(rng, shift):
    x, weight = normal(rng, (2, 5, 1100), "float16"), normal(rng, (5, 4), "float16")
    out = Padded(x.shape, "float16", shift=shift)
    rk.causal_conv1d(x, weight, channels_first=True, out=out.array)
    expected = [reference.causal_conv1d(request.T, host(weight)).T for request in host(x)]
    assert_close(out.array, expected, atol=ATOL)
    out.assert_padding_untouched()


def test_tokens_and_slots_beyond_32_bit_offsets(rng):
    values, weight = rng.standard_normal((3, 24)), normal(rng, (24, 4), "float16")
    expected, _ = rk.causal_conv1d(device(values, "float16"), weight)
    with huge((3, 2**31 + 128), "float16") as whole:
        x, states = assign(whole[:, :24], values), whole[:, 32:104].reshape(3, 3, 24)
        rk.causal_conv1d(x, weight, states, device([2]), has_initial_state=False, out=x)
        assert_same_bits(x, expected)
        assert_same_bits(states[2], device(values, "float16"))


@pytest.mark.parametrize("shape", [(2, 0, 8), (0, 1, 8)])
def test_no_tokens_change_nothing(shape):
    states, indices = ones(3, 3, 8), device(np.arange(shape[0]))
    y, _ = rk.causal_conv1d(ones(*shape), ones(8, 4), states, indices, has_initial_state=False)
    assert y.shape == shape
    assert (fetch(states) == 1).all()


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"x": ones(2, 8, 5)}, ValueError, r"x .*expected \[requests, tokens, 8\]"),
        (lambda: {"cu_seqlens": device([0, 1, 2])}, ValueError, r"x .*expected \[tokens, 8\]"),
        (lambda: {"weight": ones(8, 17)}, ValueError, "weight .* a width from 1 to 16"),
        (lambda: {"weight": ones(4, 8).T}, ValueError, "weight has strides"),
        (lambda: {"weight": ones(8, 5)}, ValueError, "states has 3 rows; expected 4"),
        (lambda: {"bias": ones(8, dtype="float32")}, TypeError, "bias has dtype float32"),
        (lambda: {"states": ones(3, 3, 8)}, ValueError, r"states .*expected \[2, rows, 8\]"),
        (lambda: {"states": None, "state_indices": device([0, 1])}, ValueError, "states is None"),
        (lambda: {"state_indices": device([0])}, ValueError, r"state_indices has shape \[1\]"),
        (lambda: {"has_initial_state": device([0, 1])}, TypeError, "int64; expected bool"),
        (
            lambda: {"states": ones(2, 2, 3, 8), "layer": 2},
            ValueError,
            "states has the layers 0 to 1",
        ),
        (lambda: {"activation": "clamped_swiglu"}, ValueError, "clamped_swiglu"),
        (
            lambda: {"num_accepted": device([0, 0]), "ring_positions": device([0, 0])},
            ValueError,
            "both given",
        ),
    ],
)
def test_wrong_arguments_are_named_and_change_nothing(wrong, error, message):
    right = dict(x=poisoned((2, 5, 8), "float16"), weight=ones(8, 4), states=ones(2, 3, 8))
    with pytest.raises(error, match=message):
        rk.causal_conv1d(**{**right, **wrong()})
    assert (fetch(right["states"]) == 1).all()
