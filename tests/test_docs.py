"""The manual's code blocks run, and its links lead somewhere."""

import contextlib
import functools
import re

import pytest

import rtkernels as rk
from benchmarks import report
from docs import make_api
from tests.support import ON_GPU, ROOT, run_python, xp

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"```python\n(.*?)```", re.DOTALL)


# What must hold once a page's code has run, besides that it has made an array.
OUTCOMES = {
    "README.md": "out.equal(v.repeat_interleave(4, dim=1))",  # one key takes all the weight
    "custom-ops.md": "abs(y.tolist()[1][999] - 0.9991675) < 1e-6",
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.name
)
def test_code_blocks_run_in_a_fresh_process(page, tmp_path):
    """In order, with only the two imports that docs/conventions.md names."""
    code = "".join(CODE.findall(page.read_text()))
    lines = [
        f"import rtkernels as rk, {xp.__name__} as xp",
        code if ON_GPU else code.replace('"cuda"', '"cpu"'),
        "assert any(hasattr(value, 'shape') for value in list(globals().values()))",
        f"print({OUTCOMES.get(page.name, True)})",
    ]
    with contextlib.chdir(ROOT):
        output = run_python("\n".join(lines), RTKERNELS_TUNING_DIR=str(tmp_path))
    assert output.splitlines()[-1] == "True"


@functools.cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("name", ["architecture.md", "adding-an-op.md", "custom-ops.md"])
def test_the_files_that_contributors_are_sent_to_exist(name):
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|cuh?))`", (ROOT / "docs" / name).read_text())
    folders = ROOT, ROOT / "rtkernels", ROOT / "kernels_cu"
    assert paths
    assert [path for path in paths if not any((f / path).exists() for f in folders)] == []


def test_readme_names_every_op():
    readme = (ROOT / "README.md").read_text()
    modules = {name: getattr(getattr(rk, name), "__module__", "") for name in rk.__all__}
    ops = [name for name, module in modules.items() if ".ops." in module and name.islower()]
    assert [name for name in ops if f"`{name}`" not in readme] == []


def test_generated_pages_are_current():
    assert make_api.PAGE.read_text() == make_api.page(), "run make docs"
    for page in report.PAGE, report.README:
        assert page.read_text() == report.page(page), "run make docs"


def test_every_measured_row_is_on_the_page_of_figures():
    page = report.PAGE.read_text()
    assert [
        row["id"] for row in report.load("default")["rows"] if f"`{row['id']}`" not in page
    ] == []
