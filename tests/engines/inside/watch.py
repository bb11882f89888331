"""Notes which ops an engine's worker calls, and which kernels its start-up has not prepared."""

import collections
import functools

import rtkernels as rk
from rtkernels.backends.simulator.backend import Simulator
from rtkernels.runtime.recording import record

calls = collections.Counter()
prepared, launched = set(), set()


def _counted(name, op):
    @functools.wraps(op)
    def call(*args, **options):
        calls.update([name, *(f"{name}({key})" for key, x in options.items() if x is not None)])
        return op(*args, **options)

    return call


def _prepare(call):
    """Each kernel takes g++ a second, so only those that run are built."""
    prepared.update(kernel for _, kernel in record(call))
    return len(prepared)


@functools.cache
def install():
    for name in rk.__all__:
        if name.islower() and ".ops." in getattr(getattr(rk, name), "__module__", ""):
            setattr(rk, name, _counted(name, getattr(rk, name)))
    run = Simulator.run

    def note_and_run(simulator, kernel, request):
        launched.add(kernel)
        run(simulator, kernel, request)

    rk.precompile, Simulator.run = _prepare, note_and_run


def start():
    calls.clear()
    launched.clear()


def seen():
    return dict(calls=dict(calls), late_builds=sorted(map(str, launched - prepared)))
