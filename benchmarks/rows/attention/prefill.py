import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row
from benchmarks.rows.attention.decode import (
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    LLAMA,
    WORKSPACE_BYTES,
    Heads,
    Pages,
    with_fp8_caches,
)

TOLERANCE = 0.05  # the first rows average few values, and so are far above the typical size
BACKENDS = "fa3", "fa2"

Attend = Callable[..., torch.Tensor]


def _offsets(counts: Sequence[int]) -> torch.Tensor:
    return torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device="cuda")


def _workspace() -> torch.Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _costs(
    queries: Sequence[int], keys: Sequence[int], causal: bool, heads: Heads = LLAMA
) -> dict[str, Any]:
    requests = zip(queries, keys, strict=True)
    pairs = sum(n * m - (n * (n - 1) // 2 if causal else 0) for n, m in requests)
    query_bytes = 2 * sum(queries) * heads.q * heads.dim
    return dict(
        flops=4 * pairs * heads.q * heads.dim,
        read_bytes=query_bytes + 4 * sum(keys) * heads.kv * heads.dim,
        written_bytes=query_bytes,
    )


def _dense_inputs(batch: int, length: int, heads: Heads = LLAMA) -> list[torch.Tensor]:
    return [make(batch, length) for make in (heads.random_q, heads.random_kv, heads.random_kv)]


def dense_against_torch(
    batch: int,
    length: int,
    causal: bool = True,
    heads: Heads = LLAMA,
    backend: SDPBackend = SDPBackend.CUDNN_ATTENTION,
) -> Case:
    def sdpa(*arrays: torch.Tensor) -> torch.Tensor:
        q, k, v = (array.transpose(1, 2) for array in arrays)
        with sdpa_kernel(backend):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)

    return Case(
        make_inputs=partial(_dense_inputs, batch, length, heads),
        ours=partial(rk.attention, causal=causal),
        baselines=[sdpa],
        tolerance=TOLERANCE,
        **_costs([length] * batch, [length] * batch, causal, heads),
    )


def flashinfer_ragged(batch: int, length: int, causal: bool = True, heads: Heads = LLAMA) -> Attend:
    """FlashAttention 3, on requests that lie one after another."""
    offsets, (*sizes, dtype) = _offsets([length] * batch), heads
    ragged = peers.flashinfer().BatchPrefillWithRaggedKVCacheWrapper(_workspace(), backend="fa3")
    ragged.plan(offsets, offsets, *sizes, causal=causal, q_data_type=dtype)
    return ragged.run


def dense(batch: int, length: int, causal: bool = True, heads: Heads = LLAMA) -> Case:
    ragged = flashinfer_ragged(batch, length, causal, heads)

    def flash_attention_3(*arrays: torch.Tensor) -> torch.Tensor:
        return ragged(*(array.flatten(0, 1) for array in arrays))

    case = dense_against_torch(batch, length, causal, heads)
    return dataclasses.replace(case, baselines=[flash_attention_3, *case.baselines])


class Fp8Case(Case):
    def verify(self) -> None:
        """Weights in e4m3 err by a share of a row's size, which falls a hundredfold along q."""
        assert self.reference is not None
        inputs = self.make_inputs()
        got, wanted = self.ours(*inputs).float(), self.reference(*inputs).float()
        errors = (got - wanted).norm(dim=-1) / wanted.norm(dim=-1)
        assert errors.max() < self.tolerance, f"a row is off by {errors.max():.1%}"


def fp8(batch: int, length: int) -> Case:
    """Against our own bfloat16 kernel, on the values before they are rounded."""

    def make_inputs() -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        arrays = _dense_inputs(batch, length)
        return [array.to(torch.float8_e4m3fn) for array in arrays], arrays

    scale, attend = torch.ones(1, device="cuda"), partial(rk.attention, causal=True)
    return Fp8Case(
        make_inputs=make_inputs,
        ours=lambda codes, _: attend(*(rk.Quantized(x, scale, rk.FP8_TENSOR) for x in codes)),
        baselines=[lambda _, arrays: attend(*arrays)],
        reference=lambda codes, _: attend(*(x.bfloat16() for x in codes)),
        read_bytes=batch * length * (HEADS + 2 * KV_HEADS) * HEAD_DIM,
        written_bytes=2 * batch * length * HEADS * HEAD_DIM,
        flops=_costs([length] * batch, [length] * batch, True)["flops"] // 2,  # at twice the rate
        tolerance=0.06,
    )


def _page_lists(pages: Pages, first: int, end: int) -> tuple[torch.Tensor, ...]:
    """For the requests from `first` up to `end`."""
    indptr = pages.indptr[first : end + 1]
    return (
        indptr - indptr[0],
        pages.indices[indptr[0] : indptr[-1]],
        pages.last_page_len[first:end],
    )


def _flashinfer_prefill(
    pages: Pages, queries: Sequence[int], causal: bool, backend: str, **options: Any
) -> Attend:
    """Of the first `len(queries)` requests."""
    wrapper = peers.flashinfer().BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend=backend)
    lists = _page_lists(pages, 0, len(queries))
    pages.plan(wrapper, _offsets(queries), *lists, causal=causal, **options)
    return lambda q, k, v, out=None: wrapper.run(q, (k, v), out=out)


