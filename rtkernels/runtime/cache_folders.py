"""Where compiled kernels are kept between processes."""

import functools
import logging
import os
import tempfile
from pathlib import Path

ROOM_BYTES = 2**20  # enough for a few kernels

logger = logging.getLogger("rtkernels")


def gpu_cache() -> Path:
    """CuPy's own cache, which holds our cubins too."""
    return Path(os.environ.get("CUPY_CACHE_DIR") or "~/.cupy/kernel_cache").expanduser()


def simulator_cache() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "rtkernels"


def tuning() -> Path:
    chosen = os.environ.get("RTKERNELS_TUNING_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else simulator_cache() / "tuning"


def obstacle(folder: Path) -> str | None:
    """Why a kernel could not be written there, such as a full disk. Makes a missing folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(ROOM_BYTES))
    except OSError as error:
        return error.strerror or str(error)
    return None


@functools.cache
def warn_of_loss(folder: Path, reason: str | None) -> None:
    logger.warning("cannot write to %s (%s), so kernels built now will not be kept", folder, reason)


def scratch() -> "tempfile.TemporaryDirectory[str]":
    """A temporary folder with room. The usual one is apt to be on the cache's own full disk."""
    usual = os.environ.get("TMPDIR") or "/tmp"
    places = (place for place in (usual, "/dev/shm") if os.path.isdir(place))
    parent = next((place for place in places if obstacle(Path(place)) is None), None)
    return tempfile.TemporaryDirectory(prefix="rtkernels-", dir=parent)
