"""The environment variables that change what a call does."""

import os


def _is_set(name: str) -> bool:
    return os.environ.get(name, "") not in ("", "0")


def simulate() -> bool:
    """Whether host arrays run on the simulator."""
    return _is_set("RTKERNELS_SIMULATE")


def simulate_reversed() -> bool:
    """Whether the simulator turns its order of blocks and threads around."""
    return os.environ.get("RTKERNELS_SIMULATE") == "reversed"


def portable() -> bool:
    """Whether Hopper cards get the portable kernels, and no card one that needs a trial."""
    return _is_set("RTKERNELS_PORTABLE")


def target() -> str:
    """The card that the simulator is, or that a GPU stands in for. Empty if there is none."""
    return os.environ.get("RTKERNELS_TARGET", "")


def check_indices() -> bool:
    """Whether index arrays are read back and checked before each launch."""
    return _is_set("RTKERNELS_CHECK")
