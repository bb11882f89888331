"""Tuning matrix products."""

import contextlib
import contextvars
from collections.abc import Iterator

import rtkernels as rk

# Holds the `rk.autotune` block while there is one, so that an inner block can leave it.
_TUNING: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar(
    "tuning", default=None
)


@contextlib.contextmanager
def autotune(tune_mode: bool = True) -> Iterator[None]:
    """`rk.autotune`, or with False a pause in it. Calls outside the block use the default tiles."""
    was_on = _TUNING.get() is not None
    _switch(tune_mode)
    try:
        yield
    finally:
        _switch(was_on)


def _switch(on: bool) -> None:
    block = _TUNING.get()
    if on and block is None:
        block = contextlib.ExitStack()
        block.enter_context(rk.autotune())
        _TUNING.set(block)
    elif not on and block is not None:
        block.close()
        _TUNING.set(None)
