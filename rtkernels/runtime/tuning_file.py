"""The file in which `autotune` keeps one GPU model's winners."""

import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path

from rtkernels.runtime.device import Device

VERSION = 1  # of the layout

logger = logging.getLogger("rtkernels")


def entry_name(op_name: str, problem: object, configs: Sequence[object]) -> str:
    """Users' files hold these, so a problem's `repr` must last from one release to the next."""
    digest = hashlib.sha256(repr((problem, configs)).encode()).hexdigest()[:32]
    return f"{op_name} {digest}"


class TuningFile:
    """JSON: `{"version": 1, "winners": {entry name: repr of the config}}`."""

    def __init__(self, folder: Path, device: Device) -> None:
        name = re.sub(r"[^A-Za-z0-9]+", "-", f"{device.name} {device.multiprocessors} SMs")
        self._path = folder / f"{name}.json"
        self.winners: dict[str, str] = {}
        try:
            self.winners = self._read()
        except ValueError as error:
            logger.warning("ignoring the tuning file %s: %s", self._path, error)

    def _read(self) -> dict[str, str]:
        try:
            content = json.loads(self._path.read_bytes())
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

    def add(self, entry: str, winner: str) -> None:
        """Keeps what other processes have added meanwhile. Readers never see half a file."""
        try:
            self.winners = self._read() | self.winners | {entry: winner}
        except ValueError:
            self.winners[entry] = winner
        draft = self._path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps({"version": VERSION, "winners": self.winners}, indent=1))
            os.replace(draft, self._path)
        except OSError as error:
            logger.warning("cannot keep tuning results in %s: %s", self._path, error)
