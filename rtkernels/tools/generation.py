"""`rtkernels generate`."""

import argparse
import sys

from rtkernels import transformers
from rtkernels.backends import device_info
from rtkernels.runtime.errors import CompileError, DeviceError

SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}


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


def run(arguments: argparse.Namespace) -> int:
    given = {name: getattr(arguments, name) for name in SAMPLING}
    sampling = {name: value for name, value in given.items() if value is not None}
    try:
        if arguments.max_tokens < 1 or not arguments.prompt:
            raise ValueError("--max-tokens must be at least 1, and the prompt not empty")
        device_info()  # says what is missing before a model is downloaded
        speed = transformers._load("_generation").run(
            *(arguments.model, arguments.prompt),
            raw=arguments.raw,
            count=arguments.max_tokens,
            seed=arguments.seed,
            sampling=sampling,
            quantize=arguments.quantize,
            gguf_file=arguments.gguf_file,
        )
    except ImportError as error:
        print(f"rtkernels generate: {error}; install rtkernels[transformers]", file=sys.stderr)
    except (OSError, ValueError, CompileError, DeviceError) as error:
        print(f"rtkernels generate: {error}", file=sys.stderr)
    else:
        rate = f", {speed.per_second:.1f} tokens per second" if speed.per_second else ""
        print(f"\n{speed.tokens} tokens ({speed.note}){rate}")
        return 0
    return 1
