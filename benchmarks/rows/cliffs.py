"""Twice the tokens must not take more than twice the time: `python -m benchmarks cliff/`.

Each row is one call, against two calls with half of its tokens each, in every pair of formats.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

import rtkernels as rk
from benchmarks import models
from benchmarks.harness import Case, Row, randn
from benchmarks.rows import moe

TOKENS = [2**power for power in range(1, 14)]
SKEW = 1.5  # the spread of the experts' popularity, against that of a token's own logits


class Formats(NamedTuple):
    x: rk.Format | None
    weight: rk.Format | None
    batch_invariant: bool = False

    def weight_of(self, *shape: int) -> Any:
        plain = models.normal(*shape)
        return rk.prepare_weight(rk.quantize(plain, self.weight)) if self.weight else plain


FORMATS = {
    "bf16": Formats(None, None),
    "bf16-invariant": Formats(None, None, True),
    "lossless": Formats(None, rk.LOSSLESS),
    "w8a16": Formats(None, rk.FP8_BLOCK),
    "w4a16": Formats(None, rk.INT4_GROUP),
    "w4a16-invariant": Formats(None, rk.INT4_GROUP, True),
    "w2a16": Formats(None, rk.Format("int2", (1, 64), "float16", zero_point=True)),
    "nvfp4": Formats(None, rk.NVFP4),
    "mxfp4": Formats(None, rk.MXFP4),
    "fp8-row": Formats(rk.FP8_ROW, rk.FP8_ROW),
    "fp8-block": Formats(rk.FP8_GROUP, rk.FP8_BLOCK),
    "fp8-block-invariant": Formats(rk.FP8_GROUP, rk.FP8_BLOCK, True),
    "mxfp8": Formats(rk.MXFP8, rk.MXFP8),
    "int8": Formats(rk.INT8_ROW, rk.INT8_ROW),
    "w4a8": Formats(rk.FP8_ROW, rk.INT4_GROUP),
    "w4a4": Formats(rk.MXFP4, rk.MXFP4),
}
WEIGHTS = {"llama8b-up": (28672, 4096), "llama8b-down": (4096, 14336), "deepseek-qkv": (2112, 7168)}
LAYERS = {"qwen3-30b": moe.QWEN3_30B, "gpt-oss-20b": moe.Layer(32, 4, 2880, 2880)}


def _whole_and_halves(
    op: Callable[..., torch.Tensor], make_inputs: Callable[[], Any], read_bytes: int, flops: int
) -> Case:
    """`make_inputs` gives the arguments of the whole call, and of each half."""
    return Case(
        make_inputs=make_inputs,
        ours=lambda whole, *_: op(*whole),
        baselines=[lambda _, *halves: [op(*half) for half in halves]],
        reference=lambda _, *halves: torch.cat([op(*half) for half in halves]),
        read_bytes=read_bytes,
        flops=flops,
        tolerance=0.1,  # an 8-bit or 4-bit code between the experts' products may flip
    )


def _parts(tokens: int) -> list[slice]:
    return [slice(None), slice(tokens // 2), slice(tokens // 2, None)]


def linear(formats: Formats, tokens: int, features: int, depth: int) -> Case:
    def make_inputs() -> list[tuple[Any, ...]]:
        x, weight = randn(tokens, depth), formats.weight_of(features, depth)
        parts = [x[part] for part in _parts(tokens)]
        return [(rk.quantize(rows, formats.x) if formats.x else rows, weight) for rows in parts]

    op = partial(rk.linear, batch_invariant=formats.batch_invariant)
    read_bytes = models.bytes_of(formats.weight_of(features, depth))
    return _whole_and_halves(op, make_inputs, read_bytes, 2 * tokens * features * depth)


def fused_moe(formats: Formats, tokens: int, layer: moe.Layer) -> Case:
    """A few experts get most of the tokens."""
    experts, top_k, hidden, inner = layer

    def make_inputs() -> list[tuple[Any, ...]]:
        matrices = [formats.weight_of(experts, *s) for s in ((2 * inner, hidden), (hidden, inner))]
        best, ids = (randn(tokens, experts) + SKEW * randn(experts)).topk(top_k)
        x, weights = randn(tokens, hidden), best.softmax(-1)
        return [(x[part], *matrices, weights[part], ids[part]) for part in _parts(tokens)]

    op = partial(rk.fused_moe, input_quant=formats.x, batch_invariant=formats.batch_invariant)
    expert_bytes = models.bytes_of(formats.weight_of(3 * inner, hidden))
    return _whole_and_halves(
        op, make_inputs, top_k * expert_bytes, 6 * tokens * top_k * hidden * inner
    )


def _rows() -> Iterator[Row]:
    for (name, formats), tokens in product(FORMATS.items(), TOKENS):
        for layer, sizes in WEIGHTS.items():
            yield Row(f"cliff/{name}/{layer}/{tokens}", 1, partial(linear, formats, tokens, *sizes))
        for layer, experts in LAYERS.items():
            yield Row(
                f"cliff/{name}/{layer}/{tokens}", 1, partial(fused_moe, formats, tokens, experts)
            )


ROWS = list(_rows())
