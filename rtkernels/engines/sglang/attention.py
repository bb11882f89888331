"""An attention backend that reads SGLang's own cache. Keys get there with their rope."""

import functools
from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from torch import Tensor

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.batch import Batch
from rtkernels.engines.layers import KvCache, scaled_cache
from rtkernels.engines.sglang import scope

CACHE_ELEMENTS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


@register_attention_backend(scope.BACKEND)
class Backend(AttentionBackend):
    """Layers with a window may have a pool of their own, which numbers a token's slot otherwise."""

    def __init__(self, runner: Any) -> None:
        if reason := scope.why_not_attention(runner.server_args):
            raise ValueError(f"rtkernels cannot be the attention backend: {reason}")
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.page_size = runner.page_size
        self.page_starts = self.req_to_token_pool.req_to_token[:, :: self.page_size]
        self.has_window_pool = self.kv_layers.routes_to(IdSpaceKind.SLIDING_WINDOW)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """None is needed: a graph makes its own page table."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_in_graph(self, step: Any) -> None:
        """One batch for each pool, by whether it is the windows'."""
        if step.forward_mode.is_idle():
            return
        seq_lens, tokens = step.seq_lens.int(), len(step.input_ids)
        starts, longest = seq_lens, 1  # a decode has no use for starts
        if not step.forward_mode.is_decode():
            ends = step.extend_seq_lens.cumsum(0, dtype=torch.int32)
            starts, longest = torch.nn.functional.pad(ends, (1, 0)), max(step.extend_seq_lens_cpu)
        slots = self.page_starts[step.req_pool_indices]
        self.forward_metadata = {
            is_window: Batch.of(
                self._slots(is_window, slots).int() // self.page_size,
                *(seq_lens, starts, tokens, longest),
            )
            for is_window in {False, self.has_window_pool}
        }

    def _slots(self, is_window: bool, slots: Tensor) -> Tensor:
        return self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots) if is_window else slots

    def _in_window_pool(self, layer: Any) -> bool:
        role = IdSpaceKind.SLIDING_WINDOW
        return self.has_window_pool and self.kv_layers.plays(layer.layer_id, role)

    def new_slots(self, layer: Any, step: Any) -> Tensor:
        return self._slots(self._in_window_pool(layer), step.out_cache_loc).long()

    def caches(self, layer: Any) -> KvCache:
        """SGLang keeps `[slots, kv_heads, head_dim]`."""
        keys, values = (
            scaled_cache(
                codes.unflatten(0, (-1, self.page_size)),
                _scale(float(scale or 1), codes.device),
                CACHE_ELEMENTS.get(codes.dtype),
            )
            for codes, scale in zip(
                self.kv_layers.read(layer.layer_id).kv(),
                (layer.k_scale_float or layer.k_scale, layer.v_scale_float or layer.v_scale),
                strict=True,
            )
        )
        return keys, values

    def forward_decode(self, q: Tensor, k: Any, v: Any, layer: Any, *_: Any, **__: Any) -> Tensor:
        batch = self.forward_metadata[self._in_window_pool(layer)]
        return self._attend(layer, q.view(len(q), -1, layer.head_dim), batch).flatten(1)

    forward_extend = forward_decode

    def _attend(self, layer: Any, q: Tensor, batch: Batch) -> Tensor:
        reach = layer.sliding_window_size
        return rk.paged_attention(
            q,
            *self.caches(layer),
            batch.block_table,
            batch.seq_lens,
            cu_seqlens_q=batch.cu_seqlens_q,
            scale=float(layer.scaling),
            window=(reach, 0) if reach > 0 else None,
            softcap=layer.logit_cap or None,
            max_seqlen_q=batch.query_hint,
        )

    def rehearse(
        self, layer: Any, plan: rehearsal.Rehearsal, most: int, dtype: torch.dtype
    ) -> None:
        def attend() -> None:
            table = plan.empty(*self.page_starts.shape, dtype=torch.int32)
            for requests, tokens, hint in rehearsal.batches(len(table), most):
                q = plan.empty(tokens, layer.tp_q_head_num, layer.head_dim, dtype=dtype)
                self._attend(layer, q, Batch.stand_in(table, requests, tokens, hint))

        plan.add(attend, self.caches(layer), layer.sliding_window_size, layer.logit_cap)


@functools.cache
def _scale(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=device)
