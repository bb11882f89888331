"""A whole decoder layer of Llama's shape, in seven kernels and the cache's update.

    h = x + o(attention(rope(qkv(norm(x)))))
    y = h + mlp(norm(h))

q and k may have a norm per head, and the MLP may be anything. The fused form runs only while no
one could tell: otherwise the layer's own `forward` calls its children, which are replaced too.
"""

import inspect
import types
from typing import Any, NamedTuple

import torch
from torch.nn import Module

import rtkernels as rk
from rtkernels.transformers import _rope
from rtkernels.transformers._attention import NAME, attend
from rtkernels.transformers._cache import arrays_to_write
from rtkernels.transformers._functions import rebound
from rtkernels.transformers._linear import Projection, Stacking
from rtkernels.transformers._mlp import Mlp
from rtkernels.transformers._norms import Norm
from rtkernels.transformers._probe import TOKENS, Tap, same, spread, twin_of
from rtkernels.transformers._replacement import (
    HALVES,
    Context,
    has_dense_rows,
    may_skip_calling,
    original_class,
)

NORMS = ("input_layernorm", "post_attention_layernorm")
QKV, HEAD_NORMS = ("q_proj", "k_proj", "v_proj"), ("q_norm", "k_norm")
CACHE_NAMES = ("cache", "past_key_values")  # by the version of transformers
ARGUMENTS = {
    *("self", "hidden_states", "attention_mask", "position_embeddings", "position_ids"),
    *("use_cache", "kwargs", *CACHE_NAMES),
}
# Options of the attention interface, and the attribute of the module that each must come from.
OPTIONS = {"scaling": "scaling", "softcap": "attn_logit_softcapping", "s_aux": "sinks"}
FAR = 10**7  # a position at which any scaling by position has set in


class LayerFacts(NamedTuple):
    attention_class: type[Module]
    interleaved: _rope.Interleaved
    options: tuple[str, ...]
    cache_takes_kwargs: bool


