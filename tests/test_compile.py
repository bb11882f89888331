"""Every kernel file compiles with NVRTC for every target that would use it. Needs no GPU."""

import functools

import pytest

from rtkernels.backends.cuda.nvrtc import compile_offline
from rtkernels.runtime.device import PORTABLE_SHARED_BYTES, TYPICAL_DEVICES
from rtkernels.runtime.recording import record
from rtkernels.runtime.source import KERNELS
from tests.conformance.examples import collect

TARGETS = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
FILES = sorted(path.relative_to(KERNELS).as_posix() for path in KERNELS.rglob("*.cu"))


@functools.cache
def kernels_for(target):
    found = {}
    for example in collect("FULL_SIZE"):
        call = example.function, example.args, example.kwargs
        found.update({kernel: None for _, kernel in record(*call, device=TYPICAL_DEVICES[target])})
    return list(found)


def variants(file, target):
    """All variants for the two main targets. The rest take one, to keep the suite quick."""
    is_hopper_only = "/sm90/" in file
    planned_for = "sm_90a" if is_hopper_only else target
    chosen = [kernel for kernel in kernels_for(planned_for) if kernel.file == file]
    portable = [kernel for kernel in kernels_for("sm_80") if kernel.file == file]
    return chosen if chosen and target in ("sm_80", "sm_90a") else (chosen or portable)[:1]


@pytest.mark.parametrize(
    ("file", "target"),
    [(f, t) for f in FILES for t in TARGETS if t == "sm_90a" or "/sm90/" not in f],
)
def test_kernel_compiles(file, target):
    kernels = variants(file, target)
    assert kernels, f"no FULL_SIZE example in tests/conformance/examples uses {file}"
    for kernel in kernels:
        device = TYPICAL_DEVICES[target]
        report = compile_offline(kernel, device)
        assert report.warnings == [], kernel
        assert report.shared_bytes <= (
            device.shared_bytes if device.hopper else PORTABLE_SHARED_BYTES
        )
