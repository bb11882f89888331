"""The sparse attention of DeepSeek V3.2 and GLM: the backend, and overrides for the layer."""

from typing import Any

import torch
from torch import Tensor

from rtkernels.engines import latent, rehearsal
from rtkernels.engines.indexer import Indexer
from rtkernels.engines.layers import Operand, plain, scaled_cache
from rtkernels.engines.sglang import attention, mla, modules

# SGLang makes either the first two or the last, which joins them.
KEYS_AND_WEIGHTS = ("wk", "weights_proj", "wk_weights_proj")


class Backend(mla.Backend):
    """A layer without an indexer keeps the latest selection."""

    init_forward_metadata_in_graph = attention.Backend.init_forward_metadata_in_graph

    def _view(self, layer: Any, stored: Any) -> Operand:
        """In pages of one token. SGLang's FP8 rows mostly have their scales with them."""
        rows = stored.key()
        if self.token_to_kv_pool.dsa_kv_cache_store_fp8:
            return rows.view(torch.uint8)
        scale = torch.ones((), dtype=torch.float32, device=rows.device)
        return scaled_cache(rows, scale, attention.CACHE_ELEMENTS.get(rows.dtype))

    def _index_pages(self, layer: Any) -> Tensor:
        return self.token_to_kv_pool.get_index_k_with_scale_buffer(layer.layer_id)

    def forward_decode(
        self, q: Tensor, k: None, v: None, layer: Any, step: Any, *args: Any, **named: Any
    ) -> Tensor:
        if layer.indexer:
            pool, pages = self.forward_metadata[False], self._index_pages(layer)
            selected = layer.indexer.select(named["projected"], pages, pool.slots, pool.batch)
            self.split = latent.Split(selected)
        return super().forward_decode(q, k, v, layer, step, *args, **named)

    forward_extend = forward_decode

    def rehearse(self, layer: Any, plan: rehearsal.Rehearsal, most: int) -> None:
        if indexer := layer.indexer:

            def run(tokens: int) -> None:
                split = latent.Split(indexer.stand_in(plan, tokens))
                self._run_on_stand_ins(layer, plan, tokens, split)

            table = plan.empty(*self.page_starts.shape, dtype=torch.int32)
            indexer.rehearse(plan, most, self._index_pages(layer), table, self.dtype)
            plan.add_by_tokens(run, most)


class SelfAttention(mla.SelfAttention):
    def prepare(self: Any) -> None:
        super().prepare()
        self.attn_mha.indexer = None
        if stock := self.indexer:
            norm, rope = stock.k_norm, modules.angles_of(stock.rotary_emb)
            options = dict(weight=plain(norm.weight), bias=plain(norm.bias))
            options.update(eps=norm.variance_epsilon)
            stock.ours = Indexer(stock.n_heads, stock.index_topk, options, rope)
            self.attn_mha.indexer = stock.ours

    def for_indexer(self: Any, x: Tensor, q_latent: Tensor, positions: Tensor) -> Tensor | None:
        if not (stock := self.indexer):
            return None
        rest = [getattr(stock, name)(x)[0] for name in KEYS_AND_WEIGHTS if hasattr(stock, name)]
        projected = torch.cat([stock.wq_b(q_latent)[0], *rest], dim=1)
        stock.ours.rotate(projected, positions)
        return projected
