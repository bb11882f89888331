"""Generate text with a Llama, Qwen2, Qwen3 or Qwen3-MoE model, every kernel from rtkernels.

llm/model.py is the forward pass and llm/engine.py the loop around it. With RTKERNELS_SIMULATE=1
the same kernels run on the CPU, slowly. How tokens are drawn is up to the options below: of the
model's generation_config.json, only the stop tokens count.
"""

import argparse
import time
from collections.abc import Iterator, Sequence

from llm import checkpoint
from llm.arrays import SIMULATED
from llm.engine import generate
from llm.text import Numbers, Text

import rtkernels as rk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "Why is the sky blue?"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", default=PROMPTS, metavar="PROMPT", help="answered all at once")
    add("--model", help=f"a hub name or a folder (default: {MODEL})")
    add("--random-weights", action="store_true", help="read only --model's config, or a tiny one")
    add("--quantize", choices=checkpoint.FORMATS, help="keep the layers' weights in this format")
    add("--raw", action="store_true", help="continue the prompts, without the chat template")
    add("--max-tokens", type=int, default=10 if SIMULATED else 200, help="(default: %(default)s)")
    add("--temperature", type=float, default=0.0, help="(default: 0, the most likely token)")
    add("--top-k", type=int, default=0)
    add("--top-p", type=float, default=1.0)
    add("--min-p", type=float, default=0.0)
    add("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.max_tokens < 1 or not all(arguments.prompts):
        parser.error("--max-tokens must be at least 1, and no prompt may be empty")
    return arguments


def stream(steps: Iterator[list[int | None]], prompts: Sequence[str], text: Text | Numbers) -> None:
    """Print one answer after another as its tokens come, then the speed."""
    answers: list[list[int]] = [[] for _ in prompts]
    step_times, decoded = [], 0

    def advance() -> list[int | None]:
        nonlocal decoded
        tokens = next(steps, [None] * len(prompts))
        for answer, token in zip(answers, tokens, strict=True):
            if token is not None:
                decoded += bool(answer)
                answer.append(token)
        if tokens.count(None) < len(tokens):
            step_times.append(time.perf_counter())
        return tokens

    for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        shown = text.decode(answer)
        print(f"\n> {prompt}\n{shown}", end="", flush=True)
        while advance()[index] is not None:
            whole = text.decode(answer)
            print(whole[len(shown) :], end="", flush=True)
            shown = whole
        print()
    if decoded:
        speed = decoded / (step_times[-1] - step_times[0])
        print(f"\n{decoded} tokens after the first of each answer, {speed:.1f} tokens a second")


def main() -> None:
    arguments = parse_arguments()
    random = arguments.random_weights
    name = arguments.model or (str(checkpoint.TINY) if random else MODEL)
    where = "the simulator (the CPU, so slowly)" if SIMULATED else rk.device_info().name
    print(f"Running {name} on {where}", flush=True)

    folder = checkpoint.find(name, with_weights=not random)
    config = checkpoint.read_config(folder)
    text = Numbers() if random else Text(folder, chat=not arguments.raw)
    read = checkpoint.random_reader() if random else checkpoint.file_reader(folder)
    steps = generate(
        checkpoint.load(config, read, arguments.quantize),
        [text.encode(prompt) for prompt in arguments.prompts],
        max_tokens=arguments.max_tokens,
        stop_tokens=text.stop_tokens,
        seed=arguments.seed,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        min_p=arguments.min_p,
    )
    stream(steps, arguments.prompts, text)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        raise SystemExit(f"generate.py: {error}") from None
