"""Hyper-connections: the modules that make a block's input from several residual streams."""

from typing import Any, NamedTuple

import torch
from torch.nn import Module, functional

import rtkernels as rk
from rtkernels.transformers._norms import Norm
from rtkernels.transformers._probe import TOKENS, Tap, normal, same, spread, twin_of
from rtkernels.transformers._replacement import (
    FLOATS,
    Context,
    Replacement,
    has_dense_rows,
    is_plain,
    may_skip_calling,
)

MAX_STREAMS, MAX_HIDDEN = 8, 2**14


class Connected(NamedTuple):
    """With one axis for the tokens."""

    x: torch.Tensor
    gates: tuple[torch.Tensor, ...]  # `post`, and any `comb`; a head has neither
    streams: torch.Tensor


class Connection(Replacement):
    """Its facts are the number of streams and their width."""

    _facts: tuple[int, int]

    def _token_shape(self) -> tuple[int, ...]:
        """Of one token's streams, as the module takes them."""
        raise NotImplementedError

    def _may_connect(self) -> bool:
        """Whether it is still as probed, and no hook would miss a call."""
        raise NotImplementedError

    def _connect(self, streams: torch.Tensor, previous: Any = None, norm: Any = None) -> Connected:
        """`previous` is a block's result and its gates, and `norm` a `Norm` for the input."""
        raise NotImplementedError

    def _as_returned(self, x: torch.Tensor, gates: Any, given: torch.Tensor) -> Any:
        """What the module's own `forward` makes of these."""
        raise NotImplementedError

    def _takes(self, given: Any) -> bool:
        fits = has_dense_rows(given, FLOATS) and given.shape[2:] == self._token_shape()
        return fits and self._may_connect()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self._takes(args[0]):
            return super().forward(*args, **kwargs)
        x, gates, _ = self._connect(args[0].reshape(-1, *self._facts))
        x, *by_token = (each.unflatten(0, args[0].shape[:2]) for each in (x, *gates))
        return self._as_returned(x, by_token, args[0])


def _agree(found: Any, expected: Any) -> bool:
    if not isinstance(expected, tuple):
        return same(found, expected)
    return all(same(*pair) for pair in zip(found, expected, strict=True))


def _own_number(module: Module, *parts: str) -> Any:
    return next((v for name, v in vars(module).items() if any(p in name for p in parts)), None)


class SinkhornConnection(Connection):
    """DeepSeek V4's, and its head. The parameters are the weight, the bias and the scales."""

    def _description(self) -> str:
        return "hyper_head" if self._is_head(self) else "hyper_connection"

    @staticmethod
    def _is_head(module: Module) -> bool:
        weight, _, _ = module._parameters.values()
        return len(weight) == module.hc_mult

    @staticmethod
    def _options(module: Module) -> dict[str, Any]:
        options = dict(eps=_own_number(module, "eps"), iterations=_own_number(module, "sinkhorn"))
        return {name: value for name, value in options.items() if value is not None}

    @classmethod
    def recognise(cls, module: Any, context: Context) -> tuple[int, int] | None:
        if "hc_mult" not in vars(module) or list(module._modules) != ["input_norm"]:
            return None
        twin, count = twin_of(module), module.hc_mult
        weight, bias, scales = twin._parameters.values()
        hidden = weight.shape[1] // count
        if count > MAX_STREAMS or hidden > MAX_HIDDEN:
            return None
        weight /= weight.shape[1] ** 0.5
        for name in [name for name in vars(twin) if "eps" in name]:
            setattr(twin, name, 0.01)  # so that it shows where it is added
        streams, options = spread(*TOKENS, count, hidden), cls._options(twin)
        flat = functional.rms_norm(streams.flatten(2), weight.shape[1:], eps=module.input_norm._eps)
        sizes = [count, count, count * count][: len(scales)]
        parts = zip((flat @ weight.T).split(sizes, -1), scales, bias.split(sizes), strict=True)
        pre, *others = (product * scale + offset for product, scale, offset in parts)
        expected: Any = ((pre.sigmoid() + options["eps"])[..., None] * streams).sum(2)
        if others:
            comb = _sinkhorn(others[1].unflatten(-1, (count, count)), **options)
            expected = 2 * others[0].sigmoid(), comb, expected
        return (count, hidden) if _agree(twin(streams.clone()), expected) else None

    def _token_shape(self) -> tuple[int, ...]:
        return self._facts

    def _may_connect(self) -> bool:
        norm = self.input_norm
        are_plain = all(is_plain(p) and p.dtype in FLOATS for p in self._parameters.values())
        return are_plain and _is_rms(norm) and not norm._parameters and may_skip_calling(norm)

    def _connect(self, streams: torch.Tensor, previous: Any = None, norm: Any = None) -> Connected:
        weight, bias, scales = self._parameters.values()
        options = dict(self._options(self), norm_eps=self.input_norm._eps)
        gains = norm and norm._parameters.get("weight")
        if gains is not None and norm._eps == options["norm_eps"]:
            options["norm_weight"] = norm._bare_rms_weight(gains.dtype)
        if previous is not None:
            options.update(previous=previous, new_streams=torch.empty_like(streams))
        if self._is_head(self):
            return Connected(rk.hyper_head(streams, weight, scales, bias, **options), (), streams)
        x, post, comb, *written = rk.hyper_connection(streams, weight, scales, bias, **options)
        if norm is not None and options.get("norm_weight") is None:
            x = norm(x)
        return Connected(x, (post, comb), written[0] if written else streams)

    def _as_returned(self, x: torch.Tensor, gates: Any, given: torch.Tensor) -> Any:
        return (*gates, x) if gates else x


