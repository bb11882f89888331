"""The files of a Hugging Face model: which of them count, and errors that name a damaged one."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def find(name: str, *, with_weights: bool = True) -> Path:
    """A folder as it is, or the folder that a model of the hub was downloaded to."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    patterns = ["*.json", "*.jinja"] + with_weights * ["model*.safetensors"]
    return Path(snapshot_download(name, allow_patterns=patterns))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, SafetensorError) as error:
        raise ValueError(
            f"cannot read {path} ({error}); is it cut short, or a Git LFS pointer?"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return json.loads(path.read_text("utf-8"))


def open_tensors(folder: Path) -> dict[str, Any]:
    """The file that holds each tensor. As in transformers, a whole file comes before an index."""
    if (folder / WEIGHTS).exists():
        names = [WEIGHTS]
    elif (folder / INDEX).exists():
        names = sorted(set(read_json(folder / INDEX)["weight_map"].values()))
    else:
        raise ValueError(f"{folder} has neither {WEIGHTS} nor {INDEX}")
    file_of = {}
    for name in names:
        with reading(folder / name):
            file = safe_open(folder / name, "numpy")
        file_of |= dict.fromkeys(file.keys(), file)
    return file_of
