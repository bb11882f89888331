"""`rtkernels doctor`: checks all that a call depends on, and says how to mend what is missing."""

import ctypes
import os
import platform
import shutil
from collections.abc import Callable

import numpy as np

import rtkernels
from rtkernels.backends.cuda.nvrtc import bindings
from rtkernels.runtime import Feature, cache_folders, settings
from rtkernels.runtime.implementations import RANKINGS
from rtkernels.runtime.tuning_file import TuningFile


def _driver_cuda_version() -> tuple[int, int]:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _driver() -> str:
    major, minor = _driver_cuda_version()
    if major < 12:
        raise RuntimeError(f"it only supports CUDA {major}.{minor}")
    return f"supports CUDA {major}.{minor}"


def _install_extra() -> str:
    try:
        extra = f"cuda{min(max(_driver_cuda_version()[0], 12), 13)}"
    except OSError:
        return "in the checkout, pip install '.[cuda13]' (or '.[cuda12]' for drivers before 580)"
    return f"in the checkout, pip install '.[{extra}]'"


def _nvrtc() -> str:
    _, major, minor = bindings().nvrtcVersion()
    return f"{major}.{minor}"


def _cupy() -> str:
    from rtkernels.backends.cuda.libraries import cupy

    return str(cupy.__version__)


def _device() -> str:
    device = rtkernels.device_info()
    kernels = "Hopper" if device.hopper else "portable"
    return f"{device.name}, {device.target}, {device.multiprocessors} SMs, {kernels} kernels"


def _compiler() -> str:
    path = shutil.which(os.environ.get("CXX", "g++"))
    if path is None:
        raise RuntimeError("not found")
    return path


def _cache() -> str:
    folder = cache_folders.simulator_cache() if settings.simulate() else cache_folders.gpu_cache()
    if obstacle := cache_folders.obstacle(folder):
        raise RuntimeWarning(
            f"{folder} takes no kernels ({obstacle}), so each process compiles anew"
        )
    return f"{folder}, {len(os.listdir(folder))} entries"


def _kernel() -> str:
    x = np.linspace(-1, 2, 256, dtype=np.float32)
    if settings.simulate():
        y = rtkernels.rmsnorm(x, eps=0.0)
    else:
        from rtkernels.backends.cuda.libraries import cupy

        y = rtkernels.rmsnorm(cupy.asarray(x), eps=0.0).get()
    if not np.allclose(y, x / np.sqrt(np.mean(x * x)), atol=1e-5):
        raise RuntimeError("rmsnorm gave a wrong result")
    return "rmsnorm compiled, ran and gave the right result"


def _tuning() -> str:
    device = rtkernels.device_info()
    file = TuningFile(cache_folders.tuning(), device)
    trials = {
        ranking.trial_subject(each, device): each.name
        for ranking in RANKINGS
        for each in ranking.implementations
        if each.trial and each.needs in device.features
        if Feature.wgmma in each.needs or not device.hopper  # Hopper refuses those of later cards
    }
    tried = {name for start, name in trials.items() for e in file.winners if e.startswith(start)}
    if untried := sorted(set(trials.values()) - tried):
        raise RuntimeWarning(f"these kernels are unused until they are tried: {', '.join(untried)}")
    if not (file.winners or device.hopper):
        raise RuntimeWarning("the default tiles were measured on Hopper, and others may be quicker")
    return f"{len(file.winners)} winners in {file.path}"


def _report(subject: str, check: Callable[[], str], remedy: str) -> bool:
    try:
        print(f"{subject:<10}ok      {check()}")
    except RuntimeWarning as warning:
        print(f"{subject:<10}WARNING {warning}\n{'':<10}fix     {remedy}")
    except (OSError, RuntimeError) as error:
        print(f"{subject:<10}FAILED  {error}\n{'':<10}fix     {remedy}")
        return False
    return True


def examine() -> bool:
    """Print a line per check, and tell whether all passed."""
    print(f"rtkernels {rtkernels.__version__} on Python {platform.python_version()}")
    if settings.simulate():
        needs = [("compiler", _compiler, "install g++")]
    else:
        no_gpu = "install NVIDIA driver 525 or later, or try RTKERNELS_SIMULATE=1"
        extra = _install_extra()
        needs = [("driver", _driver, no_gpu), ("NVRTC", _nvrtc, extra), ("CuPy", _cupy, extra)]
    passed = [_report(*need) for need in needs]
    variable = "XDG_CACHE_HOME" if settings.simulate() else "CUPY_CACHE_DIR"
    passed.append(_report("cache", _cache, f"set {variable} to a folder that you own, with room"))
    return (
        all(passed)
        and _report("GPU", _device, "check nvidia-smi, CUDA_VISIBLE_DEVICES and RTKERNELS_TARGET")
        and _report("kernel", _kernel, "report this output as a bug")
        and _report("tuning", _tuning, "optional: rtkernels tune MODEL")
    )
