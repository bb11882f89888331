"""Every op on torch tensors, eager and compiled."""

import pytest
import torch

from rtkernels.frameworks import torch_tracing
from tests.conformance.support import (
    Case,
    Foreign,
    assert_identical,
    leaves,
    over_examples,
    over_kinds_of_example,
)
from tests.support import ON_GPU, fetch
from tests.torch_support import from_torch, to_torch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def tensors_of(case):
    return [to_torch(array) for array in case.arrays]


def assert_as_expected(case, results, tensors):
    expected_results, expected_tensors = case.expected()
    assert_identical([from_torch(result) for result in results], expected_results)
    assert_identical([from_torch(tensor) for tensor in tensors], expected_tensors)


def run(function, case, tensors):
    args, options = case.arguments(tensors)
    return leaves(function(*args, **options))


@over_examples
def test_eager(make):
    case = Case(make)
    tensors = tensors_of(case)
    assert_as_expected(case, case(*tensors), tensors)


@over_examples
def test_inference_mode(make):
    case = Case(make)
    with torch.inference_mode():
        tensors = tensors_of(case)
        assert_as_expected(case, case(*tensors), tensors)


@over_examples
def test_parameters_work_and_backward_raises(make):
    case = Case(make)
    tensors = [torch.nn.Parameter(t, t.is_floating_point()) for t in tensors_of(case)]
    results = case(*tensors)
    assert_as_expected(case, results, tensors)
    if any(tensor.requires_grad for tensor in tensors):
        for result in filter(torch.is_floating_point, results):
            with pytest.raises(RuntimeError, match=r"rtkernels\.\w+ .* has no backward"):
                result.backward(torch.empty_like(result))


@over_examples
def test_plain_dlpack(make):
    case = Case(make)
    tensors = tensors_of(case)
    results = case(*map(Foreign, tensors))
    fetched = [from_torch(r.array) if isinstance(r, Foreign) else fetch(r) for r in results]
    assert_identical(fetched, case.expected()[0])


@over_examples
def test_compile_with_dynamic_shapes(make):
    backend = "inductor" if ON_GPU else "aot_eager"  # building C++ for each op would take minutes
    function = Case(make).example.function
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (19, 23, 29):  # sizes that no other axis has, lest torch take them to be tied
        case = Case(make, tokens)
        tensors = tensors_of(case)
        with torch.compiler.set_stance("default" if tokens == 19 else "fail_on_recompile"):
            assert_as_expected(case, run(compiled, case, tensors), tensors)


@over_kinds_of_example
def test_opcheck(make, monkeypatch):
    calls, custom_op = [], torch_tracing.custom_op

    def noting(signature):
        def call(*operands):
            calls.append((custom_op(signature), operands))
            return custom_op(signature)(*operands)

        return call

    monkeypatch.setattr(torch_tracing, "custom_op", noting)
    monkeypatch.setattr(torch.compiler, "is_dynamo_compiling", lambda: not calls)
    case = Case(make)
    case(*tensors_of(case))
    monkeypatch.undo()
    assert set(torch.library.opcheck(*calls[0]).values()) == {"SUCCESS"}


@pytest.mark.gpu
@over_examples
def test_reduce_overhead(make):
    compiled = torch.compile(Case(make).example.function, fullgraph=True, mode="reduce-overhead")
    tensors = tensors_of(Case(make))
    for tensor in tensors:
        torch._dynamo.mark_static_address(tensor)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for seed in range(4):  # a warm-up, the recording, then replays
        case = refill(tensors, Case(make, seed=seed))
        assert_as_expected(case, run(compiled, case, tensors), tensors)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def refill(tensors, case):
    for tensor, values in zip(tensors, tensors_of(case), strict=True):
        tensor.copy_(values)
    return case


@pytest.mark.gpu
@over_examples
def test_side_stream(make):
    case = Case(make, seed=1)
    tensors, values = tensors_of(Case(make)), tensors_of(case)
    case(*tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(5_000_000)  # on any other stream, the op would see the old values
        for tensor, value in zip(tensors, values, strict=True):
            tensor.copy_(value)
        assert_as_expected(case, case(*tensors), tensors)


@pytest.mark.gpu
@over_examples
def test_graph_replays_with_new_values(make):
    tensors, graph = tensors_of(Case(make)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = Case(make)(*tensors)
    for seed in (1, 2):
        case = refill(tensors, Case(make, seed=seed))
        graph.replay()
        assert_as_expected(case, results, tensors)
