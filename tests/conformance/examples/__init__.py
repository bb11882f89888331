"""Example calls of every op, a module per family. An op without one fails the suite.

A module lists them in two ways:

- `EXAMPLES`: functions of `(rng, tokens)` that give a small `Example` on NumPy arrays. Each runs
  eagerly and traced in every framework, at token counts from 0 to
  tens of thousands.
- `FULL_SIZE`: `Example`s on `rk.Spec`s at the sizes of real models. They are only compiled, and
  between them must reach every kernel file.
"""

import importlib
import pkgutil


class Example:
    """A call of a public function, not yet made."""

    def __init__(self, function, *args, **kwargs):
        self.function, self.args, self.kwargs = function, args, kwargs


def random(rng, shape, dtype="bfloat16"):
    return rng.standard_normal(shape).astype(dtype)


def distinct(rng, count, limit):
    """Indices below `limit` that all differ, padded with -1 if `count` is more."""
    indices = rng.permutation(max(count, limit))[:count].astype("int32")
    indices[indices >= limit] = -1
    return indices


def collect(list_name):
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return [entry for module in modules for entry in getattr(module, list_name)]
