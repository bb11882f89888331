"""Other libraries' interfaces on rtkernels' ops. See docs/compat.md."""

import importlib
import importlib.metadata
import importlib.util
import pathlib
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

__all__ = ["install", "weights_changed"]

LIBRARIES = "flashinfer", "sgl_kernel", "flash_attn"


def install(*libraries: str) -> None:
    """Make imports of `flashinfer`, `sgl_kernel` and `flash_attn` find the packages here.

    It holds for this process, and takes precedence over the real libraries where they are
    installed. It imports torch.

    Args:
        libraries: The names to take over. By default all, but for a `flash_attn` that is installed,
            since ours cannot train.

    Raises:
        ImportError: The real library is already imported. Nothing is changed.

    Example:
        >>> from rtkernels import compat
        >>> compat.install("flashinfer")  # doctest: +SKIP
        >>> from flashinfer.norm import rmsnorm  # doctest: +SKIP
    """
    usual = [x for x in LIBRARIES if x != "flash_attn" or not importlib.util.find_spec(x)]
    aliases = {}
    for library in libraries or usual:
        if library not in LIBRARIES:
            raise ValueError(f"libraries has {library!r}; expected some of {', '.join(LIBRARIES)}")
        package = importlib.import_module(f"{__name__}.{library}")
        if sys.modules.get(library, package) is not package:
            raise ImportError(f"{library} is already imported; call install() before importing it")
        aliases[library] = package
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            aliases[module.name.removeprefix(f"{__name__}.")] = importlib.import_module(module.name)
    new = aliases.keys() - sys.modules.keys()
    sys.modules.update(aliases)
    if "sgl_kernel" in new:
        aliases["sgl_kernel._torch_ops"].register()
    if "flash_attn" in new:
        sys.meta_path.append(_FlashAttnRecord())


def weights_changed() -> None:
    """Convert every weight anew at its next use, after a write that its framework did not see.

    That is one from a replayed graph or another process, or through an address that was taken
    before the weight's first use.

    Example:
        >>> from rtkernels import compat
        >>> compat.weights_changed()
    """
    for keeper in "_kept", "fastdeploy_ops._weights":
        if module := sys.modules.get(f"{__name__}.{keeper}"):
            module.distrust_all()


class _FlashAttnRecord(importlib.metadata.Distribution, importlib.metadata.DistributionFinder):
    """Has `importlib.metadata` list flash-attn, which is where transformers looks for it."""

    def read_text(self, filename: Any) -> str | None:
        metadata = f"Name: flash_attn\nVersion: {sys.modules['flash_attn'].__version__}\n"
        return {"METADATA": metadata, "top_level.txt": "flash_attn\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return pathlib.Path(__file__).parent / path

    def find_distributions(self, context: Any = None) -> Iterator["_FlashAttnRecord"]:
        if getattr(context, "name", None) in (None, "flash_attn", "flash-attn"):
            yield self

    def find_spec(self, *module: Any) -> None:
        """It is asked about every import, and has no modules."""
