"""Array frameworks: how to read an array, allocate one, find the stream and trace a call.

A framework's module is imported when the first of its arrays arrives, never before.
"""

import functools
import importlib
import sys
from operator import attrgetter

from rtkernels.frameworks.pytrees import register_bundles
from rtkernels.runtime.interfaces import Framework, Tracer
from rtkernels.runtime.spec import Spec

# Our module for each framework, with the classes of its arrays in the module of the same name.
_ARRAY_CLASSES = {
    "torch": ("Tensor",),
    "cupy": ("ndarray",),
    "jax": ("Array", "core.Tracer"),
    "paddle": ("Tensor",),
    "numpy": ("ndarray",),
}


def _module_for(kind: type) -> str | None:
    if kind is Spec:
        return "stand_in"
    for name, class_paths in _ARRAY_CLASSES.items():
        module = sys.modules.get(name)
        if module and any(attrgetter(path)(module) in kind.__mro__ for path in class_paths):
            return name
    return "dlpack" if hasattr(kind, "__dlpack__") else None


@functools.cache
def framework_for(kind: type) -> Framework | None:
    """The framework that arrays of this type belong to, or None if it is no array type."""
    name = _module_for(kind)
    return importlib.import_module(f"{__name__}.{name}").FRAMEWORK if name else None


def active_tracer() -> Tracer | None:
    """Under `torch.compile`, which reads this code and follows the import, torch's tracer."""
    compiler = sys.modules.get("torch.compiler")
    if compiler is not None and compiler.is_dynamo_compiling():
        from rtkernels.frameworks import torch_tracing

        return torch_tracing.trace
    return None


def register_pytrees() -> None:
    """Under `torch.compile`, importing the tracer has done it."""
    if active_tracer() is None:
        register_bundles()


def prepare_numpy() -> None:
    """Teach NumPy, and so CuPy, the names of bfloat16 and the FP8 types."""
    importlib.import_module("ml_dtypes")


def prepare_jax() -> None:
    """An exported program names our custom call, in a process that may never trace one."""
    if hasattr(sys.modules["jax"], "ffi"):  # an old JAX beside us must still import
        importlib.import_module(f"{__name__}.jax_program")


def prepare_torch() -> None:
    """All that loading a saved program needs. It is quick, as everyone with torch pays for it."""
    importlib.import_module(f"{__name__}.torch_namespace")
    register_pytrees()
