"""Runs contests in a child process, so that a kernel that hangs or faults costs only its turn."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

from rtkernels.backends import device_info
from rtkernels.runtime.choosing import setting
from rtkernels.runtime.dispatch import INTERCEPTOR
from rtkernels.runtime.errors import CompileError, DeviceError
from rtkernels.tools.contest import Attempt, Judge, Outcome, Progress

Steps: TypeAlias = Iterable[tuple[str, Callable[[], object]]]
"""Functions that call ops, each with a name."""

REPORTED = (ImportError, MemoryError, OSError, TypeError, ValueError, CompileError, DeviceError)
"""The errors whose message is all that a user of a command needs."""


def outcomes(
    workload: Callable[[], Steps], seconds: float, *, is_survey: bool = False
) -> Iterator[Outcome]:
    """Each candidate has so many `seconds` to compile and run. `workload` must pickle."""
    progress = Progress()
    while blamed := (yield from _one_child(workload, progress, seconds, is_survey)):
        attempt, failure = blamed
        progress.failures[attempt] = failure


def _one_child(
    workload: Callable[[], Steps], progress: Progress, seconds: float, is_survey: bool
) -> Generator[Outcome, None, tuple[Attempt, str] | None]:
    """Returns the attempt that it did not survive, if there is one."""
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    messages, outbox = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(workload, progress, outbox, is_survey))
    child.start()
    outbox.close()
    attempt, failure = None, f"it did not end within {seconds:g} s"
    try:
        while messages.poll(seconds if attempt else None):
            message = messages.recv()
            if message is None:
                child.join(seconds)
                return None
            if isinstance(message, str):
                failure = message
                break
            attempt = message if isinstance(message, Attempt) else None
            if isinstance(message, Outcome):
                progress.note(message)
                yield message
    except EOFError:
        child.join()
        failure = f"the process died with status {child.exitcode}"
    finally:
        child.kill()
        child.join()
    if attempt is None:
        raise DeviceError(failure)
    return attempt, failure


def _work(
    workload: Callable[[], Steps], progress: Progress, outbox: Connection, is_survey: bool
) -> None:
    """Its last message is None, or what went wrong."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too
    threading.Thread(target=_end_with_parent, daemon=True).start()
    judge = Judge(progress, outbox.send, is_survey)
    try:
        device_info()  # says what is missing before a model is downloaded
        for judge.step, function in workload():
            with setting(INTERCEPTOR, judge):
                function()
    except REPORTED as error:
        outbox.send(f"{judge.step}: {error}" if judge.step else str(error))
    else:
        outbox.send(None)


def _end_with_parent() -> None:
    """Or else a kernel that hangs would keep the GPU after the command has been killed."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)
