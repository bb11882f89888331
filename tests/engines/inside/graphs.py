"""CUDA graphs for the CPU, so that an engine's own code captures and replays its steps.

A graph holds torch's operators, Triton's launches and the simulator's, each with the memory and the
numbers that it had at capture. No Python of the model's runs at a replay, and what a graph
allocates starts as NaN, since in a real one it holds another graph's data.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch.distributed import Work
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from rtkernels.backends.simulator.backend import Simulator
from tests.engines.inside import watch

KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Graph:
    capturing = None

    def __init__(self, keep_graph=False):
        self.nodes = []

    def capture_begin(self, **_):
        Graph.capturing = self
        RECORDER.__enter__()

    def capture_end(self):
        Graph.capturing = None
        RECORDER.__exit__(None, None, None)

    @torch.inference_mode()
    def replay(self):
        watch.calls.update(["replay"])
        for node in self.nodes:
            node()


class _Recorder(TorchDispatchMode):
    """One for all graphs, since an engine may end one and begin the next within an operator."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace not in ("aten", "c10d"):  # written in Python, which a replay must not run
            with self:
                return op.redispatch(KERNELS, *args, **kwargs or {})
        run = functools.partial(op, *args, **kwargs or {})
        result, nodes = run(), Graph.capturing.nodes
        if op.namespace == "c10d":
            nodes.append(lambda: Work.unbox(tree_leaves(run())[-1]).wait())
        elif op._schema.is_mutable:
            nodes.append(run)
        elif "empty" in op.name():
            nodes.append(functools.partial(_spoil, result))
        elif any(map(torch.is_tensor, tree_leaves(result))):
            nodes.append(lambda: _refill(result, run()))
        return result


RECORDER = _Recorder()


def _spoil(tensor):
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)


def _refill(captured, new):
    for old, values in zip(tree_leaves(captured), tree_leaves(new), strict=True):
        if old.data_ptr() != values.data_ptr():  # else it is a view
            old.copy_(values)


def _as_node(launch, outside=None):
    def launch_or_capture(*args, **options):
        if Graph.capturing is None:
            return (outside or launch)(*args, **options)
        return Graph.capturing.nodes.append(functools.partial(launch, *args, **options))

    return launch_or_capture


def without_kernels():
    """For the engine's runs on made-up tokens, which would take the simulator long."""
    return mock.patch.object(Simulator, "run", _as_node(Simulator.run, lambda *_: None))


@contextlib.contextmanager
def _capture(cuda_graph, *_, **__):
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


def install():
    Simulator.run, InterpretedFunction.run = map(_as_node, (Simulator.run, InterpretedFunction.run))
    for module in torch.cuda, torch.cpu:
        module.CUDAGraph, module.graph, module.graph_pool_handle = Graph, _capture, lambda: (0, 0)
        module.is_current_stream_capturing = lambda: Graph.capturing is not None
