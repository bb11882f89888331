"""From a prompt to tokens, and back."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import TemplateError

from .folder import read_json

OPTIONAL_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class Text:
    """A checkpoint's tokenizer. With `chat`, and a template, a prompt is a user's message."""

    def __init__(self, folder: Path, *, chat: bool) -> None:
        from transformers import AutoTokenizer

        present = [name for name in OPTIONAL_FILES if (folder / name).exists()]
        for name in ("tokenizer.json", *present):
            read_json(folder / name)  # transformers would not name the one that is damaged
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._is_chat = chat and bool(self._tokenizer.chat_template)

        self.stop_tokens: list[int] = []
        for path in (folder / "config.json", folder / "generation_config.json"):
            if path.exists() and (stop := read_json(path).get("eos_token_id")) is not None:
                self.stop_tokens = stop if isinstance(stop, list) else [stop]

    def encode(self, prompt: str) -> list[int]:
        if not self._is_chat:
            return self._tokenizer(prompt)["input_ids"]
        chat = [{"role": "user", "content": prompt}]
        try:
            encoded = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        except TemplateError as error:
            raise ValueError(f"the chat template fails: {error}") from None
        return encoded["input_ids"]

    def decode(self, tokens: Sequence[int]) -> str:
        """Leaves out a last character whose bytes have not all come."""
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return text.rstrip("\N{REPLACEMENT CHARACTER}")


class Numbers:
    """For random weights: a prompt's tokens are its bytes, and tokens show as numbers."""

    stop_tokens = ()

    def encode(self, prompt: str) -> list[int]:
        return list(prompt.encode())

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))
