import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime.recording import record
from tests.ops.recurrent.support import (
    PER_TOKEN,
    assert_near,
    check,
    expected_of,
    random_call,
    starts_of,
    tokens_of,
)
from tests.reference import recurrent as reference
from tests.support import (
    ON_GPU,
    Padded,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    poisoned,
)

gpu, hopper = pytest.mark.gpu, pytest.mark.hopper
# Both kernels, each side of a chunk's end, and enough chunks to go around all stages.
LENGTHS = [5, 0, 70, 1, 8, 9, 32, 33, 290]
KINDS = {
    "plain": {},
    "fused": dict(fused=True, dtype="float16"),
    "per_channel": dict(per_channel=True),
}
over_kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
# The second has a kernel of its own on Hopper.
over_widths = pytest.mark.parametrize(
    "dims", [(32, 32), pytest.param((32, 64), marks=hopper)], ids=str
)


def kernel_names(call):
    return [
        kernel.name.removesuffix("_sm90") for _, kernel in record(rk.gated_delta_rule, kwargs=call)
    ]


@over_kinds
@over_widths
def test_ragged_requests_match_the_recurrence(rng, kind, dims):
    call = random_call(rng, LENGTHS, dims=dims, **kind)
    assert kernel_names(call) == ["delta_chunked", "delta_recurrent"]
    check(call)


@pytest.mark.parametrize(
    ("dims", "options"),
    [
        ((128, 128), dict(fused=True, heads=(1, 1))),
        ((48, 16), dict(fused=True, per_channel=True, heads=(2, 6))),
        pytest.param((128, 128), dict(fused=True, per_channel=True), marks=gpu),
        pytest.param((96, 192), dict(dtype="float16"), marks=hopper),
        pytest.param((16, 48), {}, marks=gpu),
        pytest.param((48, 64), {}, marks=hopper),
    ],
)
def test_other_head_sizes_in_chunks(rng, dims, options):
    call = random_call(rng, [3, 70], dims=dims, **options)
    assert "delta_chunked" in kernel_names(call)
    check(call)


@gpu
@pytest.mark.parametrize("lengths", [[700], [300, 200], [*range(0, 90, 3)]], ids=len)
def test_qwen3_next_sizes_at_each_width_of_block(rng, lengths):
    check(
        random_call(rng, lengths, heads=(16, 32), dims=(128, 128), fused=True, slots=len(lengths))
    )


@over_widths
def test_a_block_goes_through_many_requests(rng, dims):
    requests = 3 * rk.device_info().multiprocessors
    check(random_call(rng, rng.integers(0, 50, requests).tolist(), dims=dims))


@pytest.mark.parametrize(
    ("dtype", "dims", "options"),
    [
        ("float32", (32, 32), {}),
        ("bfloat16", (7, 5), dict(fused=True, per_channel=True)),
        ("float16", (200, 38), dict(fused=True, heads=(3, 3))),
        pytest.param("float32", (512, 4), dict(per_channel=True), marks=gpu),
        pytest.param("bfloat16", (256, 512), {}, marks=gpu),
    ],
)
def test_what_cannot_be_chunked_runs_in_float32(rng, dtype, dims, options):
    check(random_call(rng, [2, 0, 19], dtype=dtype, dims=dims, **options), "float32")


@over_kinds
def test_decode_from_a_pool_with_padding(rng, kind):
    call = random_call(rng, [1] * 5, slots=7, **kind)
    call.update(cu_seqlens=None, state_indices=device([6, -1, 0, 3, -1], "int64"), scale=0.7)
    for name in PER_TOKEN:
        assign(call[name][1], np.nan)
    before = call["states"].copy()
    out, state = check(call, "float32")
    assert not host(out)[[1, 4]].any()
    for slot in (1, 2, 4, 5):
        assert_same_bits(state[slot], before[slot])


