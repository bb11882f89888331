"""From a prompt to tokens, and back."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


class Text:
    """A checkpoint's tokenizer. With `chat`, and a template, a prompt is a user's message."""

    def __init__(self, folder: Path, *, chat: bool) -> None:
        self._tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        self._settings = _read_json(folder / "tokenizer_config.json")
        if (file := folder / "chat_template.jinja").exists():
            self._settings["chat_template"] = file.read_text("utf-8")
        self._template = chat and self._settings.get("chat_template")
        config = _read_json(folder / "config.json") | _read_json(folder / "generation_config.json")
        stop = config.get("eos_token_id")
        self.stop_tokens = stop if isinstance(stop, list) else [stop]

    def encode(self, prompt: str) -> list[int]:
        if not self._template:
            return self._tokenizer.encode(prompt).ids
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name in ("bos_token", "eos_token") and token
        }
        conversation = jinja.from_string(self._template).render(
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            strftime_now=datetime.now().strftime,
            **special,
        )
        return self._tokenizer.encode(conversation, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        """Leaves out a last character whose bytes have not all come."""
        return self._tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")


class Numbers:
    """For random weights: a prompt's tokens are its bytes, and tokens show as numbers."""

    stop_tokens = ()

    def encode(self, prompt: str) -> list[int]:
        return list(prompt.encode())

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))
