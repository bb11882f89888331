"""MLA's decode step on the cached latents, which transformers expands to every head at every step.

`expand_kv` gives lazy keys and values. If they reach our attention untouched, with one query, their
matrix is applied to the query and to the result instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

import rtkernels as rk
from rtkernels.transformers._functions import Found, FunctionCaller
from rtkernels.transformers._lazy import Lazy
from rtkernels.transformers._linear import Linear
from rtkernels.transformers._probe import TOKENS, Tap, same, spread, twin_of
from rtkernels.transformers._replacement import HALVES, Context, has_dense_rows, may_skip_calling

MAX_LATENT_DIM, MAX_ROTARY_DIM = 512, 128


class Latents:
    """`[batch, 1, keys, ...]` of latents and of rotary parts, and the matrices that expand them."""

    def __init__(self, latent: Any, rotary: Any, matrices: Any, expand: Callable[[], Any]) -> None:
        self.latent, self.rotary, self.matrices, self._expand = latent, rotary, matrices, expand
        self.is_expanded = False

    @functools.cached_property
    def expanded(self) -> tuple[torch.Tensor, torch.Tensor]:
        self.is_expanded = True
        return self._expand()

    def attend(self, query: torch.Tensor, lengths: Any, **options: Any) -> torch.Tensor:
        """From `[batch, heads, 1, head_dim]` to `[batch, 1, heads, v_head_dim]`."""
        (for_keys, for_values), (batch, _, keys, _) = self.matrices, self.latent.shape
        plain, rotary = query[:, :, 0].tensor_split([for_keys.shape[1]], -1)
        absorbed = (plain.transpose(0, 1) @ for_keys).transpose(0, 1)
        integers = dict(dtype=torch.int32, device=query.device)
        q_pe = rotary[:, None] if rotary.shape[-1] else None
        out = rk.mla_attention(
            *(absorbed[:, None], q_pe, self.latent.reshape(batch * keys, 1, -1)),
            torch.arange(batch * keys, **integers).view(batch, keys),  # a page for each token
            torch.full((batch,), keys, **integers) if lengths is None else lengths,
            pe_cache=None if q_pe is None else self.rotary.reshape(batch * keys, 1, -1),
            **options,
        )
        return rk.batched_linear(out[:, 0], for_values)[:, None]


class _Expansion(Lazy):
    latents: Latents
    part: int

    def compute(self) -> torch.Tensor:
        return self.latents.expanded[self.part]


def latents_of(key: torch.Tensor, value: torch.Tensor) -> Latents | None:
    if not (isinstance(key, _Expansion) and isinstance(value, _Expansion)):
        return None
    is_pair = key.latents is value.latents and (key.part, value.part) == (0, 1)
    return key.latents if is_pair and not key.latents.is_expanded else None


class LatentAttention(FunctionCaller):
    def _description(self) -> str:
        return " and ".join(filter(None, ["mla_attention", super()._description()]))

    @classmethod
    def recognise(cls, module: Module, context: Context) -> Found | None:
        if not (hasattr(module, "expand_kv") and isinstance(module.kv_b_proj, Linear)):
            return None
        rows, latent_dim = module.kv_b_proj.weight.shape
        if latent_dim > MAX_LATENT_DIM or module.qk_rope_head_dim > MAX_ROTARY_DIM:
            return None
        latent, rotary = (
            spread(*TOKENS, n)[:, None] for n in (latent_dim, module.qk_rope_head_dim)
        )
        tap = Tap(TOKENS[0], 1, TOKENS[1], rows)
        children = dict.fromkeys(module._modules, Module()) | dict(kv_b_proj=tap)
        keys, values = twin_of(module, **children).expand_kv(latent.clone(), rotary.clone())
        widths = [module.qk_nope_head_dim, module.v_head_dim]
        plain, rest = tap.result.view(*TOKENS, -1, sum(widths)).transpose(1, 2).split(widths, -1)
        joined = torch.cat([plain, rotary.expand(-1, plain.shape[1], -1, -1)], -1)
        if not (same(tap.given, latent) and same(keys, joined) and same(values, rest)):
            return None
        return super().recognise(module, context) or {}

    def expand_kv(self, *args: Any, **kwargs: Any) -> Any:
        expand = functools.partial(super().expand_kv, *args, **kwargs)
        projection = self._modules["kv_b_proj"]
        if not (isinstance(projection, Linear) and may_skip_calling(projection)):
            return expand()
        if len(args) != 2 or kwargs or not all(has_dense_rows(x, HALVES) for x in args):
            return expand()
        latent, rotary = args
        weight = projection._operand(latent.dtype)
        if weight is None or projection.bias is not None or rotary.dtype != latent.dtype:
            return expand()
        widths = [self.qk_nope_head_dim, self.v_head_dim]
        matrices = weight.unflatten(0, (-1, sum(widths))).split(widths, 1)
        latents, pair = Latents(latent, rotary, matrices, expand), []
        for part, width in enumerate([widths[0] + rotary.shape[3], widths[1]]):
            shape = len(latent), len(matrices[0]), latent.shape[2], width
            pair.append(lazy := _Expansion.standing_for(shape, latent.dtype, latent.device))
            lazy.latents, lazy.part = latents, part
        return tuple(pair)
