"""Makes the plug-ins of this checkout known to an engine, as installing the wheel would."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def declare(folder: Path, others: dict[str, str]) -> None:
    """`folder` must lead PYTHONPATH. `others`, a function for each group, come before ours."""
    groups = {group: {"other": target} for group, target in others.items()}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group, entries in project["entry-points"].items():
        groups.setdefault(group, {}).update(entries)
    lines = []
    for group, entries in groups.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    info = folder / "rtkernels-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: rtkernels\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(lines))
