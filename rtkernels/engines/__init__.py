"""The plug-ins by which vLLM and SGLang serve on our kernels. docs/engines.md is their manual.

An engine calls its `register_` function in every process, through an entry point. Nothing more is
imported, and nothing changes, unless the switch is on.
"""

import importlib
import importlib.metadata
import os

SWITCH = "RTKERNELS_ENABLE"
TESTED_SERIES = {"vllm": "0.36", "sglang": "1.0"}


def register_vllm() -> None:
    _register("vllm")


def register_sglang() -> None:
    _register("sglang")


def _register(engine: str) -> None:
    """Refusals are `SystemExit`, which no engine mistakes for a plug-in that it can do without."""
    switch = os.environ.get(SWITCH) or "0"
    if switch not in ("0", "1"):
        raise SystemExit(f"{SWITCH} is {switch!r}; expected 1 or 0")
    if switch == "0":
        return
    version, series = importlib.metadata.version(engine), TESTED_SERIES[engine]
    if not version.startswith(f"{series}."):
        raise SystemExit(
            f"rtkernels serves {engine} {series}.x, but {version} is installed:"
            f" install '{engine}=={series}.*', or unset {SWITCH}"
        )
    importlib.import_module(f"rtkernels.engines.{engine}").install()
