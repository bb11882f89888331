"""`torch.ops.rtkernels`, whose custom ops are defined when they are first looked up.

A program that `torch.export` saved names them, and is loaded by a process that never traced them.
"""

import re
import threading
from typing import Any, NamedTuple

import torch

from rtkernels.runtime.op import REGISTRY

NAMESPACE = "rtkernels"


class Signature(NamedTuple):
    """The calls of an op that share a custom op. Saved programs hold its `name`."""

    op_name: str
    num_results: int  # that are new arrays
    writes: bool

    @property
    def name(self) -> str:
        results = "" if self.num_results == 1 else f"_{self.num_results}_results"
        return self.op_name + results + "_in_place" * self.writes

    @staticmethod
    def parse(name: str) -> "Signature":
        parts: Any = re.fullmatch(r"(.*?)(?:_(\d+)_results)?(_in_place)?", name)
        return Signature(parts[1], int(parts[2] or 1), bool(parts[3]))


_defined: set[Signature] = set()
_lock = threading.RLock()  # defining an op looks it up again


class _Namespace(torch._ops._OpNamespace):
    __module__ = "torch._ops"  # torch names its ops after this, and finds them by that name

    def __getattr__(self, name: str) -> Any:
        signature = Signature.parse(name)
        is_ours = any(op._name == signature.op_name for op in list(REGISTRY.values()))
        with _lock:
            if is_ours and signature not in _defined:
                from rtkernels.frameworks import torch_tracing

                _defined.add(signature)
                torch_tracing.define_custom_op(signature)
        return super().__getattr__(name)


getattr(torch.ops, NAMESPACE).__class__ = _Namespace
