"""`rtkernels generate`."""

import argparse

from rtkernels import transformers
from rtkernels.backends import device_info

SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}
RANGES = {
    "max_tokens": (1, 2**31 - 1),
    "temperature": (0, 10**6),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "seed": (0, 2**32 - 1),  # as transformers' `set_seed` takes it
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a folder or a GGUF file")
    add("prompt")
    add("--max-tokens", type=int, default=256, help="(default: %(default)s)")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--quantize", metavar="FORMAT", help="lossless, fp8, int8, int4, nvfp4 or mxfp4")
    add("--gguf-file", metavar="FILE", help="the file to take from a repository on the hub")
    for name, kind in SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, help="(default: the model's own)")
    add("--seed", type=int, default=0)


def _check(arguments: argparse.Namespace) -> None:
    if not arguments.prompt:
        raise ValueError("expected a prompt that is not empty")
    for name, (low, high) in RANGES.items():
        if (value := getattr(arguments, name)) is not None and not low <= value <= high:
            raise ValueError(f"--{name.replace('_', '-')} is {value}; expected {low} to {high}")


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    device_info()  # says what is missing before a model is downloaded
    given = {name: getattr(arguments, name) for name in SAMPLING}
    given["top_k"] = 0 if arguments.top_k == -1 else arguments.top_k  # transformers' word for off
    speed = transformers._load("_generation").run(
        *(arguments.model, arguments.prompt),
        raw=arguments.raw,
        count=arguments.max_tokens,
        seed=arguments.seed,
        sampling={name: value for name, value in given.items() if value is not None},
        quantize=arguments.quantize,
        gguf_file=arguments.gguf_file,
    )
    rate = f", {speed.per_second:.1f} tokens per second" if speed.per_second else ""
    print(f"\n{speed.tokens} tokens ({speed.note}){rate}")
