"""JAX arrays and tracers. Every call, eager or not, is a custom call inside an XLA program.

So XLA owns the buffers and the stream, an updated array is an aliased result (in place when
donated, else a copy), and the launches are recorded into command buffers.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from rtkernels.backends import backend_for
from rtkernels.frameworks import jax_sharding
from rtkernels.frameworks.jax_program import zeros
from rtkernels.runtime.interfaces import HOST, Framework, Layout, Runner
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import Array

SEED_WORDS = 2  # of uint32


def _device_number(array: Array) -> int:
    """Where the array is, or for a tracer where its program will run by default."""
    if isinstance(array, jax.core.Tracer):
        default = jax.config.jax_default_device
        device = default if isinstance(default, jax.Device) else jax.local_devices(None, default)[0]
    else:
        device = min(array.sharding.addressable_devices, key=lambda device: device.id)
    return HOST if device.platform == "cpu" else int(device.local_hardware_id)


def _is_key(array: Array) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


class Jax(Framework):
    name = "JAX"
    takes_out = False

    def read(self, array: Array, arrays: list[Array], addresses: list[int]) -> Hashable:
        arrays.append(array)
        is_tracer = isinstance(array, jax.core.Tracer)
        return self, array.shape, array.dtype, is_tracer, _device_number(array)

    def describe(self, array: Array) -> Layout:
        """A tracer has no device of its own: under `jit`, it is that of the program."""
        device = _device_number(array)
        return Layout(array.shape, None, array.dtype, device, address=0)

    def describe_seed(self, array: Array) -> Layout:
        """A kernel reads a key's two words as one int64, which JAX itself may not have."""
        layout = self.describe(array)
        if _is_key(array):
            return layout._replace(dtype="int64")
        if array.dtype == "uint32" and array.shape[-1:] == (SEED_WORDS,):  # of `PRNGKey`
            return layout._replace(shape=array.shape[:-1], dtype="int64")
        return layout

    def bind(self, call: Call, arrays: list[Array]) -> Runner:
        traced = functools.partial(_trace, call)
        traced.__name__ = call.op._name  # type: ignore[attr-defined]
        run = traced if _has_tracers(arrays) else jax.jit(traced, keep_unused=True)
        return lambda arrays, *_: run(*arrays), None

    def skip(self, call: Call, arrays: list[Array]) -> Any:
        if _has_tracers(arrays):
            return _trace(call, *arrays)  # jit keeps its traces, so they must be the real thing
        return call.pick_results(arrays + [zeros(spec) for spec in call.new_results])

    def rehearse(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        leaves, structure = jax.tree.flatten((args, kwargs))
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]

        def with_tracers(*tracers: Array) -> None:
            replaced = dict(zip(positions, tracers, strict=True))
            args, kwargs = structure.unflatten([replaced.get(i, x) for i, x in enumerate(leaves)])
            function(*args, **kwargs)

        jax.eval_shape(with_tracers, *(leaves[i] for i in positions))


def _has_tracers(arrays: Sequence[Array]) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def _trace(call: Call, *inputs: Array) -> Any:
    arrays = [jax.random.key_data(x)[..., :SEED_WORDS] if _is_key(x) else x for x in inputs]
    outputs = _varying_like(arrays, jax_sharding.trace(call, arrays))
    for slot in call.written_slots:
        arrays[slot] = outputs.pop(0)
    return call.pick_results(arrays + outputs)


def _varying_axes(array: Array) -> frozenset[Any]:
    aval = jax.typeof(array)
    return frozenset(aval.mat.varying if hasattr(aval, "mat") else aval.vma)


def _varying_like(inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, results differ between shards wherever an input does."""
    axes = frozenset().union(*map(_varying_axes, inputs))
    missing = [tuple(axes - _varying_axes(output)) for output in outputs]
    return [
        jax.lax.pcast(output, names, to="varying") if names else output
        for output, names in zip(outputs, missing, strict=True)
    ]


FRAMEWORK = Jax(backend_for)
