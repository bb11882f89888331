"""Programs that `torch.export` saved, in this release and in earlier ones.

tests/data/exported_fields.json has what saved programs may hold: each op's path and fields, and
each bundle's fields. Add to it at each release.
"""

import dataclasses
import json

import pytest
import torch

import rtkernels as rk
from rtkernels.runtime import Bundle
from rtkernels.runtime.op import REGISTRY, stable_key
from tests.conformance.support import EXAMPLES, Case, assert_identical
from tests.support import ROOT, run_python
from tests.torch_support import DEVICE, from_torch, to_torch

RELEASED = json.loads((ROOT / "tests/data/exported_fields.json").read_text())


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def saved_and_loaded(program, path):
    torch.export.save(program, path / "program.pt2")
    return torch.export.load(path / "program.pt2").module()


@pytest.mark.parametrize("make", EXAMPLES, ids=lambda make: make.__name__)
def test_every_op_is_saved_and_loaded(make, tmp_path):
    case = Case(make)
    program = torch.export.export(Module(case), tuple(map(to_torch, case.arrays)))
    program.example_inputs = None  # torch cannot pickle every dtype
    tensors = [to_torch(array) for array in case.arrays]
    results = saved_and_loaded(program, tmp_path)(*tensors)
    for got, expected in zip((results, tensors), case.expected(), strict=True):
        assert_identical([from_torch(tensor) for tensor in got], expected)


@pytest.mark.parametrize("imports", ["rtkernels as rk, torch", "torch, rtkernels as rk"])
def test_a_fresh_process_loads_a_program(imports, tmp_path):
    def layer(x, residual, weight):
        return rk.linear(rk.add_rmsnorm(x, residual)[0], weight)

    inputs = """
        x = torch.arange(256.0, device=DEVICE).view(2, 128).half()
        inputs = x, -x / 2, rk.quantize(x / 64, rk.INT8_ROW)
    """
    exec("if True:" + inputs, globals(), names := {})
    torch.export.save(torch.export.export(Module(layer), names["inputs"]), tmp_path / "layer.pt2")
    output = run_python(f"""
        import {imports}
        DEVICE, layer = "{DEVICE}", torch.export.load("{tmp_path}/layer.pt2").module(){inputs}
        print(layer(*inputs).tolist())
    """)
    exec("if True:" + inputs, globals(), names)
    assert json.loads(output) == layer(*names["inputs"]).tolist()


def test_a_program_of_the_first_release_runs(tmp_path):
    """It holds the module that the op was in, and only the fields that there were."""
    x, rows = torch.randn(4, 64, device=DEVICE), torch.tensor([2, 0], device=DEVICE)
    program = torch.export.export(Module(rk.gather_rows), (x, rows))
    (node,) = program.graph.find_nodes(
        op="call_function", target=torch.ops.rtkernels.gather_rows.default
    )
    template = '["rtkernels.ops.indexing.GatherRows", [{"read": 0}, {"read": 1}, null]]'
    node.update_arg(3, template)
    assert torch.equal(saved_and_loaded(program, tmp_path)(x, rows), x[[2, 0]])


def test_fields_are_only_added_at_the_end_and_with_defaults():
    declared = {path: REGISTRY[stable_key(path)] for path in RELEASED["ops"]} | Bundle._classes
    for name, released in (RELEASED["ops"] | RELEASED["bundles"]).items():
        fields, count = dataclasses.fields(declared[name]), len(released.split())
        assert [field.name for field in fields[:count]] == released.split(), name
        assert all(field.default is not dataclasses.MISSING for field in fields[count:]), name


def test_no_two_ops_share_a_key():
    def descendants(kind):
        return {kind}.union(*map(descendants, kind.__subclasses__()))

    ours = {op for op in descendants(rk.Op) - {rk.Op} if op.__module__.startswith("rtkernels.")}
    assert {REGISTRY[op._key] for op in ours} == ours
