import ctypes
import types

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.comm.collectives import AllReduce, Redistribute
from rtkernels.comm.group import Group, Status
from tests.comm.ranks import Team, on_ranks
from tests.reference import norm as reference
from tests.support import (
    ON_GPU,
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    normal,
    poisoned,
    rounding_error,
    xp,
)

PEERS = Team(2), Team(3), Team(4)
NCCL = Team(2, "nccl"), Team(4, "nccl")


def draw(comm, rng, shape, dtype="bfloat16"):
    """This rank's array, and every rank's in float64."""
    values = rng.standard_normal((comm.size, *shape), np.float32).astype(dtype)
    return device(values[comm.rank]), values.astype(np.float64)


def assert_is_sum(comm, y, terms):
    slack = comm.size * rounding_error("float32")
    assert_close(y, terms.sum(0), atol=slack * np.abs(terms).sum(0))


@pytest.mark.parametrize("shape", [(0, 8), (8,), (5, 4096), (3, 131, 1024)], ids=str)
@on_ranks(*PEERS, *NCCL)
def test_all_reduce(comm, rng, shape):
    x, terms = draw(comm, rng, shape)
    y = comm.all_reduce(x)
    assert_is_sum(comm, y, terms)
    assert comm.all_reduce(x, out=x) is x
    assert_same_bits(x, y)
    return fetch(y).tobytes()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@on_ranks(Team(2), Team(2, "nccl"))
def test_other_dtypes_at_an_odd_size(comm, rng, dtype):
    x, terms = draw(comm, rng, (4099,), dtype)
    out = Padded(x.shape, dtype, shift=1)
    assert_is_sum(comm, comm.all_reduce(x, out=out.array), terms)
    out.assert_padding_untouched()


@on_ranks(Team(4))
def test_bits_depend_on_neither_size_nor_alignment(comm, rng):
    """The whole takes two shots, its start takes one, and rank 1 goes by the element."""
    x, _ = draw(comm, rng, (400_008,))
    shifted = assign(Padded(x.shape, x.dtype, shift=int(comm.rank == 1)).array, fetch(x))
    whole = comm.all_reduce(shifted, batch_invariant=True)
    assert_same_bits(comm.all_reduce(x[:1000]), whole[:1000])
    assert_same_bits(comm.all_reduce(x), whole)


@on_ranks(Team(2), *([Team(4)] if ON_GPU else []))
def test_more_than_the_workspace_holds(comm, rng):
    x, terms = draw(comm, rng, (9 * 2**20 + 8 if ON_GPU else 2**21 + 16392,))
    assert_is_sum(comm, comm.all_reduce(x), terms)


@on_ranks(Team(2, "auto"))
def test_both_engines_in_one_communicator(comm, rng):
    assert comm.engines == ("peer", "nccl")
    for count in (8, 5 * 2**20, 8):
        x, terms = draw(comm, rng, (count,))
        assert_is_sum(comm, comm.all_reduce(x), terms)
        exact = device(terms.sum(0), "bfloat16")
        assert_same_bits(comm.all_reduce(x, batch_invariant=True), exact)


@on_ranks(Team(4), Team(4, "nccl"))
def test_partial_sums_may_pass_the_dtype(comm, rng):
    x = device(np.full(4 * 1024, [6e4, 6e4, -6e4, -5e4][comm.rank]), "float16")
    for y in (comm.all_reduce(x), comm.reduce_scatter(x)):
        assert (host(y) == 60000 - 49984).all()


@pytest.mark.skipif(ON_GPU, reason="a GPU has the real one")
def test_nccl_is_given_float32():
    def add_two_more(kind, dtype, count, stream, x, y):
        x, y = (np.ctypeslib.as_array((ctypes.c_float * count).from_address(at)) for at in (x, y))
        assert dtype == "float32"
        y[:] = x + 6e4 - 5.9e4

    group = Group(0, 3, 1, None, Status(), nccl=types.SimpleNamespace(run=add_two_more))
    x = device(np.arange(9) * 6e3, "float16")
    assert_close(AllReduce.call(x, group.name, False, None), host(x) + 1e3)
    assert_close(Redistribute.call(x, group.name, "reduce_scatter", False, None), host(x)[:3] + 1e3)


@on_ranks(Team(3), Team(4), *NCCL)
def test_reduce_scatter(comm, rng):
    x, terms = draw(comm, rng, (3 * comm.size, 2048))
    own = terms[:, 3 * comm.rank : 3 * comm.rank + 3]
    assert_is_sum(comm, comm.reduce_scatter(x), own)


