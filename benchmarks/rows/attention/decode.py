import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row, randn

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16
WORKSPACE_BYTES = 256 * 2**20


class Heads(NamedTuple):
    q: int
    kv: int
    dim: int
    dtype: torch.dtype = torch.bfloat16

    def random_q(self, *leading: int) -> torch.Tensor:
        return randn(*leading, self.q, self.dim, dtype=self.dtype)

    def random_kv(self, *leading: int) -> torch.Tensor:
        return randn(*leading, self.kv, self.dim, dtype=self.dtype)


LLAMA = Heads(HEADS, KV_HEADS, HEAD_DIM)


class Pages:
    """Shuffled pages for requests of these lengths, as our table and as FlashInfer's lists."""

    def __init__(self, lengths: Sequence[int], heads: Heads = LLAMA) -> None:
        self.heads = heads
        self.seq_lens = torch.tensor(lengths, dtype=torch.int32, device="cuda")
        counts = (self.seq_lens + PAGE_SIZE - 1) // PAGE_SIZE
        self.indices = torch.randperm(int(counts.sum()), dtype=torch.int32, device="cuda")
        self.indptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        self.last_page_len = (self.seq_lens - 1) % PAGE_SIZE + 1
        rows = self.indices.split(counts.tolist())
        self.table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)

    def random_cache(self) -> torch.Tensor:
        return self.heads.random_kv(len(self.indices), PAGE_SIZE)

    def plan(self, wrapper: Any, *lists: torch.Tensor, **options: Any) -> None:
        """Has a FlashInfer wrapper plan for these heads."""
        *sizes, dtype = self.heads
        wrapper.plan(*lists, *sizes, PAGE_SIZE, q_data_type=dtype, **options)


def flashinfer_decode(pages: Pages) -> Any:
    """Its plan is made on the host beforehand, and is not timed."""
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    wrapper = peers.flashinfer().BatchDecodeWithPagedKVCacheWrapper(
        workspace, "NHD", use_tensor_cores=True
    )
    pages.plan(wrapper, pages.indptr, pages.indices, pages.last_page_len)
    return lambda q, k_cache, v_cache: wrapper.run(q, (k_cache, v_cache))


def decode(lengths: Sequence[int], heads: Heads = LLAMA) -> Case:
    pages = Pages(lengths, heads)
    return Case(
        make_inputs=lambda: (
            heads.random_q(len(lengths)),
            pages.random_cache(),
            pages.random_cache(),
        ),
        ours=lambda *qkv: rk.paged_attention(*qkv, pages.table, pages.seq_lens),
        baselines=[flashinfer_decode(pages)],
        read_bytes=2 * 2 * sum(lengths) * heads.kv * heads.dim,
    )


def with_fp8_caches(case: Case, num_caches: int) -> Case:
    """With the last inputs rounded to e4m3, against our own kernel on their 16-bit values."""
    scale = torch.ones(1, device="cuda")

    def make_inputs() -> tuple[list[Any], list[Any]]:
        inputs = case.make_inputs()
        others = inputs[:-num_caches]
        codes = [cache.to(torch.float8_e4m3fn) for cache in inputs[-num_caches:]]
        quantized = [rk.Quantized(cache, scale, rk.FP8_TENSOR) for cache in codes]
        return [*others, *quantized], [*others, *(cache.bfloat16() for cache in codes)]

    return dataclasses.replace(
        case,
        make_inputs=make_inputs,
        ours=lambda quantized, _: case.ours(*quantized),
        baselines=[lambda _, plain: case.ours(*plain)],
        read_bytes=case.read_bytes // 2,
    )


def fp8_decode(lengths: Sequence[int]) -> Case:
    pages, scale = Pages(lengths), torch.full((1,), 0.5, device="cuda")
    flashinfer = flashinfer_decode(pages)

    def cache() -> rk.Quantized:
        codes = (pages.random_cache() / scale.item()).to(torch.float8_e4m3fn)
        return rk.Quantized(codes, scale, rk.FP8_TENSOR)

    def reference(q: torch.Tensor, *caches: rk.Quantized) -> Any:
        return flashinfer(q, *(cache.values.bfloat16() * scale.item() for cache in caches))

    return Case(
        make_inputs=lambda: (randn(len(lengths), HEADS, HEAD_DIM), cache(), cache()),
        ours=lambda *qkv: rk.paged_attention(*qkv, pages.table, pages.seq_lens),
        baselines=[],
        reference=reference,
        read_bytes=2 * sum(lengths) * KV_HEADS * HEAD_DIM,
    )


def workspace() -> torch.Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def steps(count: int, step: int = 1) -> torch.Tensor:
    return torch.arange(count + 1, dtype=torch.int32, device="cuda") * step


ROWS = [
    Row("decode/b64-s4096", 0.98, partial(decode, [4096] * 64)),
    Row("decode/b1-s1024", 1.4, partial(decode, [1024])),
    Row("decode/b1-s32768", 1.1, partial(decode, [32768])),
    Row("decode/b16-s4096", 1.06, partial(decode, [4096] * 16)),
    Row("decode/b256-s1024", 1.02, partial(decode, [1024] * 256)),
    Row("decode/skewed", 1.0, partial(decode, [65536] + [512] * 127)),
    Row("decode/fp8-b64-s4096", 0.85, partial(fp8_decode, [4096] * 64)),
]
