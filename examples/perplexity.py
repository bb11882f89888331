"""What each of generate.py's --quantize formats costs in perplexity, over a text file."""

import argparse
from pathlib import Path

import numpy as np
from llm import checkpoint
from llm.arrays import upload
from llm.engine import new_cache
from llm.model import Model
from llm.text import Text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def log_probabilities(model: Model, tokens: list[int]) -> np.ndarray:
    """Of every possible token after each but the last, in float64 on the host."""
    count = len(tokens) - 1
    lengths = upload([count], "int32"), upload([0, count], "int32")
    logits = model.forward(upload(tokens[:-1], "int32"), new_cache(model, [count]), *lengths)
    logits = np.array([row.tolist() for row in logits])
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file")
    parser.add_argument("--max-tokens", type=int, default=1024, help="of the text, from its start")
    arguments = parser.parse_args()
    folder = checkpoint.find(arguments.model)
    config, read = checkpoint.read_config(folder), checkpoint.file_reader(folder)
    text = arguments.text.expanduser().read_text("utf-8-sig")
    tokens = Text(folder, chat=False).encode(text)[: arguments.max_tokens]
    if len(tokens) < 2:
        raise ValueError(f"{arguments.text} gives {len(tokens)} tokens; expected at least 2")

    print(f"{len(tokens)} tokens\nweights  perplexity  KL divergence from 16 bits")
    exact = log_probabilities(checkpoint.load(config, read), tokens)
    for format in (None, *checkpoint.FORMATS):
        found = (
            log_probabilities(checkpoint.load(config, read, format), tokens) if format else exact
        )
        perplexity = np.exp(-found[range(len(found)), tokens[1:]].mean())
        divergence = (np.exp(exact) * (exact - found)).sum(axis=1).mean()
        print(f"{format or '16 bits':8} {perplexity:10.2f}  {divergence:.4f}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except UnicodeError as error:
        raise SystemExit(f"perplexity.py: the text is not UTF-8: {error}") from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"perplexity.py: {error}") from None
