"""Every op under strain: wild indices, wrong arrays, large sizes and too little memory.

The simulator checks each load too. On a GPU, `compute-sanitizer` does that for this file.
"""

import contextlib
import traceback

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime.recording import record
from rtkernels.runtime.spec import HostSpec
from tests.conformance.guards import intercepted, run_guarded
from tests.conformance.support import Case, assert_identical, over_examples
from tests.support import ON_GPU, assign, device, fetch, huge, xp

MANY_TOKENS = 20_000 if ON_GPU else 50
FAR = 2**32
OUT_OF_MEMORY = xp.cuda.memory.OutOfMemoryError if ON_GPU else MemoryError


def with_entry(entries, index, entry):
    return [*entries[:index], entry, *entries[index + 1 :]]


@over_examples
def test_nothing_outside_an_array_is_read_or_written(make):
    case = Case(make)
    assert_identical(run_guarded(case, case.arrays), case.expected()[0])


def wild_versions(rng, array):
    """Index arrays that are all at an extreme, then mixed, then only a little out of range."""
    limits = np.iinfo(array.dtype)
    extremes = [limits.min, limits.min + 1, -2, -1, 2**24 + 1, 2**30, limits.max - 1, limits.max]
    yield from (np.full_like(array, extreme) for extreme in (limits.min, limits.max))
    for _ in range(3):
        wild = rng.choice(extremes, array.shape).astype(array.dtype)
        yield np.where(rng.random(array.shape) < 0.4, wild, array)
        yield rng.integers(-9, 2 * array.max(initial=9), array.shape).astype(array.dtype)


@over_examples
def test_wild_indices_stay_inside_and_leave_the_op_working(make, rng):
    case = Case(make)
    expected, _ = case.expected()
    for index, array in enumerate(case.arrays):
        if array.dtype in (np.int32, np.int64) and array.max(initial=0) < 2**30:
            for wild in wild_versions(rng, array):
                run_guarded(case, with_entry(case.arrays, index, np.asarray(wild)))
    assert_identical(case.expected()[0], expected)


def misshapen_versions(array):
    yield array[None]
    yield np.stack([array, array], axis=-1)
    if array.ndim:
        yield np.asarray(array.flat[0])
        yield array[0, ...]
    for axis, size in enumerate(array.shape):
        yield array.take(np.arange(size - 1), axis)
        yield array.take(np.arange(0), axis)


def kernels_of(case, arrays):
    return {kernel for _, kernel in record(case, arrays, device=rk.device_info())}


def is_taken(case, arrays):
    """Whether an op takes these device arrays with its usual kernels; others take long to build.

    A refusal must come from a `raise` of ours, and not from Python, as for unpacking a shape.
    """
    try:
        return kernels_of(case, arrays) <= kernels_of(case, [*map(device, case.arrays)])
    except (TypeError, ValueError) as error:
        if not traceback.extract_tb(error.__traceback__)[-1].line.startswith("raise "):
            raise
        return False


@over_examples
def test_a_wrong_rank_or_size_is_refused_or_stays_inside(make):
    case = Case(make)
    for index, array in enumerate(case.arrays):
        for misshapen in misshapen_versions(array):
            arrays = with_entry(case.arrays, index, misshapen)
            if is_taken(case, [*map(device, arrays)]):
                run_guarded(case, arrays)


def assert_refused_or_as_usual(case, index, replacement):
    arrays = with_entry([*map(device, case.arrays)], index, replacement)
    if is_taken(case, arrays):
        assert_identical([fetch(result) for result in case(*arrays)], case.expected()[0])


@over_examples
def test_int64_indices_are_never_taken_for_int32(make):
    case = Case(make)
    for index, array in enumerate(case.arrays):
        if array.dtype == np.int32:
            assert_refused_or_as_usual(case, index, device(array, "int64"))