@on_ranks(Team(3), Team(4), *NCCL)
def test_all_gather_and_all_to_all(comm, rng):
    size, rank = comm.size, comm.rank
    values = rng.integers(-(2**62), 2**62, (size, size * 3, 401))
    x, out = device(values[rank]), poisoned((size * size * 3, 401), "int64")
    np.testing.assert_array_equal(fetch(comm.all_gather(x, out=out)), np.concatenate(values))
    expected = np.concatenate(values[:, 3 * rank : 3 * rank + 3])
    np.testing.assert_array_equal(fetch(comm.all_to_all(x)), expected)


@pytest.mark.parametrize("shape", [(3, 4096), (100, 4096), (130, 1024), (2, 3, 64)], ids=str)
@on_ranks(*([Team(2)] if ON_GPU else []), Team(4), Team(2, "nccl"))
def test_fused_norm_has_the_bits_of_its_parts(comm, rng, shape):
    x, _ = draw(comm, rng, shape)
    residual, weight = normal(rng, shape, "bfloat16"), normal(rng, shape[-1:], "bfloat16")
    options = dict(eps=1e-5, weight_offset=1.0)
    expected, sums = rk.add_rmsnorm(comm.all_reduce(x), device(fetch(residual)), weight, **options)
    y, updated = comm.all_reduce_add_rmsnorm(x, residual, weight, out=x, **options)
    assert (y is x, updated is residual) == (True, True)
    assert_same_bits(residual, sums)
    assert_same_bits(y, expected)
    assert_close(y, reference.rmsnorm(host(residual), host(weight), **options), atol=1e-5)
    return fetch(y).tobytes()


@on_ranks(Team(2))
def test_fused_norm_quantizes(comm, rng):
    x, _ = draw(comm, rng, (2, 1024))
    residual = normal(rng, x.shape, x.dtype)
    expected, _ = rk.add_rmsnorm(comm.all_reduce(x), device(fetch(residual)), quant=rk.FP8_GROUP)
    y, _ = comm.all_reduce_add_rmsnorm(x, residual, quant=rk.FP8_GROUP)
    assert_same_bits(y.values, expected.values)
    assert_same_bits(y.scales, expected.scales)


@on_ranks(Team(4))
def test_calls_of_many_sizes_follow_each_other_without_a_wait(comm, rng):
    drawn = [draw(comm, rng, (8 * count,)) for count in rng.integers(1, 3000, 30)]
    for y, (_, terms) in zip([comm.all_reduce(x) for x, _ in drawn], drawn, strict=True):
        assert_is_sum(comm, y, terms)


@pytest.mark.gpu
@on_ranks(Team(2), Team(4), Team(2, "nccl"))
def test_a_graph_replays_with_new_values(comm, rng):
    x, _ = draw(comm, rng, (4 * comm.size, 4096))
    with xp.cuda.Stream() as stream:
        comm.all_gather(comm.reduce_scatter(x)), comm.all_reduce(x)  # NCCL connects on first use
        stream.begin_capture()
        results = comm.all_reduce(x), comm.all_gather(comm.reduce_scatter(x))
        graph = stream.end_capture()
        for _ in range(3):
            values, terms = draw(comm, rng, x.shape)
            assign(x, fetch(values))
            graph.launch(stream)
            for y in results:
                assert_is_sum(comm, y, terms)
            comm.all_reduce(values)


@on_ranks(Team(2))
def test_wrong_arguments_are_refused_before_any_rank_waits(comm, rng):
    x = normal(rng, (6, 8), "bfloat16")
    for error, message, call in [
        (TypeError, "x has dtype int32", lambda: comm.all_reduce(xp.zeros(4, "int32"))),
        (ValueError, "must be dense", lambda: comm.all_reduce(x[:, :4])),
        (ValueError, "out has shape", lambda: comm.all_reduce(x, out=x[:2])),
        (ValueError, "multiple of the 2 ranks", lambda: comm.reduce_scatter(x[:3])),
        (ValueError, "x has shape", lambda: comm.all_gather(xp.zeros((), "int32"))),
        (ValueError, "overlap", lambda: comm.all_to_all(x, out=x)),
        (ValueError, "residual has shape", lambda: comm.all_reduce_add_rmsnorm(x, x[:1])),
    ]:
        if comm.rank == 0:
            with pytest.raises(error, match=message):
                call()
    assert_close(comm.all_reduce(x), 2 * host(x))


@on_ranks(Team(2, "nccl"))
def test_nccl_cannot_be_batch_invariant(comm, rng):
    with pytest.raises(ValueError, match="only NCCL"):
        comm.all_reduce(xp.ones(4, "float32"), batch_invariant=True)