def paged_case(pages: Pages, queries: list[int], causal: bool, baselines: list[Attend]) -> Case:
    offsets = _offsets(queries)
    return Case(
        make_inputs=lambda: (
            pages.heads.random_q(sum(queries)),
            pages.random_cache(),
            pages.random_cache(),
        ),
        ours=lambda *qkv: rk.paged_attention(
            *qkv, pages.table, pages.seq_lens, cu_seqlens_q=offsets, causal=causal
        ),
        baselines=baselines,
        tolerance=TOLERANCE,
        **_costs(queries, pages.seq_lens.tolist(), causal, pages.heads),
    )


def paged(batch: int, length: int, causal: bool = True, backend: str = "fa3") -> Case:
    lengths = [length] * batch
    pages = Pages(lengths)
    return paged_case(
        pages, lengths, causal, [_flashinfer_prefill(pages, lengths, causal, backend)]
    )


def appended(
    batch: int, queries: int, keys: int, heads: Heads = LLAMA, backends: Sequence[str] = BACKENDS
) -> Case:
    """Each request's last `queries` tokens, of `keys`."""
    pages, counts = Pages([keys] * batch, heads), [queries] * batch
    baselines = [_flashinfer_prefill(pages, counts, True, backend) for backend in backends]
    return paged_case(pages, counts, True, baselines)


def appended_over_fp8(batch: int, queries: int, keys: int) -> Case:
    """As `appended`, over e4m3 caches, which FlashAttention 3 takes only with an FP8 q."""
    pages, counts = Pages([keys] * batch), [queries] * batch
    flashinfer = _flashinfer_prefill(pages, counts, True, "fa2", kv_data_type=torch.float8_e4m3fn)

    def on_codes(quantized: list[Any], _: object) -> torch.Tensor:
        q, k, v = quantized
        return flashinfer(q, k.values, v.values)

    case = with_fp8_caches(paged_case(pages, counts, True, []), 2)
    return dataclasses.replace(case, baselines=[on_codes])


def mixed(chunk: int, chunk_keys: int, decodes: int, decode_keys: int) -> Case:
    queries, pages = [chunk] + [1] * decodes, Pages([chunk_keys] + [decode_keys] * decodes)
    prefill = _flashinfer_prefill(pages, [chunk], True, "fa3")
    decode = peers.flashinfer().BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), use_tensor_cores=True, backend="fa2"
    )
    pages.plan(decode, *_page_lists(pages, 1, len(queries)))

    def two_calls(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(q)
        prefill(q[:chunk], k, v, out[:chunk])
        decode.run(q[chunk:], (k, v), out=out[chunk:])
        return out

    one_call = [_flashinfer_prefill(pages, queries, True, backend) for backend in BACKENDS]
    return paged_case(pages, queries, True, [two_calls, *one_call])


SHAPES = {
    "b4-s4096": (4, 4096),
    "b1-s16384": (1, 16384),
    "b16-s1024": (16, 1024),
    "b2-s8192-full": (2, 8192, False),
}

ROWS = [
    *(
        Row(f"prefill/{name}", 1.02 if name.endswith("full") else 1.0, partial(dense, *shape))
        for name, shape in SHAPES.items()
    ),
    *(Row(f"paged-prefill/{name}", 1.1, partial(paged, *shape)) for name, shape in SHAPES.items()),
    Row("paged-mixed/chunk", 1.1, partial(mixed, 2048, 8192, 63, 4096)),
    Row("prefill/fp8-b1-s16384", 1.35, partial(fp8, 1, 16384)),
]
