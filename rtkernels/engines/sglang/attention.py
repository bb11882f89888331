"""An attention backend that reads SGLang's own cache.

All that a step takes from the scheduler's tables is copied before its first layer, inside the graph
where there is one. So the overlap scheduler may change them as soon as that is done.
"""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from torch import Tensor

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.batch import Batch
from rtkernels.engines.layers import KvCache, Operand, scaled_cache
from rtkernels.engines.sglang.drafts import Drafts

CACHE_ELEMENTS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


@dataclasses.dataclass
class Step:
    """A step as one pool of the cache sees it. `tree` says which drafts each draft sees."""

    batch: Batch
    slots: Tensor
    tree: Tensor | None = None


class Backend(AttentionBackend):
    """Layers with a window may have a pool of their own, which numbers a token's slot otherwise.

    A layer that has a `rotation` gives its heads as they were projected.
    """

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any) -> None:
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.page_size, self.dtype = runner.page_size, runner.dtype
        self.page_starts = self.req_to_token_pool.req_to_token[:, :: self.page_size]
        self.has_window_pool = self.kv_layers.routes_to(IdSpaceKind.SLIDING_WINDOW)
        self.drafts = Drafts(runner.server_args, len(self.page_starts), self.page_starts.device)
        self._caches: dict[int, Any] = {}

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """None is needed: a graph makes its own page table."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def _snapshot_prefill_shared_reads(self, step: Any) -> SharedReadEnds:
        return SharedReadEnds.PRE_REPLAY

    @property
    def verify_mask(self) -> Any:
        return self.drafts.mask

    def update_verify_buffers_to_fill_after_draft(self, *_: Any) -> None:
        """The draft has written its tree where we read it."""

    def init_forward_metadata_out_graph(self, step: Any, in_capture: bool = False) -> None:
        if step.forward_mode.is_target_verify():
            self.drafts.stage(step)

    def init_forward_metadata_in_graph(self, step: Any) -> None:
        """One `Step` for each pool, by whether it is the windows'."""
        if step.forward_mode.is_idle():
            return
        seq_lens, tokens, tree = step.seq_lens.int(), len(step.input_ids), None
        if step.forward_mode.is_decode():
            starts, longest = seq_lens, 1  # a decode has no use for starts
        elif step.forward_mode.is_target_verify():
            longest, tree = step.spec_info.draft_token_num, self.drafts.tree(tokens)
            starts, seq_lens = self.drafts.starts[: len(seq_lens) + 1], seq_lens + longest
        else:
            ends = step.extend_seq_lens.cumsum(0, dtype=torch.int32)
            starts, longest = torch.nn.functional.pad(ends, (1, 0)), max(step.extend_seq_lens_cpu)
        page_starts = self.page_starts[step.req_pool_indices]
        self.forward_metadata = {}
        for is_window in {False, self.has_window_pool}:
            table = self._slots(is_window, page_starts).int() // self.page_size
            batch = Batch.of(table, seq_lens, starts, tokens, longest)
            slots = self._slots(is_window, step.out_cache_loc).long()
            self.forward_metadata[is_window] = Step(batch, slots, tree)

    def _slots(self, is_window: bool, slots: Tensor) -> Tensor:
        return self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots) if is_window else slots

    def caches(self, layer: Any) -> Any:
        stored = self.kv_layers.read(layer.layer_id)  # waits for a prefix that the host is sending
        if layer.layer_id not in self._caches:
            self._caches[layer.layer_id] = self._view(layer, stored)
        return self._caches[layer.layer_id]

    def _view(self, layer: Any, stored: Any) -> Any:
        keys, values = stored.kv()
        return (
            self._paged(keys, layer.k_scale_float or layer.k_scale),
            self._paged(values, layer.v_scale_float or layer.v_scale),
        )

    def _paged(self, codes: Tensor, scale: Any) -> Operand:
        """SGLang keeps `[slots, ...]`."""
        scale = torch.tensor(float(scale or 1), dtype=torch.float32, device=codes.device)
        pages = codes.unflatten(0, (-1, self.page_size))
        return scaled_cache(pages, scale, CACHE_ELEMENTS.get(codes.dtype))

    def _pool_of(self, layer: Any) -> Step:
        role = IdSpaceKind.SLIDING_WINDOW
        is_window = self.has_window_pool and self.kv_layers.plays(layer.layer_id, role)
        return self.forward_metadata[is_window]

    def decode_from(self, product: dict[str, Any], layer: Any, step: Any) -> Tensor:
        """From the `arguments` of the heads' projection, whose kernel then writes the cache."""
        pool, caches = self._pool_of(layer), self.caches(layer)
        q = layer.rotation.of_product(product, step.positions, caches, pool.slots)
        return self._attend(layer, q, caches, pool.batch, None, None).flatten(1)

    def forward_decode(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, step: Any, *_: Any, **__: Any
    ) -> Tensor:
        pool, caches = self._pool_of(layer), self.caches(layer)
        q = self._write(layer, (q, k, v), step.positions, caches, pool.slots[: len(q)])
        out = offered_output(step, q.shape)
        return self._attend(layer, q, caches, pool.batch, pool.tree, out).flatten(1)

    forward_extend = forward_decode

    def _write(
        self, layer: Any, qkv: Any, positions: Tensor, caches: KvCache, slots: Tensor
    ) -> Tensor:
        """Gives the queries."""
        q, k, v = (x.view(len(x), -1, layer.head_dim) for x in qkv)
        if rotation := getattr(layer, "rotation", None):
            return rotation((q, k, v), positions, caches, slots)
        rk.write_kv_cache(k, v, *caches, slots)
        return q

    def _attend(
        self, layer: Any, q: Tensor, caches: KvCache, batch: Batch, tree: Tensor | None, out: Any
    ) -> Tensor:
        reach = layer.sliding_window_size
        return rk.paged_attention(
            q,
            *caches,
            batch.block_table,
            batch.seq_lens,
            cu_seqlens_q=batch.cu_seqlens_q,
            scale=float(layer.scaling),
            window=(reach, 0) if reach > 0 else None,
            softcap=layer.logit_cap or None,
            sinks=getattr(layer, "sinks", None),
            mask=tree,
            mask_new_keys=tree is not None,
            max_seqlen_q=batch.query_hint,
            out=out,
        )

    def rehearse(self, layer: Any, plan: rehearsal.Rehearsal, most: int) -> None:
        caches, dim = self.caches(layer), layer.head_dim
        widths = [heads * dim for heads in (layer.tp_q_head_num, *[layer.tp_k_head_num] * 2)]

        def write(tokens: int) -> None:
            qkv = plan.empty(tokens, sum(widths), dtype=self.dtype).split(widths, 1)
            indices = plan.empty(tokens, dtype=torch.int64)
            self._write(layer, qkv, indices, caches, indices)

        def attend() -> None:
            table = plan.empty(*self.page_starts.shape, dtype=torch.int32)
            plain = [(*shape, None) for shape in rehearsal.batches(len(table), most)]
            for requests, tokens, longest, tree in (*plain, *self.drafts.batches()):
                q = plan.empty(tokens, layer.tp_q_head_num, dim, dtype=self.dtype)
                batch = Batch.stand_in(table, requests, tokens, longest)
                self._attend(layer, q, caches, batch, tree, None)

        plan.add_by_tokens(write, most, caches, getattr(layer, "rotation", None))
        plan.add(attend, caches, layer.sliding_window_size, layer.logit_cap)


def offered_output(step: Any, shape: Any) -> Tensor | None:
    """Where the next piece of a prefill's graph reads. Any other result is copied there."""
    return None if step._attn_output is None else step._attn_output.view(shape)
