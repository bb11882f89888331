import argparse
import json
import subprocess
import sys
import traceback
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from benchmarks import ceilings, clocks
from benchmarks.harness import Result, Row, all_rows
from benchmarks.timing import Time

EXTRAS = "sweep/", "growth/", "cliff/", "versus/", "sm80/", "sm86/", "sm120/", "jax/"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("prefixes", nargs="*", metavar="ID_PREFIX", help=f"default: not {EXTRAS}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--commit", help="for the JSON, where the tree is no git checkout")
    parser.add_argument("--check", action="store_true", help="compile and check, but time nothing")
    arguments = parser.parse_args()
    for prefix in arguments.prefixes:
        if not any(row.id.startswith(prefix) for row in all_rows()):
            parser.error(f"no row's id starts with {prefix!r}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    return arguments


def selected_rows(prefixes: list[str]) -> list[Row]:
    if prefixes:
        return [row for row in all_rows() if row.id.startswith(tuple(prefixes))]
    return [row for row in all_rows() if not row.id.startswith(EXTRAS)]


def print_table(results: list[tuple[Row, Result]]) -> None:
    table = Table("row", "us", "baseline us", "speedup", "spread", "of ceiling", "", box=None)
    for row, result in results:
        speedup = result.baseline_us / result.us
        table.add_row(
            row.id,
            f"{result.us:.2f}",
            f"{result.baseline_us:.2f}",
            f"{speedup:.3f}",
            f"{result.us.spread:.1%}" if isinstance(result.us, Time) else "",
            f"{result.ceiling_share:.0%}" if result.ceiling_share else "",
            "" if speedup >= row.min_speedup else f"below {row.min_speedup:g}",
        )
    Console(width=120).print(
        table, torch.cuda.get_device_name(), str(ceilings.measured()), sep="\n"
    )


def write_json(path: Path, results: list[tuple[Row, Result]], **run: object) -> None:
    """A floor has no spread."""
    rows = [
        dict(
            id=row.id,
            **result._asdict(),
            spread=getattr(result.us, "spread", None),
            baseline_spread=getattr(result.baseline_us, "spread", None),
        )
        for row, result in results
    ]
    card = dict(gpu=torch.cuda.get_device_name(), ceilings=str(ceilings.measured()))
    path.write_text(json.dumps(dict(card, **run, rows=rows), indent=1) + "\n")


def checked_out_commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()


def run(row: Row, *, timed: bool) -> Result | None:
    case = row.build()
    case.verify()
    return case.measure() if timed else None


def main() -> int:
    arguments = parse_arguments()
    results, failed = [], []
    commit = arguments.json and (arguments.commit or checked_out_commit())
    with clocks.watched() as seen_clocks:
        for row in selected_rows(arguments.prefixes):
            try:
                if result := run(row, timed=not arguments.check):
                    results.append((row, result))
            except Exception:
                traceback.print_exc(limit=-4)
                failed.append(row.id)
            torch.cuda.empty_cache()
    if results:
        print_table(results)
    if arguments.json:
        write_json(arguments.json, results, commit=commit, clocks=seen_clocks)
    if failed:
        print("failed:", *failed, file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
