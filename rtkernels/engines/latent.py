"""Multi-head latent attention for a mixed batch, over a paged cache of latents."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.batch import Batch
from rtkernels.engines.layers import Operand

# Keys are expanded this many at a time, which bounds the memory that a long context takes.
CHUNK_KEYS = 16384
MAX_ABSORBED_TOKENS = rehearsal.LONG_QUERY  # expanding a key costs what about 170 queries save


@dataclasses.dataclass
class Prompts:
    """The requests with many tokens.

    Attributes:
        cu_seqlens: Where each one's tokens start, counted from the first of them.
        earlier: For each chunk of a request's cached keys, its rows among these and the slots.
    """

    cu_seqlens: Tensor
    earlier: list[tuple[slice, Tensor]]


def _earlier_slots(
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


S = TypeVar("S", bound="Split")


@dataclasses.dataclass
class Split:
    """A batch as its requests with few tokens and its prompts. `tree` is the mask of drafts."""

    short: Batch | None
    prompts: Prompts | None = None
    short_start: int = 0
    prompt_rows: slice | None = None
    tree: Tensor | None = None

    @classmethod
    def around(
        cls: type[S],
        long: range,
        batch: Batch,
        starts: Sequence[int],
        seq_lens: Sequence[int],
        page_size: int,
    ) -> S:
        """The `long` requests begin or end the batch. The host knows `starts` and `seq_lens`."""

        def part(requests: range) -> tuple[slice, Tensor, list[int]]:
            assert batch.cu_seqlens_q is not None
            bounds, offset = slice(requests.start, requests.stop + 1), starts[requests.start]
            on_host = [start - offset for start in starts[bounds]]
            return (
                slice(requests.start, requests.stop),
                batch.cu_seqlens_q[bounds] - offset,
                on_host,
            )

        which, on_device, on_host = part(long)
        earlier = _earlier_slots(batch.block_table[which], on_host, seq_lens[which], page_size)
        rows = slice(starts[long.start], starts[long.stop])
        split = cls(None, Prompts(on_device, earlier), prompt_rows=rows)
        if short := range(long.start) or range(long.stop, len(seq_lens)):
            which, on_device, on_host = part(short)
            longest = max(end - start for start, end in itertools.pairwise(on_host))
            pages = batch.block_table[which], batch.seq_lens[which]
            split.short = Batch.of(*pages, on_device, on_host[-1], longest)
            split.short_start = starts[short.start]
        return split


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

    def __call__(
        self, q: Tensor, latent: Tensor, pe: Tensor, cache: Operand, split: Split, out: Tensor
    ) -> None:
        """`latent` and `pe` are this step's, and in the cache already."""
        if split.short:
            rows = slice(split.short_start, split.short_start + split.short.tokens)
            self._absorbed(q[rows], cache, split.short, split.tree, out[rows])
        if split.prompts:
            rows = split.prompt_rows or slice(None)
            self._expanded(q[rows], latent[rows], pe[rows], cache, split.prompts, out[rows])

    def _absorbed(
        self, q: Tensor, cache: Operand, batch: Batch, tree: Tensor | None, out: Tensor
    ) -> None:
        nope_dim = self.k_up.shape[-1]
        q_latent = rk.batched_linear(q[..., :nope_dim], self.k_up)
        mix = rk.mla_attention(
            q_latent,
            q[..., nope_dim:],
            cache,
            batch.block_table,
            batch.seq_lens,
            scale=self.scale,
            cu_seqlens_q=batch.cu_seqlens_q,
            mask=tree,
            mask_new_keys=tree is not None,
            max_seqlen_q=batch.query_hint,
        )
        rk.batched_linear(mix, self.v_up, out=out)

    def _expanded(
        self, q: Tensor, latent: Tensor, pe: Tensor, cache: Operand, prompts: Prompts, out: Tensor
    ) -> None:
        """This step's keys come first. Cached ones follow in chunks, and are merged in."""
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


def rehearse(
    plan: rehearsal.Rehearsal,
    run: Callable[[int, Split], None],
    table: Tensor,
    most: int,
    cached: int,
    *traits: Any,
) -> None:
    """`run` attends with so many tokens. A step has up to `most`, and a prompt `cached` keys."""

    def attend() -> None:
        for requests, tokens, hint in rehearsal.batches(len(table), most):
            run(tokens, Split(Batch.stand_in(table, requests, tokens, hint)))
            if tokens > MAX_ABSORBED_TOKENS and hint == rehearsal.LONG_QUERY:
                run(tokens, Split(None, Prompts(table.new_empty(requests + 1), [])))

    def absorb(tokens: int) -> None:
        run(tokens, Split(Batch.stand_in(table, 1, tokens, tokens)))

    def attend_to_earlier(keys: int) -> None:
        slots = plan.empty(keys, dtype=torch.int64)
        for tokens in {min(MAX_ABSORBED_TOKENS + 1, most), most}:
            run(tokens, Split(None, Prompts(table.new_empty(2), [(slice(0, tokens), slots)])))

    plan.add(attend, table, *traits)
    plan.add_by_tokens(absorb, most, table, *traits)
    if cached:
        plan.add_by_tokens(attend_to_earlier, min(CHUNK_KEYS, cached), table, *traits)
