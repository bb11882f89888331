"""DeepSeek's indexer in FP8, against DeepGEMM's scores followed by vLLM's top-k."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import rtkernels as rk
from benchmarks.harness import Row, randn
from benchmarks.rows.attention.decode import steps
from benchmarks.rows.versus import Calls, Heat, Race, as_float32

HEADS, HEAD_DIM, PAGE_SIZE, TOP_K = 64, 128, 64, 2048
DECODE_TOP_KS = "cooperative", "persistent", "per_row"


class Inputs(NamedTuple):
    """`ends` is how many keys each query sees, as `[requests, queries]`."""

    q: rk.Quantized
    weights: torch.Tensor
    cache: rk.Quantized
    table: torch.Tensor
    ends: torch.Tensor
    keys: int

    def scaled_weights(self) -> torch.Tensor:
        """DeepGEMM takes the queries' scales in these."""
        return self.weights * self.q.scales.view_as(self.weights)


def deep_gemm_decode(inputs: Inputs) -> Calls:
    """A page holds its codes and then its scales. The schedule is not timed."""
    from vllm.model_executor.layers.indexer_topk import get_indexer_topk
    from vllm.utils import deep_gemm

    q, _, cache, table, ends, keys = inputs
    parts = [part.flatten(1).view(torch.uint8) for part in (cache.values, cache.scales)]
    pages = torch.cat(parts, 1).view(table.numel(), PAGE_SIZE, 1, -1)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, PAGE_SIZE, deep_gemm.get_num_sms())
    operands = (q.values[:, None], None), pages, inputs.scaled_weights(), ends, table

    def call(top_k: Callable[..., None]) -> torch.Tensor:
        scores = deep_gemm.fp8_fp4_paged_mqa_logits(*operands, schedule, max_model_len=keys)
        kept = ends.new_empty(len(scores), TOP_K)
        top_k(scores, ends, next_n=1, topk_indices=kept, topk_tokens=TOP_K, max_seq_len=keys)
        return kept

    return {f"DeepGEMM, {name}": partial(call, get_indexer_topk(name)) for name in DECODE_TOP_KS}


def deep_gemm_prefill(inputs: Inputs) -> Calls:
    """It is spared the gathering of the request's pages."""
    from vllm.model_executor.layers.indexer_topk import get_indexer_topk
    from vllm.utils import deep_gemm

    q, _, cache, _, (ends,), keys = inputs
    starts, gathered = torch.zeros_like(ends), (cache.values.flatten(0, 1), cache.scales.flatten())
    operands = (q.values, None), gathered, inputs.scaled_weights(), starts, ends

    def call() -> torch.Tensor:
        scores = deep_gemm.fp8_fp4_mqa_logits(*operands, max_seqlen_k=keys)
        kept = ends.new_empty(len(scores), TOP_K)
        get_indexer_topk("auto").forward_prefill(scores, starts, ends, kept, TOP_K)
        return kept

    return {"DeepGEMM": call}


def _float32_scores(inputs: Inputs) -> torch.Tensor:
    """A head at a time, to save memory."""
    q = as_float32(inputs.q).unflatten(0, inputs.ends.shape)
    keys = as_float32(inputs.cache)[inputs.table].flatten(1, 2)
    scores = sum(
        inputs.weights[:, head, None] * (q[:, :, head] @ keys.mT).flatten(0, 1).relu()
        for head in range(HEADS)
    )
    positions = torch.arange(inputs.keys, device=scores.device)
    return scores.masked_fill(positions >= inputs.ends.view(-1, 1), -torch.inf)


def _share_missed(kept: torch.Tensor, scores: torch.Tensor) -> float:
    """Of the best keys. Pages lie in order, so our slots are the peers' positions modulo `keys`."""
    positions = kept.long() % scores.shape[1]
    is_kept = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, positions, True)
    return (~is_kept.gather(1, scores.topk(TOP_K).indices)).float().mean().item()


def indexer(peer: Callable[[Inputs], Calls], requests: int, queries: int, keys: int) -> Race:
    """Each request's queries are its last tokens."""
    tokens, pages = requests * queries, requests * keys // PAGE_SIZE

    def make_heat() -> Heat:
        q = rk.quantize(randn(tokens, HEADS, HEAD_DIM), rk.FP8_ROW)
        cache = rk.quantize(randn(pages, PAGE_SIZE, HEAD_DIM), rk.FP8_ROW)
        weights = randn(tokens, HEADS, dtype=torch.float32)
        table = steps(pages - 1).view(requests, -1)
        ends = (keys - queries + 1 + steps(queries - 1)).repeat(requests, 1)
        inputs = Inputs(q, weights, cache, table, ends, keys)
        select = partial(
            rk.indexer_select,
            *(q, weights, cache, table, table.new_full((requests,), keys)),
            top_k=TOP_K,
            cu_seqlens_q=steps(requests, queries) if queries > 1 else None,
        )
        return Heat(lambda: select()[0], peer(inputs), partial(_float32_scores, inputs))

    read_bytes = (requests * keys + tokens * HEADS) * HEAD_DIM
    flops = tokens * (keys - queries // 2) * HEADS * HEAD_DIM
    return Race(make_heat, read_bytes, flops, error=_share_missed, tolerance=0.005)


ROWS = [
    Row("versus/indexer-decode", 1.1, partial(indexer, deep_gemm_decode, 64, 1, 16384)),
    Row("versus/indexer-prefill", 1.1, partial(indexer, deep_gemm_prefill, 1, 2048, 16384)),
]
