"""Multi-head latent attention for a mixed batch, over a paged cache of latents."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.engines.layers import Operand

# Keys are expanded this many at a time, which bounds the memory that a long context takes.
CHUNK_KEYS = 16384


@dataclasses.dataclass
class Prompts:
    """The requests with many tokens, which end a batch.

    Attributes:
        cu_seqlens: Where each one's tokens start, counted from the first of them.
        earlier: For each chunk of a request's cached keys, its rows among these and the slots.
    """

    cu_seqlens: Tensor
    earlier: list[tuple[slice, Tensor]]


def earlier_slots(
    table: Tensor, starts: Sequence[int], seq_lens: Sequence[int], page_size: int
) -> list[tuple[slice, Tensor]]:
    """`Prompts.earlier`, from lengths that the host knows."""
    chunks = []
    for pages, start, end, length in zip(table, starts, starts[1:], seq_lens, strict=False):
        cached = length - (end - start)
        if cached > 0 and end > start:
            within = torch.arange(page_size, device=table.device)
            slots = (pages[: -(-cached // page_size), None].long() * page_size + within).flatten()
            chunks += [(slice(start, end), chunk) for chunk in slots[:cached].split(CHUNK_KEYS)]
    return chunks


@dataclasses.dataclass(eq=False)
class LatentAttention:
    """Few queries meet the latents as they are; for many, expanding the keys takes less arithmetic.

    Attributes:
        k_up: `[heads, latent_dim, nope_dim]`.
        v_up: `[heads, value_dim, latent_dim]`.
        expand: From `[keys, latent_dim]` to `[keys, heads * (nope_dim + value_dim)]`.
        scale: Of the scores.
    """

    k_up: Tensor
    v_up: Tensor
    expand: Callable[[Tensor], Tensor]
    scale: float

    def absorbed(
        self, q: Tensor, cache: Operand, *pages: Tensor, out: Tensor, **options: Any
    ) -> None:
        """`pages` and `options` are those of `rk.mla_attention`."""
        nope_dim = self.k_up.shape[-1]
        q_latent = rk.batched_linear(q[..., :nope_dim], self.k_up)
        mix = rk.mla_attention(
            q_latent, q[..., nope_dim:], cache, *pages, scale=self.scale, **options
        )
        rk.batched_linear(mix, self.v_up, out=out)

    def expanded(
        self, q: Tensor, latent: Tensor, pe: Tensor, cache: Operand, prompts: Prompts, out: Tensor
    ) -> None:
        """`latent` and `pe` are this step's. Cached keys follow in chunks, and are merged in."""
        starts = prompts.cu_seqlens
        _, lse = rk.attention(
            q,
            *self._keys_and_values(latent, pe),
            cu_seqlens_q=starts,
            cu_seqlens_k=starts,
            causal=True,
            scale=self.scale,
            return_lse=True,
            out=out,
        )
        for rows, slots in prompts.earlier:
            latents, pes = self._parts(cache)
            latent, pe = rk.gather_kv_cache(latents, pes, slots, dtype=q.dtype)
            k, v = self._keys_and_values(latent[:, 0], pe)
            part, part_lse = rk.attention(q[rows], k, v, scale=self.scale, return_lse=True)
            so_far = out[rows], lse[rows]
            rk.merge_states([so_far[0], part], [so_far[1], part_lse], out=so_far)

    def _keys_and_values(self, latent: Tensor, pe: Tensor) -> tuple[Tensor, Tensor]:
        heads, _, nope_dim = self.k_up.shape
        expanded = self.expand(latent).view(len(latent), heads, -1)
        return rk.concat_heads(expanded[..., :nope_dim], pe), expanded[..., nope_dim:]

    def _parts(self, cache: Operand) -> list[Operand]:
        """The latents and the rotary parts, as two caches of one head."""
        codes = cache if isinstance(cache, Tensor) else cache.values
        parts = codes[:, :, None].tensor_split([self.k_up.shape[1]], dim=-1)
        if isinstance(cache, Tensor):
            return list(parts)
        return [dataclasses.replace(cache, values=part) for part in parts]
