"""States that lie with their values first."""

import pytest

from tests.ops.recurrent.support import check, random_call
from tests.support import Padded, assign, device, host, poisoned


def value_major(call, dtype):
    states = host(call["states"]).swapaxes(-1, -2)
    pool = Padded(states.shape, dtype)
    return call | dict(states=assign(pool.array, states), layout="VK"), pool


@pytest.mark.parametrize(
    ("dims", "per_channel", "dtype"), [((32, 64), False, "bfloat16"), ((48, 16), True, "float32")]
)
def test_the_delta_rule(rng, dims, per_channel, dtype):
    call = random_call(rng, [45, 1, 6], dims=dims, per_channel=per_channel, fused=True)
    call, pool = value_major(call, dtype)
    check(call)
    pool.assert_padding_untouched()


def test_drafts(rng):
    call, _ = value_major(random_call(rng, [3, 2], dims=(128, 20), slots=6), "bfloat16")
    check(call | dict(state_indices=device([[4, 0, 2], [1, 5, 3]]), num_accepted=device([2, 1])))


def test_linear_attention_into_new_states(rng):
    call, _ = value_major(random_call(rng, [5, 2], dims=(12, 6)), "float32")
    del call["g"], call["beta"]
    call["slopes"] = device([0.1, 0.5], "float32")
    check(call, new_states=poisoned(call["states"].shape, "float32"))
