"""Compiles a kernel for any target without a GPU, to check it and to read its costs."""

import dataclasses
import re
import time
from typing import Any

from rtkernels.runtime import source
from rtkernels.runtime.device import Device
from rtkernels.runtime.errors import CompileError, DeviceError
from rtkernels.runtime.kernel import Kernel
from rtkernels.runtime.params_layout import params_type

_ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")
_UNUSED_VARIABLE_WARNING = 177  # not every variant uses every constant


@dataclasses.dataclass(frozen=True)
class Report:
    """What the compiler made of one kernel."""

    registers: int
    spilled_bytes: int
    stack_bytes: int
    shared_bytes: int
    seconds: float
    warnings: list[str]
    ptx: str
    cubin: bytes


def translation_unit(kernel: Kernel) -> str:
    return source.assemble(kernel, params_type(kernel).size)


def compile_options(device: Device) -> tuple[str, ...]:
    return "-std=c++17", f"-arch={device.target}", f"-diag-suppress={_UNUSED_VARIABLE_WARNING}"


def bindings() -> Any:
    """NVRTC's functions, with its library loaded."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        advice = "install rtkernels with the extra [cuda13] or [cuda12], or without a GPU [nvrtc]"
        raise DeviceError(f"NVRTC is missing: {advice}") from error
    return nvrtc


def compile_offline(kernel: Kernel, device: Device) -> Report:
    """Compile with the options that a launch on `device` would use."""
    nvrtc = bindings()

    def fetch(what: str, program: Any) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    options = [o.encode() for o in (*compile_options(device), *_ADDED_BY_CUPY, "-Xptxas=-v")]
    _, program = nvrtc.nvrtcCreateProgram(translation_unit(kernel).encode(), b"kernel", 0, [], [])
    try:
        start = time.perf_counter()
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        seconds = time.perf_counter() - start
        log = fetch("ProgramLog", program).decode().rstrip("\0")
        if status:
            raise CompileError(log or status.name)
        ptx, cubin = fetch("PTX", program).decode().rstrip("\0"), fetch("CUBIN", program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)

    usage = log.partition(f"entry function '{kernel.name}'")[2].partition("entry function")[0]
    probe = ptx.partition(f".entry {source.SHARED_PROBE}")[2]
    dynamic_shared_bytes = _number(r"\.maxntid (\d+)", probe) * source.SHARED_UNIT_BYTES
    return Report(
        registers=_number(r"Used (\d+) registers", usage),
        spilled_bytes=_number(r"(\d+) bytes spill stores", usage),
        stack_bytes=_number(r"(\d+) bytes stack frame", usage),
        shared_bytes=dynamic_shared_bytes + _number(r"(\d+) bytes smem", usage),
        seconds=seconds,
        warnings=[line for line in log.splitlines() if re.search("warning|Performance Loss", line)],
        ptx=ptx,
        cubin=cubin,
    )


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return int(found[1]) if found else 0
