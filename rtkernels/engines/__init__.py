"""The plug-ins by which vLLM and SGLang serve on our kernels. docs/engines.md is their manual.

An engine calls its `register_` function in every process, through an entry point. Nothing more is
imported, and nothing changes, unless the switch is on.
"""

import importlib
import importlib.metadata
import os

SWITCH = "RTKERNELS_ENABLE"
LOSSLESS = "RTKERNELS_LOSSLESS"
TESTED_SERIES = {"vllm": "0.36", "sglang": "1.0"}


def register_vllm() -> None:
    _register("vllm")


def register_sglang() -> None:
    _register("sglang")


def is_on(variable: str) -> bool:
    value = os.environ.get(variable) or "0"
    if value not in ("0", "1"):
        raise SystemExit(f"{variable} is {value!r}; expected 1 or 0")
    return value == "1"


def _register(engine: str) -> None:
    """Refusals are `SystemExit`, which no engine mistakes for a plug-in that it can do without."""
    if not is_on(SWITCH):
        return
    is_on(LOSSLESS)  # so that a bad value stops the engine before it loads a model
    version, series = importlib.metadata.version(engine), TESTED_SERIES[engine]
    if not version.startswith(f"{series}."):
        raise SystemExit(
            f"rtkernels serves {engine} {series}.x, but {version} is installed:"
            f" install '{engine}=={series}.*', or unset {SWITCH}"
        )
    importlib.import_module(f"rtkernels.engines.{engine}").install()
