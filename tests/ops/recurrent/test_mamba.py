import numpy as np
import pytest
import torch
import transformers
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer

import rtkernels as rk
from tests.ops.recurrent.support import check, rescale, starts_of, tokens_of
from tests.support import (
    Padded,
    assert_close,
    assign,
    device,
    host,
    normal,
    poisoned,
    rounding_error,
)


def random_call(rng, lengths, *, dtype="bfloat16", dims=(64, 32), slots=None, padding=0):
    """Four heads in two groups. Memory lasts for about a chunk."""
    (head_dim, state_size), tokens = dims, sum(lengths) + padding
    return dict(
        x=normal(rng, (tokens, 4, head_dim), dtype),
        dt=normal(rng, (tokens, 4), dtype),
        a=device(-rng.uniform(0.05, 0.3, 4), "float32"),
        b=normal(rng, (tokens, 2, state_size), dtype),
        c=normal(rng, (tokens, 2, state_size), dtype),
        states=normal(rng, (slots or len(lengths), 4, head_dim, state_size), "float32"),
        d=normal(rng, 4, dtype, 3),
        dt_bias=device(rng.uniform(-3, -1, 4), "float32"),
        cu_seqlens=starts_of(lengths),
    )


@pytest.mark.parametrize("dims", [(64, 32), (32, 256)])
def test_prompts_and_steps_with_padding(rng, dims):
    call = random_call(rng, [70, 1, 0, 12, 33, 5], dims=dims, slots=8, padding=3)
    call["state_indices"] = device([6, 0, 2, -1, 3, 7], "int32")
    call["has_initial_state"] = device([True, True, True, True, False, False])
    for name in ("x", "dt", "b", "c"):
        assign(call[name][-3:], np.nan)
        assign(call[name][71:83], np.nan)
    assign(call["states"][3], np.nan)
    check(call | dict(dt_limit=(0.05, 0.3)))


def test_a_decode_of_many_requests(rng):
    call = random_call(rng, [1] * 20, dims=(64, 128), slots=23)
    del call["cu_seqlens"]
    check(call | dict(state_indices=device(rng.permutation(23)[:20], "int64")))


def test_odd_sizes_in_float32_with_steps_as_they_are(rng):
    call = random_call(rng, [11, 2], dtype="float32", dims=(7, 21))
    states = Padded(call["states"].shape, "float32", shift=1)
    del call["d"], call["dt_bias"]
    check(call | dict(states=assign(states.array, host(call["states"]))))
    states.assert_padding_untouched()


def test_bfloat16_states_in_the_other_layout(rng):
    call = random_call(rng, [40, 1])
    check(call | dict(states=normal(rng, (2, 4, 32, 64), "bfloat16"), layout="KV"))


def test_a_state_beyond_float16s_range_is_done_again(rng):
    call = random_call(rng, [40], dtype="float16")
    assign(call["states"][0, 1, :16], 1e6 * host(call["states"][0, 1, :16]))
    assign(call["c"], 1e-3 * host(call["c"]))
    check(call)


@pytest.mark.parametrize("later_dt", [0, 12], ids=["throughout", "at first"])
def test_time_steps_below_float16s_range(rng, later_dt):
    call = random_call(rng, [70, 40], dtype="float16")
    assign(call["dt_bias"], -16)
    assign(call["dt"][50:], host(call["dt"][50:]) + later_dt)
    rescale(call, x=300, c=10, d=0, states=1e-5)
    check(call)


def test_rejected_drafts_leave_no_trace(rng):
    call = random_call(rng, [6], slots=3) | dict(cu_seqlens=starts_of([3]))
    kept, before = device([[0, 1, 2]], "int32"), device(host(call["states"]), "float32")
    check(tokens_of(call, slice(3), state_indices=kept))
    y, _ = check(tokens_of(call, slice(3, 6), state_indices=kept, num_accepted=device([1])))
    whole = tokens_of(call, [0, 1, 3, 4, 5], states=before[:1], cu_seqlens=starts_of([5]))
    assert_close(y, host(rk.mamba2_scan(**whole)[0][2:]))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: dict(dt_limit=(0.2, 0.1)), "dt_limit is"),
        (lambda: dict(layout="KV"), "states has shape"),
        (lambda: dict(d=poisoned((4, 64), "float32")), "d has shape"),
        (lambda: dict(dt=poisoned((3, 4, 32), "float32")), "dt has shape"),
        (lambda: dict(x=poisoned((3, 3, 64), "bfloat16")), "x has 3 heads; .* of c's 2"),
    ],
)
def test_wrong_arguments(rng, wrong, message):
    with pytest.raises(ValueError, match=message):
        rk.mamba2_scan(**random_call(rng, [3]) | wrong())


def mixer_forward(weights, x, conv_states, states, slots, **requests):
    """The layer of docs/recurrent.md."""
    projected = rk.linear(x, weights["in_proj.weight"])
    z, xbc, dt = projected[:, :256], projected[:, 256:-4], projected[:, -4:]
    taps = dict(bias=weights["conv1d.bias"], activation="silu")
    xbc, _ = rk.causal_conv1d(
        xbc, weights["conv1d.weight"][:, 0], conv_states, slots, **taps, **requests
    )
    x, bc = xbc[:, :256].reshape(-1, 4, 64), xbc[:, 256:].reshape(-1, 2, 2, 32)
    a = device(-np.exp(host(weights["A_log"])), "float32")
    options = dict(d=weights["D"], dt_bias=device(host(weights["dt_bias"]), "float32"), **requests)
    y, _ = rk.mamba2_scan(x, dt, a, bc[:, 0], bc[:, 1], states, slots, **options)
    norm = dict(eps=1e-5, group_size=128, norm_before_gate=False)
    y = rk.gated_norm(y.reshape(z.shape), z, weights["norm.weight"], **norm)
    return rk.linear(y, weights["out_proj.weight"])


@torch.no_grad()
def test_nemotron_hs_mixer_through_prefill_and_decode():
    torch.manual_seed(0)
    sizes = dict(mamba_num_heads=4, mamba_head_dim=64, n_groups=2, ssm_state_size=32)
    mixer = NemotronHMamba2Mixer(transformers.NemotronHConfig(hidden_size=64, **sizes), 0)
    mixer.A_log.uniform_(-3, 0)
    mixer.dt_bias.uniform_(-2, 1)
    mixer.D.uniform_(-1, 1)
    mixer = mixer.half().float().eval()
    weights = {name: device(w.numpy(), "float16") for name, w in mixer.state_dict().items()}
    x = torch.randn(2, 46, 64).half().float()
    expected = mixer(x).numpy()
    pools = poisoned((3, 3, 384), "float16"), poisoned((3, 4, 64, 32), "float32")
    for spans in [(0, 5), (0, 45)], [(5, 45), (45, 46)], [(45, 46), (46, 46)]:
        given, wanted = (
            np.concatenate(
                [rows[begin:end] for rows, (begin, end) in zip(side, spans, strict=True)]
            )
            for side in (x.numpy(), expected)
        )
        lengths = [end - begin for begin, end in spans]
        requests = dict(cu_seqlens=starts_of(lengths), has_initial_state=spans[0][0] > 0)
        y = mixer_forward(weights, device(given, "float16"), *pools, device([2, 0]), **requests)
        assert_close(y, wanted, atol=24 * rounding_error("float16") * expected.std())
