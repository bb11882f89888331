"""Where compiled kernels are kept between processes."""

import atexit
import functools
import logging
import os
import shutil
import tempfile
from pathlib import Path

logger = logging.getLogger("rtkernels")


def gpu_cache() -> Path:
    """CuPy's own cache, which holds our cubins too."""
    return Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()


def simulator_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "rtkernels"


def tuning() -> Path:
    return simulator_cache() / "tuning"


def is_writable(folder: Path) -> bool:
    """Makes the folder if it is missing."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


@functools.cache
def writable(folder: Path) -> Path:
    """`folder`, or if that cannot be written a stand-in that lasts as long as the process."""
    if is_writable(folder):
        return folder
    logger.warning("cannot write to %s, so kernels built now will not be kept", folder)
    stand_in = tempfile.mkdtemp(prefix="rtkernels-")
    atexit.register(shutil.rmtree, stand_in, ignore_errors=True)
    return Path(stand_in)
