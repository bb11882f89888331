"""Every op on JAX arrays, eager and under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np

from rtkernels.frameworks.jax_axes import axes_of
from rtkernels.runtime import dispatch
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


def checked_calls(case, arrays):
    """The calls that an example makes, each with its arrays."""
    calls = []

    def note(op, arguments):
        framework, call, own = dispatch.describe_call(op, arguments)
        calls.append((call, own))
        return framework.skip(call, own)

    token = dispatch.INTERCEPTOR.set(note)
    try:
        case(*arrays)
    finally:
        dispatch.INTERCEPTOR.reset(token)
    return calls


@over_examples
def test_arrays_that_are_sharded_as_a_rule_allows(make):
    """Each named axis in turn. A shard may add in another order, so floats are only close."""
    case, mesh = Case(make, tokens=6), jax.make_mesh((jax.device_count(),), ("shards",))
    arrays = [jnp.array(array) for array in case.arrays]
    names = {}
    for call, own in checked_calls(case, arrays):
        names.update(zip(map(id, own), (axes_of(call) or (None, []))[1], strict=False))

    def placed(array, name):
        axes = zip(names.get(id(array), ()), array.shape, strict=False)
        spec = ["shards" if own == name and size % mesh.size == 0 else None for own, size in axes]
        return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))

    for name in sorted({name for axes in names.values() for name in axes if name}):
        results = to_numpy(jax.jit(case)(*(placed(array, name) for array in arrays)))
        for got, wanted in zip(results, case.expected()[0], strict=True):
            if got.dtype.itemsize == 1 or wanted.dtype.kind in "iu":
                assert_identical([got], [wanted])
            else:
                got, wanted = got.astype(float), wanted.astype(float)
                largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(got, wanted, 0, largest * 2**-6, err_msg=name)
