"""An op whose implementations need a trial, for the child processes of test_tune.py."""

import os
import time

import rtkernels as rk
from rtkernels.runtime import Implementation, Ranking
from rtkernels.runtime.implementations import RANKINGS
from rtkernels.runtime.kernel import HostWork

KERNEL = rk.Kernel("kv_cache/paged_seq_lens.cu", THREADS=32)
DETOUR = 300  # launches, which make the portable implementation the slowest


def launch(job, value=7):
    op, result = job
    params = dict(page_indptr=op.indptr, last_page_len=value, seq_lens=result)
    return rk.Launch(KERNEL, grid=1, params=dict(params, num_requests=1, page_size=1))


WAYS = {
    "right": lambda job: [launch(job)],
    "wrong": lambda job: [launch(job, 8)],
    "idle": lambda job: [],
    "hangs": lambda job: [HostWork(lambda stream: time.sleep(3600))],
    "dies": lambda job: [HostWork(lambda stream: os._exit(9))],
    "fickle": lambda job: [launch(job, 7 if job[0].indptr.size == 2 else 8)],
}


def on_trial(name):
    return Implementation(
        name,
        lambda job, device: WAYS[name](job),
        refusal=lambda job, device: None if name in job[0].ways.split() else "it is not named",
        trial=lambda job: job[0].ways,
    )


PORTABLE = Implementation("portable", lambda job, device: [launch(job)] * DETOUR)
RANKING = Ranking("seven", *map(on_trial, WAYS), PORTABLE)
RANKINGS.remove(RANKING)  # or `doctor` would ask for these trials


class Seven(rk.Op):
    indptr: rk.Spec
    ways: str

    def check(self):
        return rk.Spec((1,), "int32")

    def plan(self, result, device):
        return RANKING.plan((self, result), device)
