"""Imports and includes point one way, and never in a circle."""

import ast
import graphlib
import re

import pytest

from tests.support import ROOT

PACKAGE, KERNELS = ROOT / "rtkernels", ROOT / "kernels_cu"

# What each subpackage may import of ours, besides itself. "" is the public API.
ALLOWED_IMPORTS = {
    "runtime": set(),
    "backends": {"runtime"},
    "frameworks": {"runtime", "backends"},
    "ops": {"runtime"},
    "comm": {"runtime", "backends", "ops"},
    "serving": {"runtime", "backends", "ops"},
    "tools": {"runtime", "backends", "transformers", ""},
    "compat": {"", "checkpoints", "comm", "serving"},
    "checkpoints": {""},
    "engines": {"", "checkpoints"},
    "transformers": {"", "checkpoints"},
}
KNOW_TORCH = {"checkpoints", "engines", "frameworks", "compat", "transformers"}

# The families that each one builds on, in Python and in CUDA.
BUILDS_ON = {
    "common": set(),
    "quant": set(),
    "kv_cache": set(),
    "sampling": set(),
    "hyper": {"norm"},
    "lora": set(),
    "activation": {"quant"},
    "norm": {"activation", "quant"},
    "rope": {"kv_cache", "linear", "norm"},
    "attention": {"kv_cache", "quant"},
    "mla": {"attention", "kv_cache"},
    "sparse": {"attention", "sampling"},
    "recurrent": {"activation"},
    "linear": {"activation", "norm", "quant"},
    "moe": {"activation", "linear", "quant"},
    "speculative": {"sampling"},
    "comm": {"moe", "norm", "quant"},
    "serving": set(),
}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports(nodes):
    """Pairs of the module that a statement names, and the one that it loads."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield node.module, inner if inner in MODULES else node.module


def named_modules(path):
    return [named for named, _ in imports(ast.walk(ast.parse(path.read_text())))]


def includes(path):
    names = re.findall(r'^#include "(.+/.+)"', path.read_text(), re.MULTILINE)
    return [KERNELS / name for name in names]


def folders(parent):
    return {path.name for path in parent.iterdir() if any(path.glob("*.*"))} - {"__pycache__"}


def test_every_folder_has_its_place():
    assert folders(PACKAGE) == set(ALLOWED_IMPORTS)
    assert folders(KERNELS) == set(BUILDS_ON) == folders(PACKAGE / "ops") | {"comm", "serving"}
    assert folders(ROOT / "tests/ops") == folders(PACKAGE / "ops") - {"common"}
    assert [path.name for path in (PACKAGE / "ops").glob("*.py")] == ["__init__.py"]


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_imports_point_one_way(package):
    for path in (PACKAGE / package).rglob("*.py"):
        for module in named_modules(path):
            top, _, rest = module.partition(".")
            if top == "rtkernels":
                assert rest.partition(".")[0] in {package, *ALLOWED_IMPORTS[package]}, path
            assert top != "jax" or package in ("frameworks", "compat"), path
            assert top != "torch" or package in KNOW_TORCH, path


@pytest.mark.parametrize("family", BUILDS_ON)
def test_families_meet_in_common_or_through_init(family):
    folder = PACKAGE / family if family in ALLOWED_IMPORTS else PACKAGE / "ops" / family
    for path in folder.rglob("*.py"):
        for module in named_modules(path):
            found = re.match(r"rtkernels\.ops\.(\w+)(.*)", module)
            if found and found[1] not in (family, "common"):
                assert found[1] in BUILDS_ON[family], (path, module)
                assert not found[2], (path, module)


@pytest.mark.parametrize("family", BUILDS_ON)
def test_includes_point_one_way(family):
    for path in (KERNELS / family).rglob("*.cu*"):
        for header in includes(path):
            assert header.is_file(), (path, header)
            owner = header.relative_to(KERNELS).parts[0]
            assert owner in {family, "common", *BUILDS_ON[family]}, (path, header)
            if re.fullmatch(r"sm\d+", header.parent.name):
                assert path.parent.name == header.parent.name, (path, header)


def test_no_circles():
    """Among the imports that run when a module loads, among families, and among headers."""
    loads = {
        name: {loaded for _, loaded in imports(ast.parse(path.read_text()).body)}
        for name, path in MODULES.items()
    }
    headers = {path: includes(path) for path in KERNELS.rglob("*.cu*")}
    for graph in (loads, BUILDS_ON, headers):
        assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)
