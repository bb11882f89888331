"""Making and closing communicators, and ranks that fail."""

import gc
import os
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.comm import CommError, Communicator, connection, workspaces
from rtkernels.comm.group import Group
from tests.support import ON_GPU, host, xp

ENGINES = ["peer", pytest.param("nccl", marks=pytest.mark.gpu)]
TIMEOUT = 1.0
PATIENCE = 60.0


def ones():
    return xp.ones(16384, "float32")


def alone(message):
    return [message]


def impatient(gather, engine="peer", *, warm=True):
    """Connects and compiles at leisure, since processes start at their own pace."""
    comm = Communicator(gather.branch("comm"), engine=engine, timeout=PATIENCE)
    if warm:
        assert (host(comm.all_reduce(ones())) == gather.size).all()
    group = Group.named(comm._group)
    group.timeout = TIMEOUT
    if group.nccl:
        group.nccl._timeout = TIMEOUT
    rk.comm.collectives.AllReduce._plans.clear()
    gather()
    return comm


def assert_has_failed(comm, message):
    for call in (comm.check, lambda: comm.all_reduce(ones()), comm.close):
        with pytest.raises(CommError, match=message):
            call()
    assert host(rk.rmsnorm(ones(), eps=0.0)) == pytest.approx(1)  # the GPU still works


def lose_a_rank(gather, engine, dies):
    comm = impatient(gather, engine)
    if gather.rank == 0:
        y = host(comm.all_reduce(ones()))
        assert engine == "nccl" or np.isnan(y).all()
        assert_has_failed(comm, "NCCL" if engine == "nccl" else "rank 1 did not join")
    elif dies:
        os._exit(1)
    if not dies:
        gather()
    return True


@pytest.mark.parametrize("dies", [False, True], ids=["absent", "dead"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_lost_rank_gives_the_others_an_error(ranks, engine, dies):
    assert ranks.run(2, lose_a_rank, engine, dies) == [True, None if dies else True]


def miss_the_first_call(gather):
    comm = impatient(gather, "nccl", warm=False)
    if gather.rank == 0:
        with pytest.raises(CommError, match="NCCL"):  # noqa: PT012
            host(comm.all_reduce(ones()))
            comm.check()
        assert_has_failed(comm, "NCCL")
    gather()
    return True


@pytest.mark.gpu
def test_a_rank_that_misses_the_call_in_which_nccl_connects(ranks):
    assert all(ranks.run(2, miss_the_first_call))


def miss_a_replay(gather, engine):
    comm, x = impatient(gather, engine), ones()
    with xp.cuda.Stream() as stream:
        stream.begin_capture()
        for _ in range(20):  # only the first waits
            comm.all_reduce(x, out=x)
        graph = stream.end_capture()
        gather()
        if gather.rank == 0:
            graph.launch(stream)
            stream.synchronize()
            assert_has_failed(comm, "within 1.0 s")
    gather()
    return True


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ENGINES)
def test_a_replayed_graph_times_out_too(ranks, engine):
    assert all(ranks.run(2, miss_a_replay, engine))


def come_late(gather):
    comm = impatient(gather)
    if gather.rank == 0:
        host(comm.all_reduce(ones()))
    gather()
    if gather.rank == 1:
        assert (host(comm.all_reduce(ones())) == 2).all()
        assert np.isnan(host(comm.all_reduce(ones()))).all()
    gather()
    assert_has_failed(comm, "did not join")
    return True


def test_a_late_rank_gets_a_right_sum_or_an_error(ranks):
    assert all(ranks.run(2, come_late))


def disagree(gather):
    comm = Communicator(gather, engine="peer")
    assert np.isnan(host(comm.all_reduce(ones()[: 4096 << gather.rank]))).all()
    assert_has_failed(comm, f"rank {1 - gather.rank} made another call")
    return True


def test_ranks_that_disagree_on_a_size_get_an_error_at_once(ranks):
    assert all(ranks.run(2, disagree))


def test_a_rank_that_never_comes():
    released = threading.Event()
    with pytest.raises(CommError, match=r"not every rank answered within 0\.05 s"):
        Communicator(lambda message: released.wait(), timeout=0.05)
    released.set()


def resources():
    """Open files, and mappings of the simulator's workspaces."""
    gc.collect()
    return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("(deleted)")


def is_mapped(address):
    from rtkernels.backends.cuda.libraries import driver

    return not driver.cuMemGetAddressRange(address)[0]


def open_and_close(gather, engine):
    counts = []
    for _ in range(3):
        with Communicator(gather, engine=engine) as comm:
            assert (host(comm.all_reduce(ones())) == 2).all()
            addresses = Group.named(comm._group).workspaces
            status = weakref.ref(Group.named(comm._group).status)
        assert status() is None
        assert not (ON_GPU and any(map(is_mapped, addresses)))
        counts.append((*resources(), threading.active_count()))
    comm.close()
    with pytest.raises(ValueError, match="closed"):
        comm.all_reduce(ones())
    return (np.array(counts[2]) <= counts[1]).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_closing_frees_everything(ranks, engine):
    assert all(ranks.run(2, open_and_close, engine))


def fail_to_map(gather):
    def refuse(self, handle, *arguments):
        if gather.rank == 1 and str(os.getpid()) not in handle.split():
            raise rk.DeviceError("no peer access")
        return original(self, handle, *arguments)

    kind = type(workspaces.current_memory())
    original = kind.open
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "open", refuse)
        with pytest.raises(rk.DeviceError, match="map each other's memory"):
            Communicator(gather, engine="peer")
        if ON_GPU:
            with Communicator(gather) as comm:
                assert comm.engines == ("nccl",)
    return True


