"""A decoder layer of two blocks between hyper-connections.

    x, gates = connection(streams)
    streams = mix(streams, block(norm(x)), gates)

The first block's mixing and the norms go into the connections' kernels. The blocks may be anything,
and get the layer's arguments as its own `forward` would hand them on.
"""

import contextlib
import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch.nn import Module

import rtkernels as rk
from rtkernels.transformers._hyper import Connection, SinkhornConnection
from rtkernels.transformers._norms import Norm
from rtkernels.transformers._probe import TOKENS, normal, same, twin_of
from rtkernels.transformers._replacement import (
    Context,
    Replacement,
    may_skip_calling,
    original_class,
)

INPUT, OTHERS = "the block's input", "the layer's other keywords"


class Stage(NamedTuple):
    """The names of children, and for each of the block's arguments the layer's, or `INPUT`."""

    connection: str
    norm: str | None
    block: str
    args: tuple[str, ...]
    kwargs: dict[str, str]


class _Call(NamedTuple):
    child: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    x: torch.Tensor
    gates: list[torch.Tensor]


class _Spy(Module):
    """Stands in for a child: it notes each call, and gives random values."""

    def __init__(
        self, name: str, child: Module, hidden: int, calls: list[_Call], paired: bool
    ) -> None:
        super().__init__()
        self.name, self.child, self.hidden = name, child, hidden
        self.calls, self.paired = calls, paired

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x, child, gates = normal(*TOKENS, self.hidden), self.child, []
        if isinstance(child, Connection):
            count = child._facts[0]
            gates.append(normal(*TOKENS, count))
            gates += [normal(*TOKENS, count, count)] * isinstance(child, SinkhornConnection)
        self.calls.append(_Call(self.name, args, kwargs, x, gates))
        if gates:
            return child._as_returned(x.clone(), gates, args[0])
        return (x.clone(), None) if self.paired else x.clone()


_signature = functools.cache(inspect.signature)


def _probe(layer: Module, first: Connection, paired: str | None) -> tuple[Stage, ...] | None:
    """Each of the layer's arguments is given as its own name. The child `paired` gives a pair."""
    calls: list[_Call] = []
    (count, hidden), children = first._facts, dict(layer.named_children())
    spies = {name: _Spy(name, m, hidden, calls, name == paired) for name, m in children.items()}
    _, _, *names, rest = _signature(original_class(layer).forward).parameters.values()
    streams = normal(*TOKENS, *first._token_shape())
    arguments = {parameter.name: parameter.name for parameter in names} | {OTHERS: OTHERS}
    result = twin_of(layer, **spies)(streams.clone(), **arguments)
    stages = []
    while calls:
        connection = calls.pop(0)
        norm = calls.pop(0) if isinstance(children[calls[0].child], Norm) else None
        block = calls.pop(0)
        for call, expected in (connection, streams), (norm, connection.x):
            if call and (call.kwargs or len(call.args) != 1 or not same(call.args[0], expected)):
                return None
        name_of = functools.partial(_name_of, x=(norm or connection).x, names=arguments)
        kwargs = {keyword: name_of(value) for keyword, value in block.kwargs.items()}
        args = tuple(map(name_of, block.args))
        stages.append(Stage(connection.child, norm and norm.child, block.child, args, kwargs))
        (post, *comb), old = connection.gates, streams.view(*TOKENS, count, hidden)
        mixed = (comb[0].mT @ old if comb else old) + post[..., None] * block.x[..., None, :]
        streams = mixed.view(streams.shape)
    return tuple(stages) if rest.kind is rest.VAR_KEYWORD and same(result, streams) else None


def _name_of(value: Any, x: torch.Tensor, names: dict[str, str]) -> str:
    return INPUT if same(value, x) else names[value]


class HyperLayer(Replacement):
    _facts: tuple[Stage, ...]

    def _description(self) -> str:
        return "a decoder layer with fused hyper-connections"

    @classmethod
    def recognise(cls, module: Module, context: Context) -> tuple[Stage, ...] | None:
        connections: Any = [child for child in module.children() if isinstance(child, Connection)]
        if len(connections) != 2 or len({(type(c), c._facts) for c in connections}) > 1:
            return None
        for paired in (None, *module._modules):
            with contextlib.suppress(Exception):  # it takes another child's result for a pair
                if stages := _probe(module, connections[0], paired):
                    return stages
        return None

    def _may_fuse(self, stage: Stage, streams: Any) -> bool:
        connection, norm = self._modules[stage.connection], self._modules.get(stage.norm)
        if not isinstance(connection, Connection) or not connection._takes(streams):
            return False
        if stage.norm is None:
            return may_skip_calling(connection)
        return isinstance(norm, Norm) and may_skip_calling(connection, norm)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not args or "past_key_values" in kwargs:
            return super().forward(*args, **kwargs)
        if not all(self._may_fuse(stage, args[0]) for stage in self._facts):
            return super().forward(*args, **kwargs)
        bound = _signature(self._original.forward).bind(self, *args, **kwargs)
        bound.apply_defaults()
        _, others = bound.arguments.popitem()
        streams = args[0].reshape(-1, *self._modules[self._facts[0].connection]._facts)
        previous: Any = None
        for stage in self._facts:
            connection, norm = self._modules[stage.connection], self._modules.get(stage.norm)
            x, gates, streams = connection._connect(streams, previous, norm)
            values = bound.arguments | {INPUT: x.unflatten(0, args[0].shape[:2])}
            keywords = {key: values[name] for key, name in stage.kwargs.items() if name != OTHERS}
            keywords |= others if OTHERS in stage.kwargs else {}
            y = self._modules[stage.block](*(values[name] for name in stage.args), **keywords)
            y = y[0] if isinstance(y, tuple) else y
            previous = y.to(x.dtype).contiguous().view(x.shape), *gates
        written = rk.hyper_mix(streams, *previous, new_streams=torch.empty_like(streams))
        return written.view(args[0].shape)
