"""FlashInfer's programs build its modules ahead, since that takes minutes. Here there are none.

A kernel is built at its first call, or ahead by `precompile`, which takes the calls themselves.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from rtkernels.compat._refusals import refuse


@dataclasses.dataclass(frozen=True)
class JitSpec:
    """What each `gen_*_module` gives."""

    arguments: tuple[Any, ...]


def gen_module(*arguments: Any, **options: Any) -> JitSpec:
    """Stands for every `gen_*_module` of a kernel that FlashInfer ships."""
    return JitSpec((*arguments, *options.values()))


def build_jit_specs(
    specs: Iterable[JitSpec], verbose: bool = False, skip_prebuilt: bool = True
) -> None:
    """Has nothing to build."""


def refuse_own_source(*arguments: Any, **options: Any) -> None:
    refuse("flashinfer.*", "jit_args, or other C++ of your own", "write the variant as an rk.Hook")


gen_jit_spec = refuse_own_source
