"""The rival libraries, imported only by the rows that need them (the `peers` extra)."""

import os
from types import ModuleType


def flashinfer() -> ModuleType:
    os.environ.setdefault("FLASHINFER_USE_CUDA_NORM", "1")  # its C++ norms, not the CuTe DSL ones
    import flashinfer

    return flashinfer