@over_kinds
def test_empty_and_padded_requests_touch_no_state(rng, kind):
    call = random_call(rng, [5, 0, 70, 40, 20], padding=11, **kind)
    before = call["states"].copy()
    for name in PER_TOKEN:
        assign(call[name][75:], np.nan)
    out, state = rk.gated_delta_rule(
        **call,
        state_indices=device([4, 1, 2, -1, 5], "int32"),
        out=poisoned((146, 2, 32), call["v"].dtype),
    )
    call.update(states=before, state_indices=device([4, 1, 2, -1, -1], "int32"))
    for result, expected in zip((out, state), expected_of(call), strict=True):
        assert_near(result, expected, out.dtype)
    assert not host(out)[75:].any()
    for slot in (0, 1, 3):
        assert_same_bits(state[slot], before[slot])


def test_new_requests_ignore_what_their_slots_hold(rng):
    call = random_call(rng, [3, 40, 3, 40])
    assign(call["states"][:2], np.nan)
    check(call | dict(has_initial_state=device([False, False, True, True])))
    assign(call["states"], np.nan)
    check(call | dict(has_initial_state=False))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("log_decay", [np.log(1e-12), -1e30, -np.inf])
def test_strong_decay_stays_finite(rng, log_decay, per_channel):
    call = random_call(rng, [64, 64], per_channel=per_channel)
    g = host(call["g"])
    g[:64] = log_decay
    g[rng.random(g.shape) < 0.2] = log_decay
    assign(call["g"], g)
    assign(call["q"], host(call["q"]) + 10 * host(call["k"]))  # or q . k alone would cancel
    check(call)


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_channels_on_both_sides_of_mild_decay(rng, size):
    """Sixteen tokens halve the first channels up to 95 times, and the others up to 140."""
    call = random_call(rng, [70], per_channel=True)
    halvings = np.concatenate([np.linspace(0, 95, 16), np.linspace(0, 140, 16)])
    assign(call["g"], -np.log(2) * halvings / 16)
    assign(call["q"], size * host(call["q"]))
    check(call)


@pytest.mark.parametrize("beta", [1.0, 1.9])
def test_keys_that_are_all_alike(rng, beta):
    call = random_call(rng, [64])
    k = reference.l2_normalized(rng.standard_normal(32) + 0.05 * rng.standard_normal((64, 1, 32)))
    for name, values in dict(q=k, k=k, g=0.0, beta=beta).items():
        assign(call[name], values)
    expected = expected_of(call)
    for result, wanted in zip(rk.gated_delta_rule(**call), expected, strict=True):
        assert np.abs(host(result) - wanted).max() < 0.08 * np.abs(wanted).max()


def test_zero_keys_and_queries_survive_their_norm(rng):
    call = random_call(rng, [4, 40], **KINDS["fused"])
    assign(call["k"][::3], 0.0)
    assign(call["q"][::5], 0.0)
    assign(call["v"], 100 * host(call["v"]))
    check(call)


def in_steps(call, lengths, **options):
    """One request, cut into calls."""
    state, ends = call["states"].copy(), np.cumsum(lengths)
    outs = [
        rk.gated_delta_rule(
            **tokens_of(call, slice(end - n, end), states=state, cu_seqlens=starts_of([n])),
            **options,
        )[0]
        for n, end in zip(lengths, ends, strict=True)
    ]
    return device(np.concatenate([fetch(out) for out in outs])), state


