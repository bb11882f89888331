"""What holds for all of rtkernels.compat."""

import ast
import re

import pytest

import rtkernels as rk
from rtkernels import compat
from rtkernels.compat._refusals import refuse
from tests.support import ROOT, run_python


def nodes(kind):
    for path in (ROOT / "rtkernels" / "compat").rglob("*.py"):
        yield from (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, kind))


def test_the_docs_list_every_refusal():
    calls = (call for call in nodes(ast.Call) if ast.unparse(call.func) == "refuse")
    in_code = {tuple(map(ast.literal_eval, call.args)) for call in calls}
    section = (ROOT / "docs" / "compat.md").read_text().partition("## Refusals")[2]
    rows = re.findall(r"^\| (`.*) \|$", section.partition("\n## ")[0], re.MULTILINE)
    assert {tuple(row.replace("`", "").split(" | ")) for row in rows} == in_code


def test_a_refusal_names_the_call_and_the_argument():
    with pytest.raises(ValueError, match="rtkernels' f does not take x=1: pass 0"):
        refuse("f", "x=1", "pass 0")


def test_only_the_public_api_is_called():
    used = {node.attr for node in nodes(ast.Attribute) if ast.unparse(node.value) == "rk"}
    assert used <= {*rk.__all__, "comm", "serving"}


def test_install_takes_over_imports_only_when_asked():
    run_python("""
        import sys, types
        import pytest
        from rtkernels import compat
        assert "torch" not in sys.modules
        from rtkernels.compat import flashinfer as ours
        assert "flashinfer" not in sys.modules

        sys.modules["flashinfer"] = types.ModuleType("flashinfer")
        with pytest.raises(ImportError, match="flashinfer is already imported"):
            compat.install()
        assert "flashinfer.norm" not in sys.modules and "sgl_kernel" not in sys.modules
        del sys.modules["flashinfer"]

        compat.install("flashinfer")
        assert "sgl_kernel" not in sys.modules
        compat.install()
        import flashinfer.norm
        from flashinfer.norm import rmsnorm
        assert flashinfer is ours and rmsnorm is ours.rmsnorm

        import importlib.metadata, flashinfer.comm.mnnvl, sgl_kernel.flash_attn, torch
        from flash_attn.layers.rotary import apply_rotary_emb
        assert importlib.metadata.version("flash-attn") == "2.8.3"
        assert torch.ops.sgl_kernel.meta_size() == sgl_kernel.meta_size()
    """)


def test_install_rejects_other_libraries():
    with pytest.raises(ValueError, match="libraries has 'triton'; expected some of flashinfer"):
        compat.install("triton")
