import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtkernels as rk
from rtkernels.frameworks import jax_program
from rtkernels.ops.norm import Rmsnorm
from tests.reference import norm as reference


def test_out_is_refused():
    x = jnp.ones((2, 64))
    with pytest.raises(TypeError, match="out cannot be given with JAX arrays"):
        rk.rmsnorm(x, out=x)


def test_a_bad_argument_raises_at_trace_time():
    with pytest.raises(ValueError, match=r"weight has shape \[3\]"):
        jax.eval_shape(rk.rmsnorm, jnp.ones((2, 64)), jnp.ones(3))


def test_an_array_that_was_printed_keeps_its_values():
    x, residual = jnp.ones((2, 64)), jnp.ones((2, 64))
    str(residual)
    _, updated = rk.add_rmsnorm(x, residual)
    assert (float(residual.sum()), float(updated.sum())) == (128, 256)


def test_constants_and_tracers_mix(rng):
    x, weight = (jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in ((2, 64), 64))
    y = jax.jit(lambda x: rk.rmsnorm(x, weight))(x)
    np.testing.assert_allclose(y, reference.rmsnorm(np.asarray(x), np.asarray(weight)), rtol=1e-5)


def test_shard_map_knows_that_results_differ_between_shards():
    mesh = jax.sharding.Mesh(jax.devices(), ("shards",))
    x = jnp.ones((2 * jax.device_count(), 64))
    with pytest.raises(ValueError, match="out_specs"):
        jax.shard_map(rk.rmsnorm, mesh=mesh, in_specs=jax.P("shards"), out_specs=jax.P())(x)


def test_precompile_only_traces(caplog):
    step = jax.jit(lambda x, residual: rk.add_rmsnorm(x, residual), donate_argnums=1)
    x, residual = jnp.ones((2, 72)), jnp.ones((2, 72))
    assert rk.precompile(step, x, residual) == 1
    assert not residual.is_deleted()
    with caplog.at_level(logging.INFO, "rtkernels"):
        _, updated = step(x, residual)
    assert (float(updated.mean()), caplog.messages) == (2, [])


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_key_is_a_seed_of_64_bits(impl):
    logits, key = jnp.zeros((40, 64)), jax.random.fold_in(jax.random.key(1, impl=impl), 2)
    low, high = map(int, jax.random.key_data(key)[:2])
    tokens = jax.jit(lambda key: rk.sample(logits, seed=key, offset=0))(key)
    np.testing.assert_array_equal(tokens, rk.sample(logits, seed=high << 32 | low, offset=0))
    assert (tokens != rk.sample(logits, seed=low, offset=0)).any()


def test_keys_of_either_kind_for_each_request():
    logits, raw = jnp.zeros((5, 64)), jax.random.split(jax.random.PRNGKey(1), 5)
    alone = [rk.sample(logits[:1], seed=key[None], offset=0)[0] for key in raw]
    for keys in (raw, jax.random.wrap_key_data(raw)):
        np.testing.assert_array_equal(rk.sample(logits, seed=keys, offset=0), alone)
    with pytest.raises(TypeError, match="offset has dtype key"):
        rk.sample(logits, seed=0, offset=jax.random.key(0))


def test_a_scan_over_layers_slices_no_weights():
    stack = jnp.ones((3, 64, 64), "bfloat16") * jnp.array([1, 2, 4], "bfloat16")[:, None, None] / 64

    def model(x, stack):
        return jax.lax.scan(lambda x, i: (rk.linear(x, stack, layer=i), None), x, jnp.arange(3))[0]

    program = jax.jit(model).lower(x := jnp.ones((2, 64), "bfloat16"), stack).compile()
    assert "[64,64]" not in program.as_text().replace("[1,64,64]", "[64,64]")
    assert (program(x, stack) == 8).all()


def test_an_op_that_is_declared_again_leaves_earlier_programs_alone():
    def declare(eps):
        class Again(rk.Op):
            x: rk.Spec
            anything: object

            def check(self):
                return rk.Spec(self.x.shape, self.x.dtype)

            def plan(self, y, device):
                norm = Rmsnorm(self.x, None, eps * self.anything.real, 0.0, None, None, None)
                return norm.plan(y, device)

        return lambda x, option: jax.jit(lambda x: Again.call(x, option)).lower(x).compile()

    x, first, second = jnp.full((1, 64), 3.0), declare(1.0), declare(27 / 7)
    programs = first(x, 7 + 0j), second(x, 7 + 0j), first(x, 27 + 0j)
    assert [float(run(x)[0, 0]) for run in programs] == pytest.approx([0.75, 0.5, 0.5])


@pytest.mark.gpu
def test_launches_are_replayed_from_a_command_buffer(monkeypatch):
    launches, launch = [], jax_program.Program.launch
    monkeypatch.setattr(
        jax_program.Program, "launch", lambda *args: launches.append(1) or launch(*args)
    )

    def chain(x):
        for _ in range(20):
            x = rk.rmsnorm(x, eps=1e-7)
        return x

    step, x = jax.jit(chain, donate_argnums=0), jnp.full((2, 64), 3.0)
    for _ in range(30):
        x = step(x).block_until_ready()
    assert 20 <= len(launches) <= 20 * 5
    np.testing.assert_allclose(x, 1.0, rtol=1e-5)
