"""Rewrites the tables and the chart of docs/performance.md: `python -m benchmarks.report`.

The figures come from `benchmarks/figures/NAME.json`, as `python -m benchmarks --json` writes them.
In the page, `<!-- NAME: PREFIX ... -->` opens the table of the rows whose ids start so. In
place of prefixes, `ceilings` gives the card's rates and `losses` the worst rows.
"""

import json
import re
import statistics
from pathlib import Path
from typing import Any

FIGURES = Path(__file__).with_name("figures")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_name("speedups.svg")
TABLE = re.compile(r"(<!-- (\w+): (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADER = "| Row | µs | Baseline µs | Speedup | Of ceiling |\n|---|--:|--:|--:|--:|\n"
CLEAR_LOSS = 0.95

NOT_AGAINST_A_PEER = (
    "prefill/fp8",
    "sparse/",
    "qk_norm_rope/",
    "transfer_kv/",
    "transformers/",
    "host/",
)
WIN, LOSS = "#2a7f62", "#c4453c"

Record = dict[str, Any]


def load(name: str) -> Record:
    return json.loads((FIGURES / f"{name}.json").read_text())


def speedup(row: Record) -> float:
    return row["baseline_us"] / row["us"]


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


def page() -> str:
    return TABLE.sub(_table, PAGE.read_text())


def draw_chart(figures: Record) -> None:
    from matplotlib import pyplot

    rows = [
        row
        for row in figures["rows"]
        if not (row["against_floor"] or row["id"].startswith(NOT_AGAINST_A_PEER))
    ]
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
    PAGE.write_text(page())
    draw_chart(load("default"))
