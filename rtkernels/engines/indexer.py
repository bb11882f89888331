"""The lightning indexer of DeepSeek V3.2 and GLM, on an engine's cache of its keys."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.batch import Batch

HEAD_DIM, MAX_HEADS = 128, 128


@dataclasses.dataclass(eq=False)
class Indexer:
    """A token's row of `projected` holds its queries, its key, and a weight for each query.

    The models' constant factors are left out, since they change no ranking.

    Attributes:
        key_norm: The options of `rk.layernorm`.
        rope: Those of `rk.rope`.
    """

    heads: int
    top_k: int
    key_norm: dict[str, Any]
    rope: dict[str, Any]

    @property
    def width(self) -> int:
        return (self.heads + 1) * HEAD_DIM + self.heads

    def rotate(self, projected: Tensor, positions: Tensor) -> None:
        """In place, and with the key's norm."""
        q, k, _ = self._parts(projected)
        rk.layernorm(k, out=k, **self.key_norm)
        rk.rope(q, k[:, None], positions, out=(q, k[:, None]), **self.rope)

    def select(self, projected: Tensor, pages: Tensor, slots: Tensor, batch: Batch) -> Batch:
        """Caches the keys. In the result, each token is a request with pages of one token."""
        (q, k, weights), cache = self._parts(projected[: batch.tokens]), _as_keys(pages)
        rk.write_mla_cache(k, None, cache, slots[: batch.tokens])
        selected = rk.indexer_select(
            rk.quantize(q, rk.FP8_ROW),
            weights,
            cache,
            batch.block_table,
            batch.seq_lens,
            top_k=self.top_k,
            cu_seqlens_q=batch.cu_seqlens_q,
        )
        return Batch(*selected, None, batch.tokens, query_hint=1)

    def stand_in(self, plan: rehearsal.Rehearsal, tokens: int) -> Batch:
        """For what `select` gives."""
        slots = plan.empty(tokens, self.top_k, dtype=torch.int32)
        return Batch(slots, slots.new_empty(tokens), None, tokens, query_hint=1)

    def rehearse(
        self, plan: rehearsal.Rehearsal, most: int, pages: Tensor, table: Tensor, dtype: torch.dtype
    ) -> None:
        def run(requests: int, tokens: int, longest: int) -> None:
            projected = plan.empty(tokens, self.width, dtype=dtype)
            indices = plan.empty(tokens, dtype=torch.int64)
            self.rotate(projected, indices)
            self.select(projected, pages, indices, Batch.stand_in(table, requests, tokens, longest))

        def run_batches() -> None:
            for shape in rehearsal.batches(len(table), most):
                run(*shape)

        plan.add(run_batches, self)
        plan.add_by_tokens(lambda tokens: run(1, tokens, tokens), most, self)

    def _parts(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, weights = projected.split([self.heads * HEAD_DIM, HEAD_DIM, self.heads], dim=1)
        return q.unflatten(1, (self.heads, HEAD_DIM)), k, weights


def _as_keys(pages: Tensor) -> rk.Quantized:
    """In both engines, the bytes of a page are all its keys' codes and then their scales."""
    page_size = pages[0].numel() // (HEAD_DIM + torch.float32.itemsize)
    codes, scales = pages.view(len(pages), -1).tensor_split([page_size * HEAD_DIM], dim=1)
    codes = codes.view(torch.float8_e4m3fn).unflatten(1, (page_size, HEAD_DIM))
    return rk.Quantized(codes, scales.view(torch.float32)[..., None], rk.FP8_ROW)
