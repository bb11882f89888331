"""The file in which `autotune` and `rtkernels tune` keep one GPU model's winners."""

import contextlib
import fcntl
import functools
import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rtkernels.runtime import cache_folders
from rtkernels.runtime.device import Device

VERSION = 1  # of the layout

logger = logging.getLogger("rtkernels")


def entry_name(subject: str, problem: object, configs: Sequence[object]) -> str:
    """Users' files hold these, so a problem's `repr` must last from one release to the next."""
    digest = hashlib.sha256(repr((problem, configs)).encode()).hexdigest()[:32]
    return f"{subject} {digest}"


class TuningFile:
    """JSON: `{"version": 1, "winners": {entry name: repr of the config}}`."""

    def __init__(self, folder: Path, device: Device) -> None:
        name = re.sub(r"[^A-Za-z0-9]+", "-", f"{device.name} {device.multiprocessors} SMs")
        self.path = folder / f"{name}.json"
        self.winners: dict[str, str] = {}
        try:
            self.winners = self._read()
        except ValueError as error:
            logger.warning("ignoring the tuning file %s: %s", self.path, error)

    def _read(self) -> dict[str, str]:
        try:
            content = json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(f"it cannot be read ({error})") from None
        fields = content if isinstance(content, dict) else {}
        if fields.get("version") != VERSION:
            raise ValueError(f"its version is {fields.get('version')!r}, not {VERSION}")
        winners = fields.get("winners")
        if not isinstance(winners, dict) or not all(isinstance(w, str) for w in winners.values()):
            raise ValueError("its winners are damaged")
        return winners

    def add(self, winners: Mapping[str, str]) -> bool:
        """Keeps what other processes have added meanwhile. Readers never see half a file.

        Tells whether the file could be written.
        """
        self.winners.update(winners)
        try:
            with _locked(self.path.parent):
                with contextlib.suppress(ValueError):
                    self.winners = self.winners | self._read() | dict(winners)
                content = {"version": VERSION, "winners": self.winners}
                draft = self.path.with_suffix(f".{uuid.uuid4().hex}")
                draft.write_text(json.dumps(content, indent=1))
                os.replace(draft, self.path)
        except OSError as error:
            logger.warning("cannot keep tuning results in %s: %s", self.path, error)
            return False
        return True


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@functools.cache
def _read_once(folder: Path, device: Device) -> Mapping[str, str]:
    return TuningFile(folder, device).winners


def stored_winners(device: Device) -> Mapping[str, str]:
    """The default folder's, as the process first found them, so that all its plans agree."""
    return _read_once(cache_folders.tuning(), device)
