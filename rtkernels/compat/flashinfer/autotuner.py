"""Tuning matrix products."""

import contextlib
import contextvars
from collections.abc import Collection, Iterator, Sequence

import rtkernels as rk

# Holds the `rk.autotune` block while there is one, so that an inner block can leave it.
_TUNING: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar(
    "tuning", default=None
)


@contextlib.contextmanager
def autotune(
    tune_mode: bool = True,
    *,
    tuning_buckets: Sequence[int] | None = None,
    round_up: bool | None = None,
    skip_ops: Collection[str] | None = None,
) -> Iterator[None]:
    """`rk.autotune`, or with False a pause in it.

    The keywords steer FlashInfer's search among its own kernels, and have no bearing on ours.
    """
    was_on = _TUNING.get() is not None
    _switch(tune_mode)
    try:
        yield
    finally:
        _switch(was_on)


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

    def clear_cache(self) -> None:
        """Does nothing."""


def set_autotune_process_group(group: object) -> None:
    """Does nothing: each rank times its own products, and waits for no other."""


def _switch(on: bool) -> None:
    block = _TUNING.get()
    if on and block is None:
        block = contextlib.ExitStack()
        block.enter_context(rk.autotune())
        _TUNING.set(block)
    elif not on and block is not None:
        block.close()
        _TUNING.set(None)
