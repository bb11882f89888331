"""Notes which of our ops an engine's worker calls, and which kernels it builds, once it serves."""

import collections
import functools
import logging

import rtkernels as rk
from rtkernels.runtime.recording import record

calls = collections.Counter()
builds = []
builds_ahead = False  # each kernel takes g++ a second, so most jobs build only those that they run


class _Builds(logging.Handler):
    def emit(self, record):
        builds.append(record.getMessage())


def _counted(name, op):
    @functools.wraps(op)
    def call(*args, **options):
        calls.update([name, *(f"{name}({key})" for key, x in options.items() if x is not None)])
        return op(*args, **options)

    return call


@functools.cache
def install():
    for name in rk.__all__:
        if name.islower() and ".ops." in getattr(getattr(rk, name), "__module__", ""):
            setattr(rk, name, _counted(name, getattr(rk, name)))
    logging.getLogger("rtkernels").setLevel(logging.INFO)
    logging.getLogger("rtkernels").addHandler(_Builds())
    precompile = rk.precompile
    rk.precompile = lambda call: precompile(call) if builds_ahead else len(record(call))


def start():
    calls.clear()
    builds.clear()


def seen():
    return dict(calls=dict(calls), late_builds=list(builds))
