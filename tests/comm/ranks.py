"""Processes that act as ranks: one per GPU if there are enough, and else sharing one."""

import concurrent.futures
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import rtkernels as rk
from tests.support import ON_GPU, xp

MAX_RANKS = 4


class FileGather:
    """An all-gather through a folder. A rank that gives up leaves nothing in the way of others."""

    def __init__(self, folder, rank, size):
        self.folder, self.rank, self.size = Path(folder), rank, size
        self._rounds = 0

    def __call__(self, message=b""):
        self._rounds += 1
        paths = [self.folder / f"{self._rounds}-{rank}" for rank in range(self.size)]
        draft = paths[self.rank].with_suffix(".draft")
        draft.write_bytes(message)
        draft.rename(paths[self.rank])
        while not all(path.exists() for path in paths):
            if not self.folder.exists() or (self.folder / "failed").exists():
                raise RuntimeError("the test is over")
            time.sleep(0.002)
        return [path.read_bytes() for path in paths]

    def branch(self, name):
        """Another all-gather among the same ranks."""
        (self.folder / name).mkdir(exist_ok=True)
        return FileGather(self.folder / name, self.rank, self.size)


def _set_up(rank):
    # NCCL takes ranks on one GPU only if it believes them to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    if ON_GPU:
        xp.cuda.Device(rank % xp.cuda.runtime.getDeviceCount()).use()
        xp.cuda.Device().synchronize()


def _run(function, gather, *args):
    try:
        return function(gather, *args)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        (gather.folder / "failed").touch()
        raise AssertionError(str(failure)) from failure
    except Exception:
        (gather.folder / "failed").touch()
        raise


class Ranks:
    """Starting a process takes seconds, so tests share these."""

    def __init__(self):
        self._processes = [self._start(rank) for rank in range(MAX_RANKS)]

    @staticmethod
    def _start(rank):
        context = multiprocessing.get_context("spawn")
        return concurrent.futures.ProcessPoolExecutor(1, context, _set_up, (rank,))

    def run(self, size, function, *args):
        """The result of `function(all_gather, *args)` on each rank, or None where it exits."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            futures = [
                process.submit(_run, function, FileGather(folder, rank, size), *args)
                for rank, process in enumerate(self._processes[:size])
            ]
            in_order_of_ending = list(concurrent.futures.as_completed(futures))
        results = {}
        for future in in_order_of_ending:
            try:
                results[future] = future.result()
            except concurrent.futures.BrokenExecutor:
                self._processes[futures.index(future)] = self._start(futures.index(future))
        return [results.get(future) for future in futures]

    def close(self):
        for process in self._processes:
            process.shutdown()


class Team(NamedTuple):
    size: int
    engine: str = "peer"

    def as_param(self):
        is_simulated = self.engine == "peer" and self.size != 3
        marks = () if is_simulated else pytest.mark.gpu
        return pytest.param(self, id=f"{self.size}-{self.engine}", marks=marks)


_COMMUNICATORS = {}


def _run_body(gather, team, module, name, arguments):
    """Connecting NCCL takes a second, so a communicator is kept until a test fails with it."""
    comm = _COMMUNICATORS.pop(team, None)
    if not all(gather(b"kept" if comm else b"")):
        comm = rk.comm.Communicator(gather, engine=team.engine, timeout=60)
    rng = np.random.default_rng(zlib.crc32(f"{name} {arguments}".encode()))
    result = getattr(importlib.import_module(module), name).body(comm, rng, **arguments)
    comm.check()
    _COMMUNICATORS[team] = comm
    return [result]


def on_ranks(*teams):
    """Runs a test of `(comm, rng, ...)` on each rank. All draw the same random numbers, and must
    return the same."""

    def decorate(body):
        def test(ranks, team, **arguments):
            where = body.__module__, body.__name__
            first, *others = ranks.run(team.size, _run_body, team, *where, arguments)
            assert first is not None
            assert all(other == first for other in others)

        names = ["ranks", "team", *list(inspect.signature(body).parameters)[2:]]
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.body = body
        return pytest.mark.parametrize("team", [team.as_param() for team in teams])(test)

    return decorate
