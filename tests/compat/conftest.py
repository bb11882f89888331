"""The first call of each drop-in in a session goes through `torch.compile(fullgraph=True)`.

Its test then checks the result as it would an eager one's. `DROP_IN_BACKEND` picks the backend.
"""

import functools
import inspect
import os
import pkgutil
import re
import sys

import pytest
import torch

from rtkernels import compat
from tests.compat.support import compiled

# These make or free something on the host, as a plan does.
UNTRACED = re.compile(r"plan$|autotune|\.jit\.|green|spatial|comm\.|_allreduce|testing|weak_ref")

_traced = set()


def traced_once(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if torch.compiler.is_compiling() or function in _traced or not is_from_a_test():
            return function(*args, **kwargs)
        has_generator = any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values()))
        if has_generator or kwargs.get("check_nan"):  # a graph takes none, and raises otherwise
            return function(*args, **kwargs)
        try:
            result = compiled(function, os.environ.get("DROP_IN_BACKEND", "eager"))(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException:
            function(*args, **kwargs)  # a test may be waiting for its error
            raise
        _traced.add(function)
        return result

    return call


def is_from_a_test():
    return sys._getframe(2).f_globals["__name__"].startswith("tests.")


def drop_ins():
    """Each public function and each `run` and `forward`, with what holds it and its name there."""
    for found in pkgutil.walk_packages(compat.__path__, f"{compat.__name__}."):
        if "._" in found.name:
            continue
        module = sys.modules.get(found.name)
        for name, value in vars(module or object).items():
            if name.startswith("_") or not getattr(value, "__module__", "").startswith(
                compat.__name__
            ):
                continue
            if inspect.isfunction(value) and not UNTRACED.search(f"{value.__module__}.{name}"):
                yield module, name, value
            elif inspect.isclass(value) and value.__module__ == found.name:
                yield from (
                    (value, x, vars(value)[x]) for x in ("run", "forward") if x in vars(value)
                )


@pytest.fixture(autouse=True, scope="module")
def trace_first_calls():
    with pytest.MonkeyPatch.context() as patch:
        wrap = functools.cache(traced_once)
        for holder, name, function in list(drop_ins()):
            patch.setattr(holder, name, wrap(function))
        yield
