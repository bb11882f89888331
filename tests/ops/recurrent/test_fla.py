"""Against flash-linear-attention's own kernels. Its chunked form compiles for over a minute."""

import pytest

import rtkernels as rk
from tests.ops.recurrent.support import PER_TOKEN, assert_near, random_call
from tests.support import fetch

pytestmark = pytest.mark.gpu


def assert_same_as_fla(name, call, requests, g_name="g", **options):
    fla = pytest.importorskip("fla.ops.gated_delta_rule")
    from tests.torch_support import from_torch, to_torch

    inputs = {key: to_torch(fetch(call[key])).unflatten(0, (requests, -1)) for key in PER_TOKEN}
    inputs[g_name] = inputs.pop("g")
    if "a_log" in call:
        options.update(
            A_log=to_torch(fetch(call["a_log"])), dt_bias=to_torch(fetch(call["dt_bias"]))
        )
    state = to_torch(fetch(call["states"]))
    theirs = getattr(fla, name)(**inputs, initial_state=state, output_final_state=True, **options)
    for result, tensor in zip(rk.gated_delta_rule(**call), theirs, strict=True):
        expected = from_torch(tensor).astype("float64").reshape(result.shape)
        assert_near(result, expected, "bfloat16", roundings=16)


def test_prefill_equals_the_chunked_form(rng):
    call = random_call(rng, [512], heads=(32, 32), dims=(128, 128))
    assert_same_as_fla("chunk_gated_delta_rule", call, 1)


@pytest.mark.parametrize("length", [1, 50])
def test_fused_norms_and_gates_equal_the_recurrent_form(rng, length):
    call = random_call(rng, [length] * 3, heads=(16, 32), dims=(128, 128), fused=True)
    assert_same_as_fla(
        "fused_recurrent_gated_delta_rule",
        call,
        3,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )


def test_decay_per_channel_equals_the_recurrent_form(rng):
    call = random_call(rng, [50] * 3, per_channel=True)
    assert_same_as_fla("fused_recurrent_gated_delta_rule", call, 3, g_name="gk")