def _sinkhorn(logits: torch.Tensor, eps: float, iterations: int) -> torch.Tensor:
    comb = logits.softmax(-1) + eps
    for axis in [-2, *[-1, -2] * (iterations - 1)]:
        comb = comb / (comb.sum(axis, keepdim=True) + eps)
    return comb


def _is_rms(norm: Module) -> bool:
    return isinstance(norm, Norm) and not norm._facts.is_centred


class GatedConnection(Connection):
    """Qwen4's. Its children are a norm of each stream, and the linear layers for the gates."""

    def _description(self) -> str:
        return "hyper_gate"

    @classmethod
    def recognise(cls, module: Any, context: Context) -> tuple[int, int] | None:
        if "hc_count" not in vars(module) or module._parameters:
            return None
        (norm_name, norm), *linears = module.named_children()
        count, width = module.hc_count, len(norm.weight)
        if count > MAX_STREAMS or width > count * MAX_HIDDEN or len(linears) not in (2, 3):
            return None
        taps = {name: Tap(*TOKENS, child.out_features) for name, child in linears}
        down, up, *inject = taps.values()
        normed, given = Tap(*TOKENS, width), normal(*TOKENS, width)
        for tap in taps.values():
            tap.result = 3 * normal(*tap.result.shape)  # lest the gates saturate
        found = twin_of(module, **taps, **{norm_name: normed})(given.clone())
        x = (up.result.sigmoid() * normed.result).unflatten(-1, (count, -1)).mean(-2)
        pairs = [(normed.given, given), (up.given, functional.silu(down.result / count))]
        pairs += [(tap.given, normed.result) for tap in (down, *inject)]
        expected = (x, given, 2 * (inject[0].result / count).sigmoid()) if inject else x
        fits = all(same(*pair) for pair in pairs) and _agree(found, expected)
        return (count, width // count) if fits else None

    def _token_shape(self) -> tuple[int, ...]:
        return (self._facts[0] * self._facts[1],)

    def _may_connect(self) -> bool:
        return may_skip_calling(*self.children())

    def _connect(self, streams: torch.Tensor, previous: Any = None, norm: Any = None) -> Connected:
        own_norm, down, up, *inject = self.children()
        if previous is not None and self._may_fuse(own_norm):
            normed, streams = rk.hyper_mix_rmsnorm(
                *(streams, *previous),
                weight=own_norm.weight.view(self._facts),
                eps=own_norm._eps,
                weight_offset=own_norm._facts.weight_offset,
                new_streams=torch.empty_like(streams),
            )
        else:
            if previous is not None:
                streams = rk.hyper_mix(streams, *previous, new_streams=torch.empty_like(streams))
            normed = own_norm(streams.flatten(1)).view(streams.shape)
        flat, dtype = normed.flatten(1), normed.dtype
        gates = up(rk.activation(down(flat) / self._facts[0])).to(dtype).view(normed.shape)
        x, *post = rk.hyper_gate(normed, gates, *(linear(flat).to(dtype) for linear in inject))
        return Connected(x if norm is None else norm(x), tuple(post), streams)

    def _may_fuse(self, norm: Any) -> bool:
        is_bare = norm._parameters.get("bias") is None and is_plain(norm._parameters.get("weight"))
        return is_bare and _is_rms(norm) and norm._group_size == self._facts[1]

    def _as_returned(self, x: torch.Tensor, gates: Any, given: torch.Tensor) -> Any:
        return (x, given, gates[0].to(x.dtype)) if gates else x
