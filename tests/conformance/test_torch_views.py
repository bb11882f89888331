"""Every op that writes, on views, under torch.compile's default backend."""

import pytest
import torch

from tests.conformance.guards import intercepted
from tests.conformance.support import EXAMPLES, Case, assert_identical, leaves
from tests.support import device
from tests.torch_support import from_torch, to_torch

LAYERS = 3
OPS_PER_GRAPH = 8  # most of a compile's time does not depend on the graph


def writes(make):
    found = []

    def note(framework, call, arrays):
        found.extend(call.written_slots)
        return framework.skip(call, arrays)

    case = Case(make)
    with intercepted(note):
        case(*map(device, case.arrays))
    return bool(found)


def pool_of(array):
    return to_torch(array[None].repeat(LAYERS, axis=0))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("first", range(0, len(EXAMPLES), OPS_PER_GRAPH))
def test_a_write_lands_in_its_layer_of_a_pool(first, dynamic):
    cases = [Case(make, 19) for make in EXAMPLES[first : first + OPS_PER_GRAPH] if writes(make)]
    calls = [(c.example.function, *c.arguments([pool_of(a) for a in c.arrays])) for c in cases]

    def step(calls):
        for function, args, options in calls:
            function(*layer_1(args), **{name: layer_1(value) for name, value in options.items()})

    pools = [leaves((args, tuple(options.values()))) for _, args, options in calls]
    torch.compiler.reset()
    torch.compile(step, fullgraph=True, dynamic=dynamic)(calls)
    for case, arrays in zip(cases, pools, strict=True):
        for layer, expected in enumerate([case.arrays, case.expected()[1], case.arrays]):
            assert_identical([from_torch(pool[layer]) for pool in arrays], expected)


def layer_1(value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda pool: pool[1], value)
