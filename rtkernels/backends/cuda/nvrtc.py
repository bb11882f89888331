"""What NVRTC is given for a kernel, and a compile without a GPU, to check it and read its costs."""

import dataclasses
import re
import time
from collections.abc import Sequence
from typing import Any

from rtkernels.runtime import source
from rtkernels.runtime.device import Device
from rtkernels.runtime.errors import CompileError, DeviceError
from rtkernels.runtime.kernel import Kernel
from rtkernels.runtime.params_layout import params_type

_OURS = "-DRTKERNELS"  # tells our compiles from all others of CuPy's
_UNUSED_VARIABLE = 177  # not every variant uses every constant
_WARNING = re.compile("warning|Performance Loss")  # ptxas files a serialized wgmma as "info"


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


def compiler_input(
    kernel: Kernel, device: Device, card: Device | None = None
) -> tuple[str, tuple[str, ...]]:
    """A kernel's text and options for `device`, or for a `card` that stands in for it."""
    text, target = source.assemble(kernel, params_type(kernel).size), device.target
    if card and card.capability != device.capability:  # the card's machine code, the device's paths
        text = f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {device.capability}0\n{text}"
        target = f"sm_{card.capability}"
    return text, (_OURS, "-std=c++17", f"-arch={target}", f"-diag-suppress={_UNUSED_VARIABLE}")


def with_our_target(options: Sequence[str]) -> Sequence[str]:
    """Drops the -arch that CuPy appends to ours. It has no `a`, and NVRTC 12.8 refuses a second."""
    if _OURS not in options:
        return options
    ours = next(option for option in options if option.startswith("-arch="))
    return [*(option for option in options if not option.startswith("-arch=")), ours]


def as_cupy_passes(options: tuple[str, ...]) -> Sequence[str]:
    """What reaches NVRTC from a RawModule, but for the paths of headers, which we do not use."""
    return with_our_target((*options, "-ftz=true", "--device-as-default-execution-space"))


def bindings() -> Any:
    """NVRTC's functions, with its library loaded."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        advice = "install rtkernels with the extra [cuda13] or [cuda12], or without a GPU [nvrtc]"
        raise DeviceError(f"NVRTC is missing: {advice}") from error
    return nvrtc


def compile_offline(kernel: Kernel, device: Device, card: Device | None = None) -> Report:
    """Compile with the options that a launch on `device` would use."""
    nvrtc = bindings()

    def fetch(what: str, program: Any) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    text, ours = compiler_input(kernel, device, card)
    options = [option.encode() for option in (*as_cupy_passes(ours), "-Xptxas=-v")]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel", 0, [], [])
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
        warnings=[line for line in log.splitlines() if _WARNING.search(line)],
        ptx=ptx,
        cubin=cubin,
    )


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return int(found[1]) if found else 0
