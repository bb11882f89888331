"""What holds for every op in any framework."""

import concurrent.futures
import contextlib
import inspect
import logging

import pytest

import rtkernels as rk
from rtkernels.runtime.op import REGISTRY
from tests.conformance.guards import intercepted
from tests.conformance.support import EXAMPLES, Case, assert_identical, over_examples
from tests.support import ON_GPU, device, fetch, xp

# These need other ranks, or memory that is no array of the call's framework. test_stateful.py
# strains them, and tests/serving/test_transfer.py the last. FastDeploy's are private to its module.
OPS_WITH_OWN_TESTS = (
    "rtkernels.compat.fastdeploy_ops.",
    "rtkernels.comm.",
    "rtkernels.serving.pinned.",
    "rtkernels.serving.signals.",
    "rtkernels.serving.transfer.TransferKvByAddress",
)


def ops_called_by(case):
    called = set()

    def note(framework, call, arrays):
        called.add(type(call.op))
        return framework.skip(call, arrays)

    with intercepted(note):
        case(*map(device, case.arrays))
    return called


def test_every_op_has_an_example():
    paths = {op: f"{op.__module__}.{op.__name__}" for op in REGISTRY.values()}
    ours = {op for op, path in paths.items() if path.startswith("rtkernels.")}
    ours -= {op for op, path in paths.items() if path.startswith(OPS_WITH_OWN_TESTS)}
    assert ours - set().union(*(ops_called_by(Case(make)) for make in EXAMPLES)) == set()


@pytest.mark.parametrize("name", rk.__all__)
def test_public_names_are_documented(name):
    assert inspect.getdoc(getattr(rk, name))


@over_examples
def test_zero_tokens(make):
    results, _ = Case(make, tokens=0).expected()
    usual, _ = Case(make).expected()
    assert [(r.dtype, r.ndim) for r in results] == [(r.dtype, r.ndim) for r in usual]


@over_examples
def test_threads_on_their_own_streams_agree(make):
    cases = [Case(make, seed=seed) for seed in range(4)]

    def run(case):
        with xp.cuda.Stream(non_blocking=True) if ON_GPU else contextlib.nullcontext():
            return [case.expected()[0] for _ in range(3)]

    with concurrent.futures.ThreadPoolExecutor(len(cases)) as pool:
        for case, repeats in zip(cases, pool.map(run, cases), strict=True):
            for results in repeats:
                assert_identical(results, case.expected()[0])


@over_examples
def test_precompile_changes_nothing_and_leaves_nothing_to_build(make, caplog):
    case = Case(make)
    arrays = [device(array) for array in case.arrays]
    assert rk.precompile(case, *arrays) >= 1
    assert_identical([fetch(array) for array in arrays], case.arrays)
    with caplog.at_level(logging.INFO, "rtkernels"):
        case(*arrays)
    assert caplog.messages == []


@over_examples
def test_an_array_of_the_wrong_dtype_is_named(make):
    case = Case(make)
    for wrong in range(len(case.arrays)):
        arrays = [device(a, "complex64" if i == wrong else None) for i, a in enumerate(case.arrays)]
        with pytest.raises(TypeError, match="complex64"):
            case(*arrays)
