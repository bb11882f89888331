"""The manual's whole examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import rtkernels as rk
from tests.support import ON_GPU, ROOT, xp

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_first_block(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    names = {"__name__": __name__, "rk": rk, "xp": xp, "Path": Path}
    exec(code if ON_GPU else code.replace('"cuda"', '"cpu"'), names)
    return names


def test_readme_example(monkeypatch):
    names = run_first_block("README.md", monkeypatch)
    assert names["out"].equal(names["v"].repeat_interleave(4, dim=1))  # one key takes all weight


def test_custom_op_example(monkeypatch):
    y = run_first_block("docs/custom-ops.md", monkeypatch)["y"]
    assert y.tolist()[1][999] == pytest.approx(0.9991675)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_names_every_op():
    readme = (ROOT / "README.md").read_text()
    modules = {name: getattr(getattr(rk, name), "__module__", "") for name in rk.__all__}
    ops = [name for name, module in modules.items() if ".ops." in module and name.islower()]
    assert [name for name in ops if f"`{name}`" not in readme] == []
