"""Other libraries' interfaces on rtkernels' ops, for torch tensors. See docs/compat.md."""

import importlib
import pkgutil
import sys

__all__ = ["install"]


def install(*libraries: str) -> None:
    """Make `import flashinfer` and `import sgl_kernel` find the packages of `rtkernels.compat`.

    It holds for this process, and takes precedence over the real libraries where they are
    installed. It imports torch.

    Args:
        libraries: The names to take over; all by default.

    Raises:
        ImportError: The real library is already imported. Nothing is changed.

    Example:
        >>> from rtkernels import compat
        >>> compat.install("flashinfer")  # doctest: +SKIP
        >>> from flashinfer.norm import rmsnorm  # doctest: +SKIP
    """
    known = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    aliases = {}
    for library in libraries or known:
        if library not in known:
            raise ValueError(f"libraries has {library!r}; expected some of {', '.join(known)}")
        package = importlib.import_module(f"{__name__}.{library}")
        if sys.modules.get(library, package) is not package:
            raise ImportError(f"{library} is already imported; call install() before importing it")
        aliases[library] = package
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            aliases[module.name.removeprefix(f"{__name__}.")] = importlib.import_module(module.name)
    sys.modules.update(aliases)
