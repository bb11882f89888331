"""Rotary embedding, which transformers divides between a module and a function.

The module still gives its own cosines and sines, so every scaling stays its own. If a probe shows
how they are laid out, it also attaches them as a table for `rk.rope`, and the function uses that.
Tensors that a model has sliced, mixed or moved since carry no table.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

import rtkernels as rk
from rtkernels.transformers._probe import TOKENS, normal, same, twin_of
from rtkernels.transformers._replacement import FLOATS, Context, Replacement, has_dense_rows

# How a value for each pair of channels is spread over the last axis, and how it is got back.
LAYOUTS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "halves": (lambda x: torch.cat([x, x], -1), lambda x: x[..., : x.shape[-1] // 2]),
    "pairs": (lambda x: x.repeat_interleave(2, -1), lambda x: x[..., ::2]),
    "once": (lambda x: x, lambda x: x),
}
Interleaved = dict[tuple[str, int], bool]
"""For each layout and rotary_dim of a table, whether a rotation by it pairs neighbours."""


class Table(NamedTuple):
    cos_sin: torch.Tensor
    rows: torch.Tensor  # [batch, tokens]: each token's row of cos_sin
    kind: tuple[str, int]
    sin: torch.Tensor


def table_of(cos: Any, sin: Any) -> Table | None:
    table = getattr(cos, "_rtkernels_table", None)
    return table if table is not None and table.sin is sin else None


class RotaryFacts(NamedTuple):
    layout: str
    rotary_dims: frozenset[int]


class RotaryEmbedding(Replacement):
    _facts: RotaryFacts

    def _description(self) -> str:
        return "a table for rope"

    @classmethod
    def recognise(cls, module: Module, context: Context) -> RotaryFacts | None:
        names = [n for n in module._buffers if n.endswith("inv_freq") and "original" not in n]
        if not names or next(module.parameters(), None) is not None:
            return None
        twin, x = twin_of(module), normal(*TOKENS, 1)
        positions = torch.arange(1, 1 + TOKENS[0] * TOKENS[1]).view(TOKENS)
        layer_types = [[n.removesuffix("_inv_freq")] if n != "inv_freq" else [] for n in names]
        results = [twin(x, positions, *layer_type) for layer_type in layer_types]
        tensors = [tensor for cos, sin in results for tensor in (cos, sin)]
        if any(tensor.shape[:-1] != TOKENS for tensor in tensors):
            return None
        layout = next(
            name
            for name, (spread, pick) in LAYOUTS.items()
            if all(same(spread(pick(tensor)), tensor) for tensor in tensors)
        )
        return RotaryFacts(layout, frozenset(2 * LAYOUTS[layout][1](t).shape[-1] for t in tensors))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(*args, **kwargs)
        positions = kwargs.get("position_ids", args[1] if len(args) > 1 else None)
        if torch.compiler.is_compiling() or positions is None or positions.ndim != 2:
            return result  # Inductor fuses the rotation itself, and other axes may mix the halves
        (cos, sin), (x, *_) = result, (*args, *kwargs.values())
        pick = LAYOUTS[self._facts.layout][1]
        cos_sin = torch.cat([pick(cos), pick(sin)], -1).flatten(0, -2)
        rows = torch.arange(len(cos_sin), device=cos.device).view(cos.shape[:-1])
        if len(rows) == 1 and len(x) > 1:
            rows = rows.repeat(len(x), 1)
        cos._rtkernels_table = Table(cos_sin, rows, (self._facts.layout, cos_sin.shape[1]), sin)
        return result


def random_tables(layout: str, rotary_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    spread = LAYOUTS[layout][0]
    return spread(normal(*TOKENS, rotary_dim // 2)), spread(normal(*TOKENS, rotary_dim // 2))


def rotated(x: torch.Tensor, tables: Any, layout: str, interleaved: bool) -> torch.Tensor:
    """What `rk.rope` makes of `[batch, heads, tokens, head_dim]`."""
    cos, sin = (LAYOUTS[layout][1](table)[:, None] for table in tables)
    pairs, y = cos.shape[-1], x.clone()
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y


def recognise_rotation(function: Callable[..., Any], context: Context) -> Interleaved | None:
    """Of a function of q, k, cos and sin."""
    found = {}
    for layout, rotary_dim in context.rope_tables:
        tables, fitting = random_tables(layout, rotary_dim), {False, True}
        for head_dim in (rotary_dim, rotary_dim + 8):
            inputs = [normal(TOKENS[0], heads, TOKENS[1], head_dim) for heads in (4, 2)]
            try:
                results = function(*(x.clone() for x in inputs), *tables)
            except RuntimeError:
                if head_dim == rotary_dim:
                    raise
                continue  # it turns whole heads only
            for x, result in zip(inputs, results, strict=True):
                fitting = {i for i in fitting if same(result, rotated(x, tables, layout, i))}
        if fitting:
            found[layout, rotary_dim] = min(fitting)
    return found or None


def rotate(own: Callable[..., Any], interleaved: Interleaved, *args: Any, **kwargs: Any) -> Any:
    table = table_of(*args[2:]) if len(args) == 4 and not kwargs else None
    if table is None or table.kind not in interleaved:
        return own(*args, **kwargs)
    q, k = args[:2]
    for x in (q, k):
        fits = has_dense_rows(x, FLOATS) and x.dtype == table.cos_sin.dtype and x.ndim == 4
        if not (fits and x.shape[::2] == table.rows.shape and x.shape[3] == q.shape[3]):
            return own(*args)
    results: Any = rk.rope(
        q.transpose(1, 2).flatten(0, 1),
        k.transpose(1, 2).flatten(0, 1),
        table.rows.view(-1),
        cos_sin=table.cos_sin,
        interleaved=interleaved[table.kind],
    )
    return tuple(x.unflatten(0, table.rows.shape).transpose(1, 2) for x in results)
