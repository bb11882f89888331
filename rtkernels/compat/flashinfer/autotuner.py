"""Tuning matrix products."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import rtkernels as rk

# Holds the `rk.autotune` block while there is one, so that an inner block can leave it.
_TUNING: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar(
    "tuning", default=None
)


@contextlib.contextmanager
def autotune(
    tune_mode: bool = True,
    cache: str | None = None,
    tuning_buckets: Sequence[int] | None = None,
    round_up: bool | None = None,
    skip_ops: Collection[str] | None = None,
    cuda_graph_profile_replays: int | None = None,
    tie_tolerance: float | None = None,
) -> Iterator[None]:
    """`rk.autotune`, or with False a pause in it.

    The other arguments steer FlashInfer's search among its kernels, and have no bearing on ours.
    """
    was_on = _TUNING.get() is not None
    _switch(tune_mode)
    try:
        yield
    finally:
        _switch(was_on)


@dataclasses.dataclass
class ReplayCoverage:
    """Counts lookups in FlashInfer's store, which our ops do not make. So none misses."""

    max_records: int = 64
    hits = misses = skipped = dropped_records = 0
    records: list[dict[str, Any]] = dataclasses.field(default_factory=list, init=False)


@contextlib.contextmanager
def autotune_v2(
    mode: str = "tune",
    persistent_cache: bool = True,
    cache_root: Any = None,
    measurement_policy: Any = None,
    *,
    cache_scope: str = "process",
    replay_report: ReplayCoverage | None = None,
    strict_replay: bool = False,
    tuning_buckets: Sequence[int] | None = None,
    round_up: bool | None = None,
    skip_ops: Collection[str] | None = None,
) -> Iterator[ReplayCoverage]:
    """`autotune`. To "replay" is to pause, since our stored winners apply without a block."""
    if mode not in ("tune", "replay"):
        raise ValueError(f"mode is {mode!r}; expected 'tune' or 'replay'")
    with autotune(mode == "tune"):
        yield replay_report or ReplayCoverage()


class AutoTuner:
    """Holds nothing to load or save, since `rk.autotune` keeps its winners on disk by itself."""

    _dirty = False  # vLLM reads it

    @classmethod
    def get(cls) -> "AutoTuner":
        return cls()

    @property
    def is_tuning_mode(self) -> bool:
        return _TUNING.get() is not None

    def load_configs(self, path: str) -> bool:
        """False: the file's tactics are for other kernels."""
        return False

    def save_configs(self, path: str) -> None:
        """Does nothing."""

    def clear_cache(self) -> None:
        """Does nothing."""


def set_autotune_process_group(group: object) -> None:
    """Does nothing: each rank times its own products, and waits for no other."""


def get_autotune_process_group() -> None:
    """There is none."""


def _switch(on: bool) -> None:
    block = _TUNING.get()
    if on and block is None:
        block = contextlib.ExitStack()
        block.enter_context(rk.autotune())
        _TUNING.set(block)
    elif not on and block is not None:
        block.close()
        _TUNING.set(None)
