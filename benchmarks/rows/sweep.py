"""Shapes that nothing was designed for, to find cliffs: `python -m benchmarks sweep/`.

Odd batches, other models' widths and heads, and float16, against the other rows' baselines.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from benchmarks.harness import Case, Row
from benchmarks.rows import activation, mla, moe, norm, rope, sampling
from benchmarks.rows.attention import decode, prefill
from benchmarks.rows.attention.decode import LLAMA, Heads
from benchmarks.rows.linear import few_rows, many_rows

MIN_SPEEDUP = 0.97
BATCHES = 3, 7, 33, 200

# FlashInfer compiles its attention for each head size and dtype, so only three differ in those.
OTHER_HEADS = {
    "d64": Heads(64, 8, 64),  # gpt-oss
    "d256": Heads(16, 8, 256),  # Gemma 2 9B
    "f16": Heads(32, 32, 128, torch.float16),  # Llama 2 7B
}
OTHER_GROUPS = {
    "h32-8": LLAMA,
    "h28-4": Heads(28, 4, 128),  # Qwen2.5 7B
    "h8-1": Heads(8, 1, 128),  # an eighth of Llama 3 70B
}
ALL_HEADS = OTHER_GROUPS | OTHER_HEADS

# Features and depth.
WEIGHTS = [
    (4608, 3584),  # Qwen2.5 7B, qkv
    (3584, 18944),  # and down
    (27648, 5120),  # Qwen2.5 14B, gate and up
    (1280, 8192),  # an eighth of Llama 3 70B, qkv
    (8192, 1024),  # and out
    (896, 4864),  # Qwen2.5 0.5B, down
    (256, 7168),  # DeepSeek V3, router
]
LAYERS = {
    "mixtral-tp4": moe.Layer(experts=8, top_k=2, hidden=4096, inner=3584),
    "deepseek-lite": moe.Layer(experts=64, top_k=6, hidden=2048, inner=1408),
    "qwen3-next-tp2": moe.Layer(experts=512, top_k=10, hidden=2048, inner=256),
}


def _rows(
    name: str, case: Callable[..., Case], shapes: Iterable[tuple[int, ...]], **options: Any
) -> Iterator[Row]:
    for shape in shapes:
        sizes = "x".join(map(str, shape))
        yield Row(f"sweep/{name}/{sizes}", MIN_SPEEDUP, partial(case, *shape, **options))


def _products(tokens: Iterable[int], weights: Iterable[tuple[int, int]]) -> list[tuple[int, ...]]:
    return [(count, *weight) for weight, count in product(weights, tokens)]


def _decode(batch: int, keys: int, heads: Heads) -> Case:
    """Lengths are spread between half of `keys` and all."""
    return decode.decode([keys - keys * i // (2 * batch) for i in range(batch)], heads)


def _prefill_over_fp8(batch: int, queries: int, keys: int) -> Case:
    return decode.with_fp8_caches(prefill.appended(batch, queries, keys), 2)


def _row_ops() -> Iterator[Row]:
    shapes = [(3, 2048), (7, 5120), (33, 7168), (200, 3584), (3000, 2880), (9000, 896)]
    for case in (norm.rmsnorm, norm.add_rmsnorm):
        yield from _rows(case.__name__, case, [*shapes, (700, 16384), (9000, 128)])
        yield from _rows(f"{case.__name__}/f16", case, [(200, 5120)], dtype=torch.float16)
    gated = activation.gated_activation
    shapes = [(3, 18944), (7, 768), (33, 11008), (200, 29568), (9000, 768)]
    yield from _rows("gated_activation", gated, shapes)
    yield from _rows("gated_activation/f16", gated, [(200, 11008)], dtype=torch.float16)
    for name in ("h28-4", *OTHER_HEADS):
        yield from _rows(f"rope/{name}", rope.rope, [(7,), (200,), (3000,)], heads=ALL_HEADS[name])


def _linear() -> Iterator[Row]:
    yield from _rows("linear", few_rows.linear, _products((*BATCHES, 80, 160, 300, 1100), WEIGHTS))
    yield from _rows(
        "linear/f16", few_rows.linear, _products(BATCHES, [(4096, 11008)]), dtype=torch.float16
    )
    quantized = WEIGHTS[:4]
    # cuBLAS takes block scales only for a multiple of four rows.
    yield from _rows(
        "linear-fp8-block", few_rows.fp8_block, _products((4, 36, 200, 1100), quantized)
    )
    yield from _rows("linear-fp8-row", many_rows.fp8_row, _products((7, 33, 200, 1100), quantized))
    # Past a few rows, cuBLAS on the dequantized weight is faster than torch's int4 product.
    yield from _rows("linear-int4", few_rows.int4_against_torch, _products((3, 7), quantized))
    yield from _rows(
        "linear-int4", many_rows.int4_against_bfloat16, _products((33, 200), quantized)
    )


def _attention() -> Iterator[Row]:
    for name, heads in ALL_HEADS.items():
        shapes = [(3, 9000), (7, 700), (33, 3000), (200, 500)]
        yield from _rows(f"decode/{name}", _decode, shapes, heads=heads)
        dense = prefill.dense if name in OTHER_GROUPS else prefill.dense_against_torch
        yield from _rows(f"prefill/{name}", dense, [(1, 700), (3, 3000), (33, 200)], heads=heads)
        backends = prefill.BACKENDS if name in OTHER_GROUPS else ["fa2"]
        shapes = [(33, 3, 2000), (7, 33, 3000), (3, 200, 5000)]
        yield from _rows(
            f"paged-prefill/{name}", prefill.appended, shapes, heads=heads, backends=backends
        )
    shapes = [(3, 200, 5000), (3, 3000, 3000)]
    yield from _rows("paged-prefill/fp8-cache", _prefill_over_fp8, shapes)
    yield from _rows("paged-prefill/fp8-flashinfer", prefill.appended_over_fp8, shapes)
    shapes = [(3, 8192), (7, 1024), (33, 3072), (200, 512)]
    yield from _rows("mla", mla.mla, _products((16, 64, 128), shapes))
    yield from _rows("mla/fp8-cache", mla.fp8_mla, _products((16, 128), shapes[2:]))


def _experts() -> Iterator[Row]:
    for name, layer in LAYERS.items():
        tokens = [(count,) for count in (*BATCHES, 1100)]
        yield from _rows(f"fused_moe/{name}", partial(moe.fused_moe, layer), tokens)
    shapes = [
        (64, 3, 2816, 2048),
        (64, 33, 2048, 1408),
        (8, 200, 7168, 4096),
        (32, 300, 2880, 2880),
    ]
    yield from _rows("grouped_linear", moe.grouped_linear, shapes)


def _sampling() -> Iterator[Row]:
    shapes = [(3, 262144), (7, 32000), (33, 151936), (200, 50257)]
    yield from _rows("sample/topk-topp", sampling.top_k_top_p, shapes)
    yield from _rows("sample/topp", sampling.top_p, shapes)


ROWS = [*_row_ops(), *_linear(), *_attention(), *_experts(), *_sampling()]