def test_all_ranks_learn_that_one_cannot_map_the_others(ranks):
    assert all(ranks.run(2, fail_to_map))


def lose_writes(gather):
    def map_other_memory(self, handle, num_bytes, cleanup):
        if gather.rank == 1 and str(os.getpid()) not in handle.split():
            return self.allocate(num_bytes, cleanup)[0]
        return original(self, handle, num_bytes, cleanup)

    kind = type(workspaces.current_memory())
    original = kind.open
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "open", map_other_memory)
        patch.setattr(connection, "MAX_TRIAL_SECONDS", 0.3)
        with pytest.raises(rk.DeviceError, match="trial exchange"):
            Communicator(gather, engine="peer")
        if ON_GPU:
            with Communicator(gather) as comm:
                assert comm.engines == ("nccl",)
                assert (host(comm.all_reduce(ones())) == 2).all()
    return True


def test_all_ranks_learn_that_the_writes_of_one_are_lost(ranks):
    assert all(ranks.run(2, lose_writes))


def join_by_id(gather):
    identifier, _ = gather(rk.comm.unique_id() if gather.rank == 0 else b"")
    with Communicator.from_id(identifier, rank=gather.rank, size=2) as comm:
        return comm.rank, comm.engines, host(comm.all_reduce(ones()))[0]


@pytest.mark.gpu
def test_ranks_find_each_other_by_an_id(ranks):
    assert ranks.run(2, join_by_id) == [(rank, ("peer", "nccl"), 2) for rank in range(2)]


def test_an_exception_closes_without_hiding_itself():
    with pytest.raises(KeyError), Communicator(alone) as comm:
        raise KeyError
    with pytest.raises(ValueError, match="closed"):
        comm.check()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Communicator(3), TypeError, "group is 3"),
        (lambda: Communicator(lambda message: []), ValueError, "message back"),
        (lambda: Communicator(lambda message: 1 / 0), CommError, "ZeroDivisionError"),
        (lambda: Communicator(alone, engine="gloo"), ValueError, "engine is 'gloo'"),
        (lambda: Communicator(alone, timeout=0), ValueError, "timeout is 0"),
        (lambda: Communicator(alone, timeout=float("nan")), ValueError, "timeout is nan"),
        (lambda: Communicator.from_id(b"short", rank=0, size=2), ValueError, "128 bytes"),
        (lambda: Communicator.from_id(bytes(128), rank=2, size=2), ValueError, "rank is 2"),
        (lambda: Communicator.from_workspaces([256] * 9, rank=0), ValueError, "addresses is 9"),
        (lambda: Communicator.from_workspaces([8], rank=0), ValueError, "multiples of 256"),
    ],
)
def test_wrong_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
