"""Attention over caches of four bits, and over caches with scales per channel."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import rtkernels as rk
from benchmarks.harness import Case, Row
from benchmarks.rows.attention.decode import HEAD_DIM, KV_HEADS, LLAMA, Pages
from benchmarks.rows.attention.prefill import paged_case

INT4_TOKEN, INT8_CHANNEL = rk.Format("int4", (1, -1)), rk.Format("int8", (-1, -1, 1, 1))

Quantize = Callable[[torch.Tensor], rk.Quantized]


def _int4(cache: torch.Tensor) -> rk.Quantized:
    return rk.quantize(cache, INT4_TOKEN)


def _by_channel(cache: torch.Tensor) -> rk.Quantized:
    return rk.quantize(cache, INT8_CHANNEL)


def _nvfp4(cache: torch.Tensor) -> rk.Quantized:
    return rk.quantize(cache, rk.NVFP4, scale=torch.full((1,), 2.0**-8, device="cuda"))


def _quantized(case: Case, quantize: Quantize) -> Case:
    """Against our own kernel on the caches' 16-bit values."""

    def make_inputs() -> tuple[list[Any], list[Any]]:
        q, *caches = case.make_inputs()
        codes = [quantize(cache) for cache in caches]
        return [q, *codes], [q, *(rk.dequantize(x, dtype=torch.bfloat16) for x in codes)]

    def reference(quantized: list[Any], _: object) -> Any:
        """In float16: caches that are rounded to bfloat16 err more than our kernel on the codes."""
        q, *caches = quantized
        return case.ours(q.half(), *(rk.dequantize(x, dtype=torch.float16) for x in caches))

    return dataclasses.replace(
        case,
        make_inputs=make_inputs,
        ours=lambda quantized, _: case.ours(*quantized),
        baselines=[lambda _, plain: case.ours(*plain)],
        reference=reference,
    )


def decode(quantize: Quantize, scale_bytes: int, batch: int = 64, keys: int = 4096) -> Case:
    """For four-bit codes, with so many bytes of scales for each head of a token."""
    pages = Pages([keys] * batch)
    plain = Case(
        make_inputs=lambda: (LLAMA.random_q(batch), pages.random_cache(), pages.random_cache()),
        ours=lambda *qkv: rk.paged_attention(*qkv, pages.table, pages.seq_lens),
        baselines=[],
        read_bytes=2 * batch * keys * KV_HEADS * (HEAD_DIM // 2 + scale_bytes),
    )
    return dataclasses.replace(_quantized(plain, quantize), baselines=[])


def prefill(quantize: Quantize, batch: int = 4, length: int = 4096) -> Case:
    """A request's first rows are over ten times the typical size, and so is their rounding."""
    lengths = [length] * batch
    case = paged_case(Pages(lengths), lengths, True, [])
    return _quantized(dataclasses.replace(case, tolerance=0.1), quantize)


ROWS = [
    Row("decode/nvfp4-b64-s4096", 0.7, partial(decode, _nvfp4, HEAD_DIM // 16)),
    Row("slow/int4-cache-decode", 0.7, partial(decode, _int4, 4)),
    Row("slow/int4-cache-prefill", 0.85, partial(prefill, _int4)),
    Row("slow/channel-cache-prefill", 0.85, partial(prefill, _by_channel)),
]
