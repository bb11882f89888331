"""Weights are converted once, and no stale copy or tracer's constant is ever served."""

import functools
import gc
import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import rtkernels as rk
from rtkernels import compat
from rtkernels.compat import _kept, flashinfer, sgl_kernel
from rtkernels.compat.sgl_kernel import _marlin_layout
from rtkernels.compat.sgl_kernel.scalar_type import scalar_types
from tests.compat.flashinfer.requests import WORKSPACE, offsets
from tests.compat.sgl_kernel.operands import assert_product
from tests.compat.sgl_kernel.test_packed import K, marlin_gemm, marlin_weight
from tests.compat.support import DEVICE, compiled, host, ints, normal
from tests.support import ON_GPU


@pytest.fixture
def doubled():
    """A conversion that counts its runs."""

    @_kept.kept
    def convert(x):
        convert.runs += 1
        return 2 * x

    convert.runs = 0
    return convert


def ones():
    return torch.ones(2, 8, device=DEVICE)


WRITES = {
    "copy_": lambda x: x.copy_(3 * ones()),
    "data": lambda x: x.data[1].fill_(3),
    "new data": lambda x: setattr(x, "data", 3 * ones()),
    "out": lambda x: torch.add(x, 2, out=x),
    "our op": lambda x: rk.scaled_add(x, x, x_scale=2.0, out=x),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_write_is_seen_through_every_view(doubled, write, mode):
    with mode():
        x = torch.nn.Parameter(ones(), requires_grad=False)
        for _ in range(2):
            assert doubled(x).sum() == doubled(x.T).sum() == 32
        assert doubled.runs == 2
        WRITES[write](x)
    assert doubled(x)[1, 0] == doubled(x.T)[0, 1] == 6
    assert doubled.runs == 4


def test_the_source_stays_where_it_is_and_takes_its_copy_along():
    x = ones()
    address = x.data_ptr()
    copy = weakref.ref(_kept.kept(lambda x: x.T)(x))
    assert copy() is not None
    assert x.data_ptr() == address
    del x
    gc.collect()
    assert copy() is None


def test_a_write_that_torch_cannot_see_can_be_told(doubled):
    x = ones()
    alias = sgl_kernel.weak_ref_tensor(x)
    doubled(x)
    alias.fill_(3)
    compat.weights_changed()
    assert (doubled(x) == 6).all()
    assert (doubled(alias) == 6).all()
    x.fill_(4)
    assert (doubled(alias) == 8).all()  # memory that torch does not own is never trusted


class PretendedGraph:
    """Has the calls that the simulator lacks."""

    is_capturing = False

    def capture_end(self):
        PretendedGraph.is_capturing = False

    def replay(self):
        pass


def test_a_replayed_graph_sees_new_weights(doubled, monkeypatch):
    x = ones()
    doubled(x)
    if ON_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = doubled(x).clone()
    else:
        monkeypatch.setattr(torch.cuda, "CUDAGraph", PretendedGraph)
        monkeypatch.setattr(_kept, "_is_capturing", lambda: PretendedGraph.is_capturing)
        monkeypatch.setattr(
            _kept, "_extend_graphs", functools.cache(_kept._extend_graphs.__wrapped__)
        )
        graph, PretendedGraph.is_capturing = PretendedGraph(), True
        y = doubled(x)
        graph.capture_end()
    graph.replay()
    assert (doubled.runs, y[0, 0]) == (1, 2)
    x.data.fill_(3)
    graph.replay()
    assert (doubled.runs, y[0, 0]) == (2, 6)


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_marlin_is_converted_once_for_each_value(rng, monkeypatch, backend):
    conversions, from_tiles = [], _marlin_layout.from_tiles

    def counted(words, bits):
        conversions.append(type(words))
        return from_tiles(words, bits)

    def product(x, tiles, scales):
        return marlin_gemm(x, tiles, scales, scalar_types.uint4b8)

    monkeypatch.setattr(_marlin_layout, "from_tiles", counted)
    product = compiled(product, backend) if backend else product
    x, weight = normal(rng, 3, K, dtype=torch.half), None
    for _ in range(2):
        values, *new = marlin_weight(rng, "gptq", 4)[:3]
        weight = weight or [torch.nn.Parameter(part.clone(), requires_grad=False) for part in new]
        for part, value in zip(weight, new, strict=True):
            part.data.copy_(value)
        for _ in range(3):
            assert_product(product(x, *weight), host(x) @ values, torch.half)
    assert conversions.count(torch.nn.Parameter) == 2


def test_of_a_large_bank_only_the_used_matrices_are_copied(rng, monkeypatch):
    x, bank = normal(rng, 5, 32), normal(rng, 1, 32, 16).expand(2**30, -1, -1)
    y = flashinfer.SegmentGEMMWrapper(WORKSPACE).run(
        x, bank, 2, False, seg_indptr=offsets([2, 3]), weight_indices=ints([2**29, 0])
    )
    assert_product(y, host(x) @ host(bank[0]))


@pytest.mark.parametrize("tracer", ["export", "make_fx"])
def test_constants_of_a_trace_do_not_outlive_it(rng, tracer):
    theta = rng.uniform(100, 200)

    class Rope(torch.nn.Module):
        def forward(self, q, positions):
            return flashinfer.rope.apply_rope_pos_ids(q, q, positions, rope_theta=theta)[0]

    arguments = normal(rng, 3, 2, 32), ints([5, 0, 9])
    if tracer == "export":
        traced = torch.export.export(Rope(), arguments).module()
    else:
        traced = make_fx(Rope(), tracing_mode="fake")(*arguments)
    y = Rope()(*arguments)
    assert type(y) is torch.Tensor
    assert torch.equal(y, traced(*arguments))
