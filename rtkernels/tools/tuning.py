"""`rtkernels tune`: checks and times the candidates for some calls, and stores the winners."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path

from rtkernels import transformers
from rtkernels.runtime import cache_folders
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.recording import record
from rtkernels.runtime.tuning_file import TuningFile
from rtkernels.tools import supervision
from rtkernels.tools.call_text import CallText
from rtkernels.tools.contest import Candidate, Outcome


def add_call_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--call",
        action="append",
        default=[],
        help="as for inspect; a size named tokens takes each power of two, as in"
        " 'linear(bfloat16[tokens, 4096], bfloat16[6144, 4096])'; may be repeated",
    )
    add("--calls", type=Path, metavar="FILE", help="such calls, one on each line")
    add("--max-tokens", type=int, default=8192, help="(default: %(default)s)")
    add("--seconds", type=float, default=120, help="limit for a candidate (default: %(default)s)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help="a name on the Hugging Face hub, a folder or a GGUF file")
    add("--quantize", metavar="FORMAT", help="as for generate")
    add_call_arguments(parser)


def token_counts(most: int) -> list[int]:
    return [min(2**power, most) for power in range((most - 1).bit_length() + 1)]


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    try:
        text = path.expanduser().read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    for number, line in enumerate(text.splitlines(), start=1):
        if line.strip() and not line.lstrip().startswith("#"):
            yield f"{path}, line {number}: ", line.strip()


def given_calls(arguments: argparse.Namespace) -> dict[str, CallText]:
    """By their names. All are checked before any is run."""
    if arguments.max_tokens < 1 or not 0 < arguments.seconds < 1e6:
        raise ValueError("--max-tokens must be at least 1, and --seconds between 0 and a million")
    texts = [("", text) for text in arguments.call]
    if arguments.calls:
        if not (lines := list(_lines(arguments.calls))):
            raise ValueError(f"{arguments.calls} has no calls")
        texts += lines
    calls = {}
    for place, text in texts:
        try:
            for tokens in token_counts(arguments.max_tokens if CallText(text).has_tokens else 1):
                call = CallText(text, tokens)
                record(call.on_specs, device=TYPICAL_DEVICES["sm_80"])
                calls[str(call)] = call
        except (TypeError, ValueError) as error:
            raise ValueError(f"{place}{error}") from None
    return calls


def call_steps(calls: dict[str, CallText]) -> supervision.Steps:
    return [(name, call.on_arrays) for name, call in calls.items()]


def _steps(arguments: argparse.Namespace, calls: dict[str, CallText]) -> supervision.Steps:
    yield from call_steps(calls)
    if arguments.model:
        model = transformers.load(arguments.model, quantize=arguments.quantize)
        for tokens in token_counts(arguments.max_tokens):
            exercise = transformers._load("_generation").exercise
            yield f"{tokens} tokens", functools.partial(exercise, model, tokens)


def name_of(candidate: Candidate, outcome: Outcome) -> str:
    return ", ".join(candidate.tried) or (
        "the default" if candidate == outcome.default else "other tiles"
    )


def failure_lines(outcome: Outcome) -> list[str]:
    failures = outcome.failures.items()
    return [*{f"  FAILED {name_of(each, outcome)}: {why}": None for each, why in failures}]


def run(arguments: argparse.Namespace) -> None:
    calls, folder = given_calls(arguments), cache_folders.tuning()
    if not (calls or arguments.model):
        raise ValueError("name a model, or give --call or --calls")
    if arguments.quantize and not arguments.model:
        raise ValueError("--quantize is for a model; in a call, write quantize(ARRAY, FORMAT)")
    if obstacle := cache_folders.obstacle(folder):
        raise OSError(f"cannot write to {folder} ({obstacle}); set RTKERNELS_TUNING_DIR")
    file = None
    workload = functools.partial(_steps, arguments, calls)
    for outcome in supervision.outcomes(workload, arguments.seconds):
        file = file or TuningFile(folder, outcome.device)
        if not file.add(outcome.winners):
            raise OSError(f"cannot write {file.path}")
        print(_summary(outcome), *failure_lines(outcome), sep="\n", flush=True)
    print(f"The winners are in {file.path}" if file else "These calls have nothing to choose.")


def _summary(outcome: Outcome) -> str:
    best, times = outcome.best, outcome.times_us
    if best is None:
        return f"{outcome.call}: no candidate was right"
    gain = (
        f", from {times[outcome.default]:.1f}" if outcome.default in times.keys() - {best} else ""
    )
    return f"{outcome.call}: {times[best]:.1f} us with {name_of(best, outcome)}{gain}"
