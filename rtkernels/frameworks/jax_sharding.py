"""A call on sharded arrays, as the same call on each device's part.

With explicit mesh axes the arrays' types say how they are sharded, and the call becomes a
`shard_map`. With automatic ones only the compiler knows, and asks through `custom_partitioning`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import custom_partitioning as partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding, PartitionSpec

from rtkernels.frameworks.jax_axes import Names, axes_of
from rtkernels.frameworks.jax_program import Program, arguments_of, text_of
from rtkernels.frameworks.jax_rules import GATED, SUMMED, Rule
from rtkernels.runtime import tree
from rtkernels.runtime.dispatch import describe_call
from rtkernels.runtime.op import REGISTRY, Op
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import Array, Spec

Division: TypeAlias = dict[str, tuple[str, ...]]
"""For each named axis of a call that is divided, the axes of the mesh that divide it."""


def trace(call: Call, inputs: Sequence[Array]) -> list[Array]:
    """As `Program.trace`, on whatever mesh the arrays are."""
    shardings = [jax.typeof(array).sharding for array in inputs]
    meshes = [jax.sharding.get_abstract_mesh(), *(sharding.mesh for sharding in shardings)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh.size == 1:
        return Program(call).trace(*inputs)
    specs = [sharding.spec for sharding in shardings]
    with jax.sharding.use_abstract_mesh(mesh):  # which the results then tell the next call of
        if any(any(spec) for spec in specs):
            return _Divisible(call, inputs).map_shards(mesh, specs, inputs)
        if mesh.auto_axes and not mesh.manual_axes and axes_of(call):
            return _Divisible(call, inputs).leave_to_compiler(inputs)
        return Program(call).trace(*inputs)


class _Divisible:
    """A call with the names of its axes. One without a rule runs whole on every device."""

    def __init__(self, call: Call, inputs: Sequence[Array]) -> None:
        self._call = call
        self._rule, names = axes_of(call) or (Rule({}), [()] * len(call.arrays))
        self._shapes = [x.shape for x in (*inputs, *call.new_results)]
        self._names: list[Names] = [  # a key has one more axis than its seed
            own + (None,) * (len(shape) - len(own))
            for own, shape in zip(names, self._shapes, strict=True)
        ]
        self._inputs = range(len(inputs))
        self._outputs = [*call.written_slots, *range(len(inputs), len(names))]
        self._most_shards: dict[str, int] = {}
        for own, shape in zip(self._names, self._shapes, strict=True):
            for name, size in zip(own, shape, strict=True):
                if name:
                    so_far = self._most_shards.get(name) or self._rule.most_shards.get(name, 0)
                    self._most_shards[name] = math.gcd(so_far, size)

    def map_shards(self, mesh: Any, specs: Sequence[Any], inputs: Sequence[Array]) -> list[Array]:
        def reshard(array: Array, spec: PartitionSpec) -> Array:
            return jax.sharding.reshard(array, NamedSharding(mesh, spec))

        division = self._divide(mesh, specs)
        in_specs = self._specs(division, self._inputs)
        outputs = jax.shard_map(
            functools.partial(self._on_shard, division),
            mesh=mesh,
            in_specs=in_specs,
            out_specs=self._specs(division, self._outputs),
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=bool(mesh.manual_axes),
        )(*map(reshard, inputs, in_specs))
        written = self._call.written_slots  # which keep their types, as a loop's carry must
        return [*map(reshard, outputs, [specs[slot] for slot in written]), *outputs[len(written) :]]

    def leave_to_compiler(self, inputs: Sequence[Array]) -> list[Array]:
        def partition(mesh: Any, operands: Sequence[Any], results: Any) -> tuple[Any, ...]:
            division = self._divide(mesh, [x.sharding.spec for x in operands])
            shardings = [
                tuple(NamedSharding(mesh, spec) for spec in self._specs(division, slots))
                for slots in (self._outputs, self._inputs)
            ]
            return mesh, functools.partial(self._on_shard, division), *shardings

        whole = partitioning.custom_partitioning(lambda *x: tuple(Program(self._call).trace(*x)))
        whole.def_partition(
            partition,
            infer_sharding_from_operands=lambda *question: partition(*question)[2],
            sharding_rule=self._sharding_rule(),
        )

        def labelled(*arrays: Array) -> Any:
            # Until it is partitioned, the program does not say which op this is. A key of the
            # compilation cache has to.
            with set_xla_metadata(rtkernels=text_of(self._call).encode().hex()):
                return whole(*arrays)

        return list(jax.custom_batching.sequential_vmap(labelled)(*inputs))

    def _divide(self, mesh: Any, specs: Sequence[Any]) -> Division:
        """Larger arrays have the first say, so that pools and weights stay where they are."""
        arrays = self._call.inputs
        slots = sorted(self._inputs, key=lambda i: -arrays[i].size * arrays[i].dtype.itemsize)
        division: Division = {}
        for slot in slots:
            for name, entry in zip(self._names[slot], specs[slot], strict=False):
                over = (entry,) if isinstance(entry, str) else tuple(entry or ())
                is_free = not any(axis in taken for taken in division.values() for axis in over)
                if name == GATED and over != tuple(a for a in mesh.axis_names if a in over):
                    continue  # `ppermute` numbers the shards in the mesh's order of its axes
                shards = math.prod(mesh.shape[axis] for axis in over)
                if name and over and is_free and self._most_shards[name] % shards == 0:
                    division.setdefault(name, over)
            if slot == slots[0] and slot in self._call.written_slots:
                # Divided any further, it would have to be gathered again.
                division = {name: () for name in self._names[slot] if name} | division
        return {name: over for name, over in division.items() if over}

    def _specs(self, division: Division, slots: Sequence[int]) -> tuple[PartitionSpec, ...]:
        return tuple(
            PartitionSpec(*[division.get(name or "") for name in self._names[slot]])
            for slot in slots
        )

    def _on_shard(self, division: Division, *parts: Array) -> tuple[Array, ...]:
        op, own = self._call.op, dict(zip(self._call.inputs, parts, strict=True))
        for field, (axis, adjust) in self._rule.adjustments.items():
            if (spec := getattr(op, field)) is not None and (over := division.get(axis)):
                own[spec] = adjust(own[spec], jax.lax.axis_index(over), jax.lax.axis_size(over))
        given = dict(zip(op._fields, arguments_of(op), strict=True)) | self._rule.options
        if GATED in division:
            given |= dict(gated=False, activation=None, out_dtype="float32")
        arguments = tree.map_leaves(
            lambda leaf, _: own[leaf] if isinstance(leaf, Spec) else leaf, [*given.values()]
        )
        outputs = _trace_whole(type(op), arguments)
        if GATED in division:
            result = _gate(outputs[0], op.activation, division[GATED])  # type: ignore[attr-defined]
            return (result.astype(self._call.new_results[0].dtype.value),)
        return jax.lax.psum(outputs, division[SUMMED]) if SUMMED in division else outputs

    def _sharding_rule(self) -> partitioning.SdyShardingRule:
        """In Shardy's terms, an axis is its name's factor times one that stays whole."""
        sizes: dict[str, int] = {}
        whole: list[str] = []
        plain, mappings = set(), []
        for slot in (*self._inputs, *self._outputs):
            factors: list[Any] = []
            for name, size in zip(self._names[slot], self._shapes[slot], strict=True):
                shards = self._most_shards[name] if name else 1
                if shards == 1 or shards < size:
                    whole.append(f"whole{len(whole)}")
                if shards in (1, size):
                    factors.append(whole[-1] if shards == 1 else name)
                    plain.add(factors[-1])
                else:
                    factors.append(partitioning.CompoundFactor(name, whole[-1]))
                    sizes |= {str(name): shards, whole[-1]: size // shards}
            mappings.append(partitioning.ArrayMapping(*factors))
        return partitioning.SdyShardingRule(
            tuple(mappings[: len(self._inputs)]),
            tuple(mappings[len(self._inputs) :]),
            need_replication_factors=tuple(whole),
            reduction_factors=(SUMMED,) if self._most_shards.get(SUMMED, 1) > 1 else (),
            **{name: size for name, size in sizes.items() if name not in plain},
        )


def _trace_whole(op: type[Op], arguments: Sequence[Any]) -> tuple[Array, ...]:
    _, call, arrays = describe_call(op, arguments)
    return tuple(Program(call).trace(*arrays))


def _gate(sums: Array, activation: Any, over: tuple[str, ...]) -> Array:
    """A shard's part of `activation(gate) * up`, from its part of `[gate | up]`.

    Cut into two pieces for each of `n` shards, the gate is pieces 0 to `n - 1`. Shard `i` has
    pieces `2 * i` and the next, and needs `i` and `n + i`.
    """
    shards, own = jax.lax.axis_size(over), jnp.split(sums, 2, -1)

    def fetch(first: int) -> Array:
        moves = [
            [((first + i) // 2, i) for i in range(shards) if (first + i) % 2 == k] for k in (0, 1)
        ]
        even, odd = (jax.lax.ppermute(x, over, pairs) for x, pairs in zip(own, moves, strict=True))
        return jnp.where((first + jax.lax.axis_index(over)) % 2 == 0, even, odd)

    op = REGISTRY["rtkernels.GatedActivation"]
    given = dict(x=jnp.concatenate([fetch(0), fetch(shards)], -1), activation=activation)
    return _trace_whole(op, [given.get(field) for field in op._fields])[0]
