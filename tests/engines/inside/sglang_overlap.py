"""The worst that SGLang's overlap scheduler may do to a step on a GPU.

A step records an event once it has read the scheduler's tables. From then on the scheduler's stream
may write them, while the step's layers still run. The CPU does all in order, so here the tables are
wiped at that event, and put back when the step ends.
"""

import functools

from sglang.srt.arg_groups import speculative_hook
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner import DecodeCudaGraphRunner


def _tables(runner):
    """A draft model's steps, which are on SGLang's own kernels, are left alone."""
    requests, slots = runner.req_to_token_pool, runner.token_to_kv_pool_allocator
    found = (
        requests.req_to_token,
        getattr(requests, "req_index_to_mamba_index_mapping", None),
        getattr(slots, "full_to_swa_index_mapping", None),
    )
    return [table for table in found if table is not None and not runner.is_draft_worker]


def _wipe(runner):
    for table in _tables(runner):
        table.zero_()


def _restoring(method):
    @functools.wraps(method)
    def run(runner, *args, **options):
        saved = [(table, table.clone()) for table in _tables(runner)]
        result = method(runner, *args, **options)
        for table, values in saved:
            table.copy_(values)
        return result

    return run


def install():
    speculative_hook._disable_overlap_schedule_for_cpu = lambda _: None
    DecodeCudaGraphRunner._record_in_graph_metadata_prep_done = lambda it: _wipe(it.model_runner)
    ModelRunner.shared_read_done_event = property(
        lambda _: None, lambda runner, event: event and _wipe(runner)
    )
    ModelRunner.forward = _restoring(ModelRunner.forward)
    ModelRunner.init_cuda_graphs = _restoring(ModelRunner.init_cuda_graphs)