class _HeadNormTap(Tap):
    """Takes heads before or after tokens, which their numbers tell apart."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape == self.result.shape:
            return super().forward(x)
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class _Run:
    """One call of a layer's twin, with this object as its cache and its attention function."""

    def __init__(self, layer: Module, layout: str, rotary_dim: int) -> None:
        attention, hidden = layer.self_attn, layer.self_attn.q_proj.in_features
        self.layout, self.tables = layout, _rope.random_tables(layout, rotary_dim)
        self.x, self.mask, self.head_dim = spread(*TOKENS, hidden), object(), attention.head_dim
        inner = {n: Tap(*TOKENS, getattr(attention, n).out_features) for n in (*QKV, "o_proj")}
        for norm, projection in zip(HEAD_NORMS, QKV, strict=False):
            if norm in attention._modules:
                inner[norm] = _HeadNormTap(*self.heads(inner[projection].result).shape)
        outer = {name: Tap(*TOKENS, hidden) for name in (*NORMS, "mlp")}
        self.taps, self.attention = inner | outer, twin_of(attention, **inner)
        self.cached = spread(*TOKENS), spread(*TOKENS)
        self.attended = self.heads(spread(*inner["q_proj"].result.shape))

        interface = types.SimpleNamespace(get_interface=lambda *_: self.attend)
        forward = rebound(type(self.attention).forward, ALL_ATTENTION_FUNCTIONS=interface)
        self.attention.forward = types.MethodType(forward, self.attention)
        twin = twin_of(layer, self_attn=self.attention, **outer)
        cache_name = next(n for n in CACHE_NAMES if n in inspect.signature(twin.forward).parameters)
        self.result = twin(
            self.x.clone(),
            attention_mask=self.mask,
            position_embeddings=self.tables,
            position_ids=torch.full(TOKENS, FAR),
            **{cache_name: self},
        )

    def heads(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(-1, (-1, self.head_dim))

    def get_seq_length(self, *_: Any) -> int:
        return FAR

    def update(self, k: Any, v: Any, layer_idx: int, kwargs: Any = None) -> tuple[Any, Any]:
        self.k, self.v, self.layer_idx = k, v, layer_idx
        self.cache_takes_kwargs = kwargs is not None
        return self.cached

    def attend(self, module: Module, q: Any, *rest: Any, **options: Any) -> tuple[Any, None]:
        self.q, self.attends_to, self.options = q, rest, options
        return self.attended.clone(), None

    def is_wired_as_llama(self) -> bool:
        taps, (first_norm, second_norm) = self.taps, (self.taps[name] for name in NORMS)
        h = self.x + taps["o_proj"].result
        pairs = [
            (first_norm.given, self.x),
            *((taps[name].given, first_norm.result) for name in QKV),
            (self.v, self.heads(taps["v_proj"].result).transpose(1, 2)),
            (taps["o_proj"].given, self.attended.flatten(2)),
            (second_norm.given, h),
            (taps["mlp"].given, second_norm.result),
            (self.result, h + taps["mlp"].result),
        ]
        for norm, projection in zip(HEAD_NORMS, QKV, strict=False):
            if norm in taps:
                pairs.append((taps[norm].given, self.heads(taps[projection].result)))
        return (
            all(same(*pair) for pair in pairs)
            and list(map(id, self.attends_to)) == list(map(id, (*self.cached, self.mask)))
            and self.layer_idx == self.attention.layer_idx
            and all(self.is_expected(*option) for option in self.options.items())
        )

    def is_expected(self, option: str, value: Any) -> bool:
        if option in OPTIONS:
            return value is getattr(self.attention, OPTIONS[option])
        return option in (*ARGUMENTS, "sliding_window") or (option == "dropout" and not value)

    def rotates(self, interleaved: bool) -> bool:
        for found, norm, projection in zip((self.q, self.k), HEAD_NORMS, QKV, strict=False):
            tap = self.taps.get(norm, self.taps[projection])
            x = self.heads(tap.result.flatten(2)).transpose(1, 2)
            if not same(found, _rope.rotated(x, self.tables, self.layout, interleaved)):
                return False
        return True


class DecoderLayer(Stacking):
    _facts: LayerFacts

    def _description(self) -> str:
        return "a fused decoder layer"

    @classmethod
    def recognise(cls, module: Module, context: Context) -> LayerFacts | None:
        if set(module._modules) != {*NORMS, "self_attn", "mlp"} or module._parameters:
            return None
        attention = module.self_attn
        children = set(attention._modules) - {*QKV, "o_proj"}
        if children not in (set(), set(HEAD_NORMS)):
            return None
        if _norm_weights(_norms_of(module), module.input_layernorm.weight.dtype) is None:
            return None
        for kind in map(original_class, (module, attention)):
            if not set(inspect.signature(kind.forward).parameters) <= ARGUMENTS:
                return None
        found = {}
        for table in context.rope_tables:
            run = _Run(module, *table)
            if run.is_wired_as_llama() and (fitting := list(filter(run.rotates, (False, True)))):
                found[table] = fitting[0]
        if not found:
            return None
        options = tuple(option for option in OPTIONS if option in run.options)
        return LayerFacts(original_class(attention), found, options, run.cache_takes_kwargs)

    def _parts(self) -> list[Any]:
        children = self._modules["self_attn"]._modules
        return [children.get(name) for name in QKV]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not torch.compiler.is_compiling():
            result = self._fused(args[0], **kwargs)
            if result is not None:
                return result
        return super().forward(*args, **kwargs)

    def _fused(
        self, x: Any, position_embeddings: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> torch.Tensor | None:
        """None, with nothing done, unless every module that it stands in for is still as probed."""
        attention, facts = self._modules["self_attn"], self._facts
        table = position_embeddings and _rope.table_of(*position_embeddings)
        if not (table and table.kind in facts.interleaved and has_dense_rows(x, HALVES)):
            return None
        if original_class(attention) is not facts.attention_class:
            return None
        if attention.config._attn_implementation != NAME or table.rows.shape != x.shape[:-1]:
            return None
        children, norms = attention._modules, _norms_of(self)
        weights = _norm_weights(norms, x.dtype)
        if weights is None or not may_skip_calling(attention, *norms, *self._parts()):
            return None
        if (qkv := self._stacked(x.dtype)) is None:
            return None

        product = dict(
            weight=qkv.weight, bias=qkv.bias, norm_weight=weights[0], norm_eps=norms[0]._eps
        )
        rope = dict(zip(("q_weight", "k_weight"), weights[2:], strict=False), eps=norms[-1]._eps)
        cache = kwargs.pop(CACHE_NAMES[0], kwargs.pop(CACHE_NAMES[1], None))
        q, k, v = self._project(x, product, rope, table, cache, kwargs)
        options = {option: getattr(attention, OPTIONS[option]) for option in facts.options}
        attended = attend(attention, q, k, v, attention_mask, **kwargs | options)[0]
        h = children["o_proj"](attended.flatten(2))
        if not _is_unwatched(children["o_proj"]):
            h = h.to(x.dtype, copy=True)  # a hook may hold on to it, and the sum goes in place
        y, h = rk.add_rmsnorm(x, h, weights[1], eps=norms[1]._eps)
        return self._add_mlp(y, h)

    def _project(
        self, x: Any, product: Any, rope: Any, table: _rope.Table, cache: Any, kwargs: Any
    ) -> tuple[Any, Any, Any]:
        """The queries, and all keys and values so far, by the options of `linear` and of rope."""
        attention, (batch, tokens, _) = self._modules["self_attn"], x.shape
        head_dim, positions = attention.head_dim, table.rows.view(-1)
        rope.update(cos_sin=table.cos_sin, interleaved=self._facts.interleaved[table.kind])

        def by_head(y: torch.Tensor) -> torch.Tensor:
            return y.view(batch, tokens, -1, head_dim).transpose(1, 2)

        if written := arrays_to_write(cache, attention.layer_idx):
            rope.update(zip(("k_cache", "v_cache", "slots"), written, strict=True), layout="HND")
            q, k, v = rk.project_qkv(x.flatten(0, 1), positions=positions, **product, **rope)
            return by_head(q), k, v
        heads = rk.linear(x, **product).view(batch * tokens, -1, head_dim)
        kv_heads = attention._modules["k_proj"].out_features // head_dim
        q, k, v = map(by_head, rk.qk_norm_rope(heads, positions, kv_heads=kv_heads, **rope))
        if cache is not None:
            extra = dict(kwargs=kwargs) if self._facts.cache_takes_kwargs else {}
            k, v = cache.update(k, v, attention.layer_idx, **extra)
        return q, k, v

    def _add_mlp(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        mlp = self._modules["mlp"]
        if isinstance(mlp, Mlp) and may_skip_calling(mlp):
            gate_up, down = mlp._gate_up(x.dtype), mlp._modules[mlp._facts.down]
            if gate_up and _is_unwatched(down) and (weight := down._operand(x.dtype)) is not None:
                return rk.linear(mlp._inner(x, gate_up), weight, bias=down.bias, residual=residual)
        return residual + mlp(x)


def _norms_of(layer: Module) -> list[Any]:
    inner = layer._modules["self_attn"]._modules
    return [layer._modules[name] for name in NORMS] + [inner[n] for n in HEAD_NORMS if n in inner]


def _norm_weights(norms: list[Any], dtype: torch.dtype) -> list[Any] | None:
    """None unless the fused kernels can take them all in, with one epsilon for q and k."""
    weights = [norm._bare_rms_weight(dtype) if isinstance(norm, Norm) else None for norm in norms]
    fits = all(weight is not None for weight in weights) and norms[-1]._eps == norms[-2]._eps
    return weights if fits else None


def _is_unwatched(projection: Module) -> bool:
    return isinstance(projection, Projection) and may_skip_calling(projection)
