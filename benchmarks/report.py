"""Rewrites the figures of the README and docs/performance.md: `python -m benchmarks.report`.

The figures come from `benchmarks/figures/NAME.json`, as `python -m benchmarks --json` writes them.
In a page, `<!-- NAME: PREFIX ... -->` opens the table of the rows whose ids start so. In
place of prefixes, `ceilings` gives the card's rates, `losses` the worst rows, and `jobs` the spread
of each of `JOBS` over those rows and the sweep's.
"""

import json
import re
import statistics
from pathlib import Path
from typing import Any

FIGURES = Path(__file__).with_name("figures")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
README = PAGE.parents[1] / "README.md"
CHART = PAGE.with_name("speedups.svg")
TABLE = re.compile(r"(<!-- (\w+): (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADER = "| Row | µs | Baseline µs | Speedup | Of ceiling |\n|---|--:|--:|--:|--:|\n"
CLEAR_LOSS = 0.95

NOT_AGAINST_A_PEER = (
    "mla/fp8-h128",
    "prefill/fp8",
    "sparse/",
    "qk_norm_rope/",
    "transfer_kv/",
    "transformers/",
    "host/",
    "lora/",
    "linear-lossless/",
    "fused_moe-lossless/",
    "llama8b-lossless/",
    "slow/",
    "compat/",
    "paged-prefill/fp8-cache/",
    "mla/fp8-cache/",
)
JOBS = {
    "A Llama-3.1-8B decode step": ("llama8b/", "llama8b-tuned/"),
    "Its prefill": ("llama8b-prefill/",),
    "Paged decode": ("decode/",),
    "Prefill, dense": ("prefill/",),
    "Prefill, paged": ("paged-prefill/", "paged-mixed/"),
    "MLA decode": ("mla/",),
    "16-bit GEMM": ("linear/",),
    "FP8 GEMM": ("linear-fp8-",),
    "Gated delta rule": ("gated_delta_rule/",),
    "Top-k and top-p sampling": ("sample/",),
}
WIN, LOSS = "#2a7f62", "#c4453c"

Record = dict[str, Any]


def load(name: str) -> Record:
    return json.loads((FIGURES / f"{name}.json").read_text())


def speedup(row: Record) -> float:
    return row["baseline_us"] / row["us"]


def _job_id(row: Record) -> str:
    return row["id"].removeprefix("sweep/")


def _against_peers(rows: list[Record]) -> list[Record]:
    return [
        r for r in rows if not (r["against_floor"] or _job_id(r).startswith(NOT_AGAINST_A_PEER))
    ]


def _jobs(rows: list[Record]) -> str:
    lines = ["| Job | Shapes | Worst | Median | Best |", "|---|--:|--:|--:|--:|"]
    for job, prefixes in JOBS.items():
        ratios = [speedup(row) for row in _against_peers(rows) if _job_id(row).startswith(prefixes)]
        spread = " | ".join(f"{pick(ratios):.2f}" for pick in (min, statistics.median, max))
        lines.append(f"| {job} | {len(ratios)} | {spread} |")
    return "\n".join(lines)


def _microseconds(us: float) -> str:
    return f"{us:,.{0 if us >= 100 else 1 if us >= 10 else 2}f}"


def _line(row: Record) -> str:
    cells = [
        f"`{row['id']}`",
        _microseconds(row["us"]),
        _microseconds(row["baseline_us"]),
        f"{speedup(row):.2f}",
        f"{row['ceiling_share']:.0%}" if row["ceiling_share"] else "",
    ]
    return f"| {' | '.join(cells)} |\n"


def _table(match: re.Match[str]) -> str:
    opening, name, prefixes, closing = match.groups()
    figures = load(name)
    if prefixes == "ceilings":
        return opening + "{gpu} at commit {commit}; {ceilings}.\n".format(**figures) + closing
    if prefixes == "jobs":
        return f"{opening}\n{_jobs(figures['rows'] + load('sweep')['rows'])}\n\n{closing}"
    rows, preface = figures["rows"], ""
    if prefixes == "losses":
        rows = sorted(rows, key=speedup)
        ratios = [speedup(row) for row in rows]
        preface = (
            f"Of {len(rows)} rows, {sum(ratio >= 1 for ratio in ratios)} win, and the median"
            f" speedup is {statistics.median(ratios):.2f}. These are below {CLEAR_LOSS}:\n\n"
        )
        rows = [row for row in rows if speedup(row) < CLEAR_LOSS]
    else:
        rows = [row for prefix in prefixes.split() for row in rows if row["id"].startswith(prefix)]
    return f"{opening}\n{preface}{HEADER}{''.join(map(_line, rows))}\n{closing}"


def page(path: Path = PAGE) -> str:
    return TABLE.sub(_table, path.read_text())


def draw_chart(figures: Record) -> None:
    from matplotlib import pyplot

    rows = _against_peers(figures["rows"])
    ids, ratios = zip(*((r["id"], speedup(r)) for r in sorted(rows, key=speedup)), strict=True)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    figure, axes = pyplot.subplots(figsize=(8, 0.17 * len(rows) + 1), layout="constrained")
    colors = [WIN if ratio >= 1 else LOSS for ratio in ratios]
    bars = axes.barh(ids, [ratio - 1 for ratio in ratios], left=1, color=colors)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlim=(0.75, 1.3 * ratios[-1]), ylim=(-1, len(rows)))
    axes.set(title=figures["gpu"], xlabel="the best peer's time over ours")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    for path in PAGE, README:
        path.write_text(page(path))
    draw_chart(load("default"))
