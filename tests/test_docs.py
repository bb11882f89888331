"""The manual's code blocks run, and its links lead somewhere."""

import contextlib
import functools
import re
from pathlib import Path

import pytest

import rtkernels as rk
from benchmarks import report
from docs import make_api
from tests.support import ON_GPU, ROOT, xp

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"```python\n(.*?)```", re.DOTALL)


@functools.cache
def run_blocks(page):
    """A page's blocks run in order, in one namespace."""
    names = {"__name__": __name__, "rk": rk, "xp": xp, "Path": Path}
    with contextlib.chdir(ROOT):
        for code in CODE.findall(page.read_text()):
            exec(code if ON_GPU else code.replace('"cuda"', '"cpu"'), names)
    return names


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.name
)
def test_code_blocks_run(page):
    assert any(hasattr(value, "shape") for value in run_blocks(page).values())


def test_readme_example():
    names = run_blocks(ROOT / "README.md")
    assert names["out"].equal(names["v"].repeat_interleave(4, dim=1))  # one key takes all weight


def test_custom_op_example():
    y = run_blocks(ROOT / "docs/custom-ops.md")["y"]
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


def test_generated_pages_are_current():
    assert make_api.PAGE.read_text() == make_api.page(), "run make docs"
    assert report.PAGE.read_text() == report.page(), "run make docs"


def test_every_measured_row_is_on_the_page_of_figures():
    page = report.PAGE.read_text()
    assert [
        row["id"] for row in report.load("default")["rows"] if f"`{row['id']}`" not in page
    ] == []
