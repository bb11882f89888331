"""vLLM names a folder of its own cache after the last two parts of this path. Nothing is there."""

import pathlib

FLASHINFER_WORKSPACE_DIR = pathlib.Path("rtkernels", "flashinfer")
