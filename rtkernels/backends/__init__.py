"""Where a launch runs: on a GPU (`cuda`), or on the CPU (`simulator`)."""

from rtkernels.backends.simulator import simulator
from rtkernels.runtime import Device, settings
from rtkernels.runtime.interfaces import DEFAULT_DEVICE, HOST, Backend


def backend_for(device: int) -> Backend:
    if device == HOST or (device == DEFAULT_DEVICE and settings.simulate()):
        return simulator()
    from rtkernels.backends.cuda import gpu  # imports CuPy

    return gpu.numbered(gpu.current_number() if device == DEFAULT_DEVICE else device)


def device_info(device: int | None = None) -> Device:
    """The facts that ops plan with, for the GPU of that number.

    The default is the simulator under `RTKERNELS_SIMULATE=1`, and else the current GPU.

    Example:
        >>> rk.device_info().multiprocessors > 0
        True
    """
    return backend_for(DEFAULT_DEVICE if device is None else device).device
