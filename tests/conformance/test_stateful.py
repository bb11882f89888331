"""The strains of the other files, for the ops that need a communicator, a signal or host values."""

import concurrent.futures
import contextlib
import functools
import inspect

import numpy as np
import pytest

import rtkernels as rk
from tests.comm.ranks import Team, on_ranks
from tests.conformance import test_registry, test_strain
from tests.conformance.examples import Example, random
from tests.conformance.support import Case, assert_identical
from tests.support import ON_GPU, device, fetch, xp

WIDTH, EXPERTS = 1024, 8


def expert_ids(rng, tokens):
    return rng.integers(-1, EXPERTS, (tokens, 3), "int32")


def all_reduce(comm, rng, tokens):
    return Example(comm.all_reduce, random(rng, (tokens, WIDTH)))


def all_reduce_add_rmsnorm(comm, rng, tokens):
    x, residual = random(rng, (2, tokens, WIDTH))
    return Example(comm.all_reduce_add_rmsnorm, x, residual, random(rng, WIDTH))


def reduce_scatter(comm, rng, tokens):
    return Example(comm.reduce_scatter, random(rng, (comm.size * tokens, 8)))


def all_gather(comm, rng, tokens):
    return Example(comm.all_gather, random(rng, (tokens, 8)))


def all_to_all(comm, rng, tokens):
    return Example(comm.all_to_all, random(rng, (comm.size * tokens, 8)))


def dispatch(comm, rng, tokens):
    arrays = random(rng, (tokens, 8)), random(rng, (tokens, 3), "float32"), expert_ids(rng, tokens)
    return Example(comm.dispatch, *arrays, num_experts=EXPERTS, max_tokens=tokens + 1)


def combine(comm, rng, tokens):
    def call(y, ids):
        return comm.combine(y, rk.comm.Dispatched(y, None, ids, 0, tokens))

    rows = comm.size * (tokens + 1)
    return Example(call, random(rng, (rows, 8)), expert_ids(rng, rows))


def post(signal, rng, tokens):
    return Example(signal.post, random(rng, (tokens, 8)), layer=np.array(1, "int32"))


def upload_small(_, rng, tokens):
    values = random(rng, (min(tokens, 100), 8), "float32")
    return Example(functools.partial(rk.serving.upload_small, values), np.zeros_like(values))


COLLECTIVES = [all_reduce, all_reduce_add_rmsnorm, reduce_scatter, all_gather, all_to_all]
COLLECTIVES += [dispatch, combine]

# These two would hold a lock, or import torch, on every rank.
ONE_PROCESS_STRAINS = [
    test_strain.test_rows_beyond_32_bit_offsets,
    test_strain.test_an_array_from_elsewhere_is_refused_with_nothing_changed,
]
STRAINS = [
    test_strain.test_nothing_outside_an_array_is_read_or_written,
    test_strain.test_wild_indices_stay_inside_and_leave_the_op_working,
    test_strain.test_a_wrong_rank_or_size_is_refused_or_stays_inside,
    test_strain.test_int64_indices_are_never_taken_for_int32,
    test_strain.test_scratch_grows_no_faster_than_the_job,
    test_strain.test_many_tokens,
    test_strain.test_out_of_memory_changes_nothing_and_the_next_call_works,
    test_registry.test_zero_tokens,
    test_registry.test_an_array_of_the_wrong_dtype_is_named,
]


def run(strain, example, owner, rng):
    with pytest.MonkeyPatch.context() as monkeypatch:
        given = dict(make=functools.partial(example, owner), rng=rng, monkeypatch=monkeypatch)
        strain(*(given[name] for name in inspect.signature(strain).parameters))


def alone():
    return rk.comm.Communicator(lambda message: [message])


@pytest.mark.parametrize("example", COLLECTIVES)
@on_ranks(Team(2), Team(2, "nccl"))
def test_collectives_between_ranks(comm, rng, example):
    for strain in STRAINS:
        run(strain, example, comm, rng)


@pytest.mark.parametrize("strain", ONE_PROCESS_STRAINS)
@pytest.mark.parametrize("example", COLLECTIVES)
def test_collectives_of_one_rank(rng, example, strain):
    with alone() as comm:
        run(strain, example, comm, rng)


@pytest.mark.parametrize("strain", STRAINS + ONE_PROCESS_STRAINS)
@pytest.mark.parametrize("example", [post, upload_small])
def test_host_ops(rng, example, strain):
    with rk.serving.LayerSignal(2) as signal:
        run(strain, example, signal, rng)


@pytest.mark.gpu
@pytest.mark.parametrize("example", COLLECTIVES)
def test_host_arrays_are_refused(example):
    with alone() as comm:
        case = Case(functools.partial(example, comm))
        with pytest.raises((TypeError, ValueError), match="host"):
            case(*case.arrays)


@on_ranks(Team(2), Team(2, "nccl"))
def test_a_rank_that_runs_out_of_memory_can_still_join(comm, rng):
    x = device([comm.rank + 1] * 8, "bfloat16")
    if comm.rank == 0:
        with (
            pytest.MonkeyPatch.context() as monkeypatch,
            pytest.raises(test_strain.OUT_OF_MEMORY),
            test_strain.no_memory_left(monkeypatch),
        ):
            comm.all_reduce(x)
    assert fetch(comm.all_reduce(x)).tolist() == [3] * 8


def test_threads_with_their_own_communicators_and_streams_agree():
    def results(seed):
        stream = xp.cuda.Stream(non_blocking=True) if ON_GPU else contextlib.nullcontext()
        with alone() as comm, stream:
            cases = [Case(functools.partial(example, comm), seed=seed) for example in COLLECTIVES]
            return [result for case in cases for result in case.expected()[0]]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for seed, got in enumerate(list(pool.map(results, range(4)))):
            assert_identical(got, results(seed))
