"""What the simulator's libraries are made of: the machine, and one for each kernel."""

import ctypes
import functools
from pathlib import Path
from typing import Any, NamedTuple

from rtkernels.backends.simulator.build import load_library
from rtkernels.runtime import source
from rtkernels.runtime.device import Device
from rtkernels.runtime.errors import CompileError
from rtkernels.runtime.kernel import Kernel
from rtkernels.runtime.params_layout import params_type

_FOLDER = Path(__file__).parent
_FP8_CONVERSION_CAPABILITY = 89

# What takes time is in the machine, so kernels run as fast as at -O2. They build a third sooner.
_KERNEL_FLAGS = "-O1", "-nodefaultlibs", "-lm", "-lc", "-lgcc"

# Each builds on those before it.
_MACHINE = (
    "state.h",
    "threads.cpp",
    "memory.cpp",
    "barriers.cpp",
    "warps.cpp",
    "mbarriers.cpp",
    "copies.cpp",
    "tma.cpp",
    "products.cpp",
    "tensor_cores.cpp",
    "launch.cpp",
)

_ENTRY_POINT = """
#line 1 "entry point"
extern "C" SIMULATOR_EXPORT const int dynamic_shared_bytes = {shared_bytes};
extern "C" SIMULATOR_EXPORT void run_thread(const void* params) {{
  {name}(*static_cast<const Params*>(params));
}}
"""


class Program(NamedTuple):
    run_thread: ctypes.c_void_p
    shared_bytes: int


def _read(*names: str) -> str:
    return "".join(f'#line 1 "{name}"\n{(_FOLDER / name).read_text()}' for name in names)


@functools.cache
def machine() -> Any:
    code = _read("machine.h", *(f"machine/{name}" for name in _MACHINE))
    library = load_library(code, "-O2", exports_globally=True)
    library.run_grid.restype = ctypes.c_char_p
    return library


def build(kernel: Kernel, device: Device) -> Program:
    """The machine must be loaded first."""
    try:
        library = load_library(kernel_code(kernel, device), *_KERNEL_FLAGS)
    except OSError as error:
        raise CompileError(f"{kernel.file} cannot be simulated: {error}") from None
    shared_bytes = ctypes.c_int.in_dll(library, "dynamic_shared_bytes").value
    return Program(ctypes.cast(library.run_thread, ctypes.c_void_p), shared_bytes)


def kernel_code(kernel: Kernel, device: Device) -> str:
    """The card shows only in kernels that can tell, so that the others' builds serve every card."""
    code = source.assemble(kernel, params_type(kernel).size, ptx_wrappers=_FOLDER / "ptx")
    types = [getattr(value, "cuda_name", "") for value in kernel.constants.values()]
    has_fp8 = "float8_e4m3fn" in types or "float8_e5m2" in types
    converts_fp8 = has_fp8 and device.capability >= _FP8_CONVERSION_CAPABILITY
    macros = f"#define SIMULATOR_CONVERTS_FP8 {converts_fp8:d}\n"
    if "__CUDA_ARCH__" in code:
        macros += f"#define __CUDA_ARCH__ {device.capability}0\n"
    shared_bytes = "sizeof(Shared)" if source.read(kernel).uses_shared else "0"
    entry_point = _ENTRY_POINT.format(name=kernel.name, shared_bytes=shared_bytes)
    return macros + _read("machine.h", "builtins.h") + code + entry_point
