"""DeepSeek's multi-head latent attention: the backend, and overrides for the layer."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.engines import latent, rehearsal
from rtkernels.engines.batch import Batch
from rtkernels.engines.layers import HALVES, Operand, plain
from rtkernels.engines.sglang import attention, modules


class Backend(attention.Backend):
    def init_forward_metadata_in_graph(self, step: Any) -> None:
        """SGLang puts a batch's decodes after its prompts."""
        super().init_forward_metadata_in_graph(step)
        if step.forward_mode.is_idle():
            return
        pool = self.forward_metadata[False]
        self.split = latent.Split(pool.batch, tree=pool.tree)
        if step.forward_mode.is_decode() or step.forward_mode.is_target_verify():
            return
        lengths = step.extend_seq_lens_cpu
        if long := [i for i, n in enumerate(lengths) if n > latent.MAX_ABSORBED_TOKENS]:
            starts = list(itertools.accumulate(lengths, initial=0))
            seq_lens = list(map(sum, zip(step.extend_prefix_lens_cpu, lengths, strict=True)))
            prompts = range(long[-1] + 1)
            self.split = latent.Split.around(prompts, pool.batch, starts, seq_lens, self.page_size)

    def _view(self, layer: Any, stored: Any) -> Operand:
        return self._paged(stored.key()[:, 0], layer.k_scale_float or layer.k_scale)

    def forward_decode(
        self, q: Tensor, k: None, v: None, layer: Any, step: Any, *_: Any, k_rope: Tensor, **__: Any
    ) -> Tensor:
        """`k_rope` is a token's whole row of the cache."""
        out = attention.offered_output(step, (len(q), layer.tp_q_head_num, -1))
        slots = self.forward_metadata[False].slots[: len(q)]
        return self._serve(layer, q, k_rope, slots, self.split, out).flatten(1)

    forward_extend = forward_decode

    def _serve(
        self, layer: Any, q: Tensor, new: Tensor, slots: Tensor, split: latent.Split, out: Any
    ) -> Tensor:
        cache, attend = self.caches(layer), layer.attend
        latents, pe = new.tensor_split([attend.k_up.shape[1]], dim=1)
        rk.write_mla_cache(latents, pe, cache, slots)
        out = q.new_empty(*q.shape[:2], layer.v_head_dim) if out is None else out
        attend(q, latents, pe[:, None], cache, split, out)
        return out

    def rehearse(self, layer: Any, plan: rehearsal.Rehearsal, most: int) -> None:
        cache = self.caches(layer)
        table = plan.empty(*self.page_starts.shape, dtype=torch.int32)
        run = functools.partial(self._run_on_stand_ins, layer, plan)

        def verify() -> None:
            for *shape, tree in self.drafts.batches():
                run(shape[1], latent.Split(Batch.stand_in(table, *shape), tree=tree))

        longest = table.shape[1] * self.page_size
        latent.rehearse(plan, run, table, most, longest, cache)
        plan.add(verify, cache)

    def _run_on_stand_ins(
        self, layer: Any, plan: rehearsal.Rehearsal, tokens: int, split: latent.Split
    ) -> None:
        _, latent_dim, nope_dim = layer.attend.k_up.shape
        q = plan.empty(tokens, layer.tp_q_head_num, layer.qk_head_dim, dtype=self.dtype)
        new = q.new_empty(tokens, latent_dim + layer.qk_head_dim - nope_dim)
        self._serve(layer, q, new, plan.empty(tokens, dtype=torch.int64), split, None)


class SelfAttention:
    """Overrides for `DeepseekV2AttentionMLA`."""

    def prepare(self: Any) -> None:
        """SGLang's two halves of a 16-bit `kv_b_proj` follow its updates. Others we make anew."""
        projection = self.kv_b_proj
        if hasattr(projection, "rtkernels_matrices") or self.w_kc.dtype not in HALVES:
            identity = torch.eye(self.kv_lora_rank).to(self.kv_a_layernorm.weight)
            ours = getattr(projection, "rtkernels_linear", None)
            matrix = rk.linear(identity, ours.weight) if ours else projection(identity)[0]
            heads = matrix.T.unflatten(0, (self.num_local_heads, -1))
            keys, values = heads.tensor_split([self.qk_nope_head_dim], dim=1)
            self.w_kc, self.w_vc = keys.mT.contiguous().mT, values.contiguous().mT
        self.attn_mha.attend = latent.LatentAttention(
            plain(self.w_kc).mT,
            plain(self.w_vc).mT,
            lambda rows: projection(rows)[0],
            float(self.scaling),
        )

    def rotate(self: Any, q: Tensor, new: Tensor, positions: Tensor) -> None:
        """In place, and with the latents' norm."""
        latents, pe = new.tensor_split([self.kv_lora_rank], dim=1)
        self.kv_a_layernorm.norm(latents, out=latents)
        parts = q[..., self.qk_nope_head_dim :], pe[:, None]
        rk.rope(*parts, positions, out=parts, **modules.angles_of(self.rotary_emb))

    def for_indexer(self, x: Tensor, q_latent: Tensor, positions: Tensor) -> Tensor | None:
        return None

    def project(self: Any, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The queries, the cache's new rows, and what an indexer needs."""
        if self.q_lora_rank is None:
            q, new, projected = self.q_proj(x)[0], self.kv_a_proj_with_mqa(x)[0], None
        else:
            q, new = self.fused_qkv_a_proj_with_mqa(x)[0].tensor_split([self.q_lora_rank], dim=1)
            q_latent = self.q_a_layernorm(q)
            q, projected = self.q_b_proj(q_latent)[0], self.for_indexer(x, q_latent, positions)
        q = q.unflatten(1, (-1, self.qk_head_dim))
        self.rotate(q, new, positions)
        return q, new, projected

    def forward(
        self: Any, positions: Tensor, hidden_states: Tensor, forward_batch: Any, **_: Any
    ) -> Tensor:
        q, new, projected = self.project(hidden_states, positions)
        attended = self.attn_mha(q, None, None, forward_batch, k_rope=new, projected=projected)
        return self.o_proj(attended)[0]
