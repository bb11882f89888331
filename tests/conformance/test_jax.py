"""Every op on JAX arrays, eager and under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.conformance.support import Case, assert_identical, over_examples, over_kinds_of_example


def to_numpy(arrays):
    return [np.asarray(array) for array in arrays]


def stacked(make, count):
    """Several cases' arrays along a new first axis, and their results likewise."""
    cases = [Case(make, seed=seed) for seed in range(count)]
    arrays = [
        jnp.asarray(np.stack(group)) for group in zip(*(c.arrays for c in cases), strict=True)
    ]
    results = [np.stack(group) for group in zip(*(c.expected()[0] for c in cases), strict=True)]
    return arrays, results


@over_examples
def test_eager_call_changes_no_existing_array(make):
    case = Case(make)
    arrays = [jnp.array(array) for array in case.arrays]
    assert_identical(to_numpy(case(*arrays)), case.expected()[0])
    assert_identical(to_numpy(jnp.copy(array) for array in arrays), case.arrays)


@over_examples
def test_jit(make):
    jitted = jax.jit(Case(make))
    for seed in range(3):  # on a GPU, later calls replay a command buffer
        case = Case(make, seed=seed)
        assert_identical(to_numpy(jitted(*map(jnp.array, case.arrays))), case.expected()[0])


@over_kinds_of_example
def test_scan(make):
    case, (arrays, expected) = Case(make), stacked(make, 3)
    _, results = jax.lax.scan(lambda carry, step: (carry, case(*step)), None, arrays)
    assert_identical(to_numpy(results), expected)


@over_kinds_of_example
def test_vmap(make):
    arrays, expected = stacked(make, 3)
    assert_identical(to_numpy(jax.vmap(Case(make))(*arrays)), expected)


@over_kinds_of_example
def test_shard_map(make):
    case, (arrays, expected) = Case(make), stacked(make, jax.device_count())
    mesh, split = jax.sharding.Mesh(jax.devices(), ("shards",)), jax.P("shards")

    def on_one_shard(*shards):
        return [result[None] for result in case(*(shard[0] for shard in shards))]

    sharded = jax.jit(jax.shard_map(on_one_shard, mesh=mesh, in_specs=split, out_specs=split))
    assert_identical(to_numpy(sharded(*arrays)), expected)
