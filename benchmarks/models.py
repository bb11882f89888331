"""The example's model at real models' shapes, with random weights, and its float32 reference."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import linear, rms_norm, silu

import rtkernels as rk
from benchmarks.harness import randn
from examples.llm.model import Layer, Model

MATRICES = "qkv", "output", "gate_up", "down"
EPS = 1e-5
TIE = 0.3  # between two router logits, whose deviation is 1
OUTLIER_COLUMNS, OUTLIER_SIZE = slice(7, None, 500), 5


class Shape(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int = 128256
    experts: int = 0  # as in Qwen3-MoE, which also norms q and k
    experts_per_token: int = 0


LLAMA_8B = Shape(32, 4096, 14336, 32, 8, 128)
LLAMA_1B = Shape(16, 2048, 8192, 32, 8, 64)
QWEN3_30B = Shape(48, 2048, 768, 32, 4, 128, 151936, experts=128, experts_per_token=8)


@dataclasses.dataclass
class RecordingModel(Model):
    """Keeps the experts that each layer picks."""

    picks: list[torch.Tensor] = dataclasses.field(default_factory=list)

    def route(self, y: torch.Tensor, layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
        weights, ids = super().route(y, layer)
        self.picks.append(ids)
        return weights, ids


def normal(*shape: int) -> torch.Tensor:
    return randn(*shape).mul_(shape[-1] ** -0.5)


def trained_like(*shape: int) -> torch.Tensor:
    """With heavy tails and a few large columns, so that a lossless weight has its escapes."""
    weight = normal(*shape).mul_(randn(*shape).mul_(0.25).exp_())
    weight[..., OUTLIER_COLUMNS] *= OUTLIER_SIZE
    return weight.mul_(shape[-1] ** -0.5 / weight.std())


def random_model(shape: Shape, weight: Callable[..., torch.Tensor] = normal) -> Model:
    layers, width, inner, heads, kv_heads, head_dim, vocabulary, experts, top_k = shape
    stack = (experts,) if experts else ()

    def norm(size: int = width) -> torch.Tensor:
        return 1 + 0.1 * randn(size)

    def layer() -> Layer:
        qkv, output = (
            weight((heads + 2 * kv_heads) * head_dim, width),
            weight(width, heads * head_dim),
        )
        gate_up, down = weight(*stack, 2 * inner, width), weight(*stack, width, inner)
        made = Layer(norm(), qkv, output, norm(), gate_up, down)
        if experts:
            made.q_norm, made.k_norm, made.router = (
                norm(head_dim),
                norm(head_dim),
                weight(experts, width),
            )
        return made

    inv_freq = torch.tensor(rk.rope_frequencies(head_dim, theta=500_000.0), device="cuda")
    embedding, head = randn(vocabulary, width), weight(vocabulary, width)
    arrays = embedding, [layer() for _ in range(layers)], norm(), head, inv_freq
    return Model(*arrays, heads, kv_heads, head_dim, EPS, experts_per_token=top_k, renormalize=True)


def quantize_layers(model: Model, format: rk.Format) -> Model:
    """A quantized copy. The model's own matrices are rounded too, so that the two agree."""

    def rounded(weight: torch.Tensor) -> rk.Quantized:
        quantized = rk.quantize(weight, format)
        weight.copy_(rk.dequantize(quantized, dtype=weight.dtype))
        return rk.prepare_weight(quantized)

    layers = [
        dataclasses.replace(layer, **{name: rounded(getattr(layer, name)) for name in MATRICES})
        for layer in model.layers
    ]
    head = rounded(model.head) if format == rk.LOSSLESS else model.head
    return dataclasses.replace(model, layers=layers, head=head)


def bytes_of(weight: torch.Tensor | rk.Quantized) -> int:
    parts = (weight.values, weight.scales) if isinstance(weight, rk.Quantized) else (weight,)
    return sum(part.nbytes for part in parts)


def bytes_for_a_token(model: Model) -> float:
    """Of the weights that it uses."""
    layer = model.layers[0]
    mlp = bytes_of(layer.gate_up) + bytes_of(layer.down)
    if layer.router is not None:
        mlp = bytes_of(layer.router) + mlp * model.experts_per_token // layer.router.shape[0]
    attention = bytes_of(layer.qkv) + bytes_of(layer.output)
    return len(model.layers) * (attention + mlp) + bytes_of(model.head)


@contextlib.contextmanager
def _tf32_products() -> Iterator[None]:
    """They round 8 times more finely than bfloat16, and spare a long prompt several seconds."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def _normed(x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    return x if weight is None else rms_norm(x, weight.shape, weight.float(), EPS)


def _mlp(x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    gate, up = linear(x, gate_up.float()).chunk(2, -1)
    return linear(silu(gate) * up, down.float())


def _experts(
    x: torch.Tensor, layer: Layer, router: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    """Rounding may break a tie either way, and all later layers would differ. So the experts are
    given, and must be the best but for ties."""
    logits = linear(x, router.float())
    picked = logits.gather(1, ids.long())
    shortfall = (logits.topk(ids.shape[1]).values - picked).abs().max()
    assert shortfall < TIE, f"a picked expert's logit is {shortfall:.2f} off the best"
    gate_up, down = (torch.as_tensor(matrices) for matrices in (layer.gate_up, layer.down))
    results = [
        torch.stack([_mlp(row, gate_up[e], down[e]) for e in chosen])
        for row, chosen in zip(x, ids, strict=True)
    ]
    return torch.einsum("tk,tkw->tw", picked.softmax(-1), torch.stack(results))


@_tf32_products()
def float32_logits(
    model: Model,
    tokens: torch.Tensor,
    cos_sin: torch.Tensor,
    attention: Callable[..., torch.Tensor],
    rows: torch.Tensor | None,
    picks: Sequence[torch.Tensor],
) -> torch.Tensor:
    """In plain torch. `attention` takes a layer's index, and its q, k and v.

    A mixture of experts follows the `picks` of a `RecordingModel`.
    """
    cos, sin = cos_sin[:, None].chunk(2, -1)

    def rotate(heads: torch.Tensor, norm: torch.Tensor | None) -> torch.Tensor:
        low, high = _normed(heads, norm).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    x = model.embedding[tokens].float()
    for index, layer in enumerate(model.layers):
        qkv = linear(_normed(x, layer.attention_norm), layer.qkv.float())
        sizes = [model.heads, model.kv_heads, model.kv_heads]
        q, k, v = qkv.unflatten(1, (-1, model.head_dim)).split(sizes, dim=1)
        attended = attention(index, rotate(q, layer.q_norm), rotate(k, layer.k_norm), v)
        x += linear(attended.flatten(1), layer.output.float())
        y = _normed(x, layer.mlp_norm)
        if layer.router is None:
            x += _mlp(y, layer.gate_up, layer.down)
        else:
            x += _experts(y, layer, layer.router, picks[index])
    return linear(_normed(x if rows is None else x[rows], model.final_norm), model.head.float())
