"""The file in which `autotune` keeps one GPU model's winners."""

import json
import logging
import os
import re
import uuid
from pathlib import Path

from rtkernels.runtime.device import Device

VERSION = 1  # raise it when the layout changes, or when kernels change enough to be timed again

logger = logging.getLogger("rtkernels")


class TuningFile:
    """JSON: `{"version": 1, "winners": {op and digest of problem and configs: config}}`."""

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