@over_examples
def test_rows_beyond_32_bit_offsets(make):
    case = Case(make)
    with huge(4 * (FAR + FAR // 8), "uint8") as memory:
        for index, array in enumerate(case.arrays):
            if array.ndim > 1 and len(array) > 1 and array.itemsize <= 4:
                stride = -(-FAR // (len(array) - 1) // 256) * 256 * array.itemsize
                strides = stride, *device(array).strides[1:]
                far = xp.lib.stride_tricks.as_strided(
                    memory.view(f"uint{8 * array.itemsize}"), array.shape, strides
                )
                assert_refused_or_as_usual(case, index, assign(far.view(array.dtype), array))


def may_stay_on_host(case, arrays):
    """The indices of the arguments that are taken from any framework's host memory."""
    found = set()

    def note(framework, call, given):
        found.update(id(a) for a, s in zip(given, call.inputs, strict=True) if type(s) is HostSpec)
        return framework.skip(call, given)

    with intercepted(note):
        case(*arrays)
    return {index for index, array in enumerate(arrays) if id(array) in found}


@over_examples
def test_an_array_from_elsewhere_is_refused_with_nothing_changed(make):
    from tests.torch_support import to_torch

    case = Case(make)
    arrays = [device(array) for array in case.arrays]
    spared = may_stay_on_host(case, arrays) if len(arrays) > 1 else {0}
    for index, array in enumerate(case.arrays):
        if index in spared:
            continue
        stranger = array.copy() if ON_GPU else to_torch(array)
        with pytest.raises((TypeError, ValueError), match=r"framework|device|host"):
            case(*with_entry(arrays, index, stranger))
    assert_identical([fetch(array) for array in arrays], case.arrays)


def bytes_of(case):
    """What a case's arguments and results take, and what its scratch does."""
    job, scratch = [], []

    def count(framework, call, arrays):
        sizes = [spec.size * spec.dtype.itemsize for spec in call.plan(rk.device_info()).arrays]
        job.extend(sizes[: len(call.arrays)])
        scratch.extend(sizes[len(call.arrays) :])
        return framework.skip(call, arrays)

    with intercepted(count):
        case(*map(device, case.arrays))
    return sum(job), sum(scratch)


@over_examples
def test_scratch_grows_no_faster_than_the_job(make):
    (job, scratch), (large_job, large_scratch) = (bytes_of(Case(make, n)) for n in (300, 3000))
    assert large_scratch <= 1.1 * max(large_job / job, 10) * (scratch + job)


@over_examples
def test_many_tokens(make):
    case = Case(make, MANY_TOKENS)
    assert_identical(run_guarded(case, case.arrays), case.expected()[0])


@contextlib.contextmanager
def no_memory_left(monkeypatch):
    if ON_GPU:
        pool = xp.cuda.MemoryPool()
        pool.set_limit(size=1)
        with xp.cuda.using_allocator(pool.malloc):
            yield
    else:
        empty = np.empty
        with monkeypatch.context() as patch:
            patch.setattr(np, "empty", lambda *_: empty(2**60, "uint8"))
            yield


@over_examples
def test_out_of_memory_changes_nothing_and_the_next_call_works(make, monkeypatch):
    case = Case(make)
    expected, _ = case.expected()
    arrays = [device(array) for array in case.arrays]
    try:
        with no_memory_left(monkeypatch):
            results = case(*arrays)  # an op that allocates nothing succeeds
    except OUT_OF_MEMORY:
        assert_identical([fetch(array) for array in arrays], case.arrays)
        results = case(*arrays)
    assert_identical([fetch(result) for result in results], expected)


def test_a_result_larger_than_memory_raises_and_the_next_call_works():
    row = device(np.ones(2**16), "float32")
    with pytest.raises(OUT_OF_MEMORY):
        rk.rmsnorm(xp.broadcast_to(row, (2**31 - 1, 2**16)))
    np.testing.assert_allclose(fetch(rk.rmsnorm(row)), 1, rtol=1e-5)
