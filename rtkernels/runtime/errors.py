"""Failures that are not the fault of a call's arguments."""


class CompileError(RuntimeError):
    """A kernel did not compile. The message holds the compiler's, with file and line."""


class DeviceError(RuntimeError):
    """The driver or the simulator refused a request, or a package they need is missing."""