@over_kinds
def test_prefill_then_decode_equals_one_long_prefill(rng, kind):
    call = random_call(rng, [100], **kind)
    whole, steps = in_steps(call, [100]), [50, 45, 1, 1, 3]
    for result, expected in zip(in_steps(call, steps), whole, strict=True):
        assert_near(result, host(expected), call["q"].dtype)
    whole = in_steps(call, [100], batch_invariant=True)
    for result, expected in zip(in_steps(call, steps, batch_invariant=True), whole, strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("length", [3, 45])
def test_bits_do_not_depend_on_the_batch(rng, length):
    call = random_call(rng, [20, length, *[12] * (200 if ON_GPU else 4)], dims=(32, 64))
    rows = slice(20, 20 + length)
    alone = in_steps(tokens_of(call, rows, states=call["states"][1:2]), [length])
    out, state = rk.gated_delta_rule(**call)
    assert_same_bits(out[rows], alone[0])
    assert_same_bits(state[1:2], alone[1])


@hopper
def test_a_large_decode_gives_the_bits_of_a_small_one(rng):
    call = random_call(rng, [1] * 20, heads=(16, 32), dims=(128, 128), fused=True)
    indices = rng.permutation(20)
    indices[[3, 19]] = -1, 2**31 - 1
    few = tokens_of(call, slice(3), states=call["states"].copy(), cu_seqlens=None)
    expected, expected_states = rk.gated_delta_rule(**few, state_indices=device(indices[:3]))
    out, states = rk.gated_delta_rule(**call, state_indices=device(indices))
    assert_same_bits(out[:3], expected)
    for slot in indices[:3].tolist():
        assert_same_bits(states[slot], expected_states[slot])
    assert not host(out)[[3, 19]].any()


def test_a_state_is_kept_for_each_draft_token(rng):
    call = random_call(rng, [4, 2, 4, 12, 3], slots=21)
    indices = rng.permutation(21)[:20].reshape(5, 4)
    indices[2, 1] = indices[4, 2] = -1
    by_column = device(indices.T, "int32")
    call.update(state_indices=by_column.T, num_accepted=device([0, 3, 2, 1, 2], "int32"))
    check(call, "float32")


def test_a_step_goes_on_from_the_last_accepted_draft(rng):
    call = random_call(rng, [8], slots=4)
    kept = dict(state_indices=device([[2, 0, 3, 1]], "int32"), cu_seqlens=starts_of([4]))
    accepted = tokens_of(call, [0, 1, 4, 5, 6, 7], states=call["states"][2:3])
    expected, _ = in_steps(accepted, [6])
    rk.gated_delta_rule(**tokens_of(call, slice(4), **kept))
    one_draft = device([1], "int32")
    out, _ = rk.gated_delta_rule(**tokens_of(call, slice(4, 8), **kept), num_accepted=one_draft)
    assert_same_bits(out, expected[2:])


def test_a_state_of_16_bits(rng):
    call = random_call(rng, [3, 40])
    check(call | dict(states=device(host(call["states"]), "bfloat16")))


@pytest.mark.parametrize("shift", [0, 1])
def test_strided_views(rng, shift):
    call = random_call(rng, [3, 40], per_channel=True)
    views = {
        name: Padded(array.shape, array.dtype, shift=shift)
        for name, array in (call | dict(out=call["v"])).items()
    }
    for name, array in call.items():
        call[name] = assign(views[name].array, host(array))
    assert len(kernel_names(call)) == 2 - shift
    check(call, out=views["out"].array)
    for view in views.values():
        view.assert_padding_untouched()


@pytest.mark.parametrize("on_device", [False, True])
def test_a_layer_of_a_pool(rng, on_device):
    call = random_call(rng, [3, 40])
    pool = poisoned((3, *call["states"].shape), "float32")
    pool[1] = call["states"]
    layer = device(1, "int32") if on_device else 1
    out, _ = rk.gated_delta_rule(**call | dict(states=pool), layer=layer)
    expected, state = rk.gated_delta_rule(**call)
    assert_same_bits(out, expected)
    assert_same_bits(pool[1], state)
    assert np.isnan(host(pool[::2])).all()


def test_far_slots(rng):
    call = random_call(rng, [1, 16])
    slots = 2**31 // call["states"][0].size + 2
    with huge((slots, 2, 32, 32), "float32") as pool:
        pool[-2:] = call["states"]
        indices = device([slots - 2, slots - 1], "int32")
        out, _ = rk.gated_delta_rule(**call | dict(states=pool), state_indices=indices)
        expected, state = rk.gated_delta_rule(**call)
        assert_same_bits(out, expected)
        assert_same_bits(pool[-2:], state)


def test_far_rows(rng):
    call = random_call(rng, [16, 1])
    with huge((17, 2**22, 32), "bfloat16") as rows:
        for name, heads in dict(q=slice(1), k=slice(1, 2), v=slice(2, 4)).items():
            call[name] = assign(rows[:, heads], host(call[name]))
        check(call, out=rows[:, 4:6])


@pytest.mark.parametrize(("lengths", "padding"), [([], 0), ([0, 0], 0), ([], 12)])
def test_no_tokens(rng, lengths, padding):
    call = random_call(rng, lengths, slots=2, padding=padding)
    before = call["states"].copy()
    out, state = rk.gated_delta_rule(**call, state_indices=device(range(len(lengths)), "int32"))
    assert_same_bits(out, device(np.zeros((padding, 2, 32)), "bfloat16"))
    assert_same_bits(state, before)


def lightning_call(rng, lengths, **options):
    call = random_call(rng, lengths, **options)
    del call["g"], call["beta"]
    return call | dict(slopes=device([0.01, 0.4], "float32"), scale=1.0)


@over_widths
def test_linear_attention_matches_the_recurrence(rng, dims):
    call = lightning_call(rng, [5, 0, 70, 33], dims=dims, slots=6)
    check(call | dict(state_indices=device([5, 1, 0, -1], "int32")))


@pytest.mark.parametrize("lengths", [[1, 1, 1], [2, 40]])
def test_linear_attention_into_a_new_state(rng, lengths):
    call = lightning_call(rng, lengths)
    before = call["states"].copy()
    check(call, new_states=poisoned(before.shape, "float32"))
    assert_same_bits(call["states"], before)


def zeros(*shape, dtype="float32"):
    return rk.Spec(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(k=zeros(4, 2, 8, dtype="float16")), TypeError, "k has dtype float16"),
        (dict(v=zeros(4, 3, 6)), ValueError, "v has 3 heads; expected a multiple of q's 2"),
        (dict(q=zeros(4, 2, 513), k=zeros(4, 2, 513)), ValueError, "expected 1 to 512"),
        (dict(g=zeros(4, 4, 6)), ValueError, r"g has shape \[4, 4, 6\]; expected \[4, 4, 8\]"),
        (dict(beta=zeros(4, 2)), ValueError, "beta has shape"),
        (dict(states=zeros(4, 4, 6, 8)), ValueError, "states has shape"),
        (dict(states=zeros(9, 4, 8, 6)), ValueError, "states has shape"),
        (dict(state_indices=zeros(3, dtype="int32")), ValueError, "state_indices has shape"),
        (dict(state_indices=zeros(4)), TypeError, "state_indices has dtype"),
        (dict(cu_seqlens=zeros(0, dtype="int32")), ValueError, "cu_seqlens is empty"),
        (dict(has_initial_state=zeros(4)), TypeError, "has_initial_state has dtype"),
        (dict(num_accepted=zeros(4, dtype="int32")), ValueError, "needs state_indices"),
        (dict(a_log=zeros(4)), ValueError, "got only a_log"),
        (dict(a_log=zeros(4), dt_bias=zeros(4, 8)), ValueError, "dt_bias has shape"),
        (dict(states=zeros(2, 4, 4, 8, 6), layer=2), ValueError, "layer is 2"),
    ],
)
def test_wrong_arguments(changes, error, message):
    call = dict(q=zeros(4, 2, 8), k=zeros(4, 2, 8), v=zeros(4, 4, 6), states=zeros(4, 4, 8, 6))
    with pytest.raises(error, match=message):
        kernel_names(call | dict(g=zeros(4, 4), beta=zeros(4, 4)) | changes)
