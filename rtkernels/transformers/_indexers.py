"""The indexers of DeepSeek V4, Qwen4 and MiniMax M3, which choose the keys that a query sees.

Each makes its queries and keys with its own children and its family's functions, and keeps the
keys in transformers' cache. Our kernels then score and select, so no array of all heads' scores is
made. A probe runs the same steps in float32, where a formula stands for the kernels.
"""

import inspect
import sys
import types
from typing import Any, ClassVar

import torch
from torch.nn import Module, functional
from transformers import cache_utils

import rtkernels as rk
from rtkernels.transformers._attention import NAME
from rtkernels.transformers._compression import compress, counts_of, pool
from rtkernels.transformers._probe import normal, same, twin_of
from rtkernels.transformers._replacement import HALVES, Context, may_skip_calling
from rtkernels.transformers._selection import Selector, as_mask

MAX_HEADS, MAX_HEAD_DIM, MAX_WIDE_HEADS, MAX_WIDE_HEAD_DIM, MAX_RATIO = 128, 128, 32, 256, 1024
MAX_BLOCK_HEADS, MAX_BLOCK_SIZE, MAX_TOP_BLOCKS = 16, 1024, 1024
PROBE_WIDTH, PROBE_PADDING = 8, 3
PROBE_STEPS = (27, 27), (28, 1), (33, 5)  # the length so far, and how much of it is new


def _seen_counts(counts: torch.Tensor, tokens: int) -> torch.Tensor:
    """How many tokens each new one sees, from a compression mask. Padding sees none."""
    counts = counts[:, -tokens - 1 :]
    return counts[:, 1:].masked_fill(counts.diff() == 0, 0)


def _top(scores: torch.Tensor, top_k: int) -> torch.Tensor:
    best, numbers = scores.topk(top_k)
    return numbers.masked_fill(best == -torch.inf, -1)


def _best_groups(
    q: Any, weights: Any, keys: Any, seen: Any, ratio: int, top_k: int
) -> torch.Tensor:
    """`[batch, tokens, top_k]` numbers of groups, or -1. `q` has its heads after the tokens."""
    (batch, tokens, *_), groups = q.shape, keys.shape[1]
    top_k = min(top_k, groups)
    if q.dtype not in HALVES:
        scores = (q @ keys[:, None].to(q.dtype).mT).relu()
        scores = (scores if weights is None else scores * weights[..., None]).sum(2)
        is_unfinished = torch.arange(groups, device=q.device) >= seen[..., None] // ratio
        return _top(scores.masked_fill(is_unfinished, -torch.inf), top_k)
    table = torch.arange(batch, device=q.device).repeat_interleave(tokens)  # a row is one page
    slots, _ = rk.indexer_select(
        q.flatten(0, 1),
        None if weights is None else weights.flatten(0, 1),
        *(keys.to(q.dtype), table[:, None], seen.flatten()),
        top_k=top_k,
        compress_ratio=ratio,
    )
    return torch.where(slots < 0, -1, slots % groups).view(batch, tokens, top_k)


def _keys_of_best_blocks(
    q: Any, keys: Any, is_real: Any, lengths: Any, block_size: int, top_k: int
) -> torch.Tensor:
    """`[batch, heads, tokens, top_k * block_size]` keys, or -1, for a `q` with those axes."""
    (batch, _, tokens, _), capacity = q.shape, keys.shape[1]
    top_k = min(top_k, -(-capacity // block_size))
    integers: Any = dict(dtype=torch.int32, device=q.device)
    if q.dtype not in HALVES:
        positions = lengths.view(-1, 1, 1, 1) + torch.arange(-tokens, 0, **integers)[:, None]
        is_hidden = (torch.arange(capacity, **integers) > positions) | ~is_real[:, None, None]
        scores = (q @ keys[:, None].mT).masked_fill(is_hidden, -torch.inf)
        scores = functional.pad(scores, (0, -capacity % block_size), value=-torch.inf)
        blocks = scores.unflatten(-1, (-1, block_size)).amax(-1)
        is_own = torch.arange(blocks.shape[-1], **integers) == positions // block_size
        best = _top(blocks.masked_fill(is_own, torch.inf), top_k)
        lists = (best[..., None] * block_size + torch.arange(block_size, **integers)).flatten(-2)
        return lists.masked_fill(scores.gather(-1, lists.clamp_min(0)).isneginf(), -1).clamp_min(-1)
    table = torch.arange(batch * capacity, **integers).view(batch, capacity)  # a page for each key
    slots, _ = rk.indexer_select_blocks(
        *(q.transpose(1, 2).flatten(0, 1), keys.to(q.dtype).reshape(batch * capacity, 1, -1)),
        *(table.masked_fill(~is_real, -1), lengths),
        block_size=block_size,
        top_k=top_k,
        cu_seqlens_q=torch.arange(batch + 1, **integers) * tokens,
    )
    lists = torch.where(slots < 0, -1, slots % capacity)
    return lists.unflatten(0, (batch, tokens)).transpose(1, 2)


def _suits_indexer_select(heads: int, head_dim: int, ratio: int) -> bool:
    widest = MAX_WIDE_HEAD_DIM if heads <= MAX_WIDE_HEADS else MAX_HEAD_DIM
    return heads <= MAX_HEADS and head_dim <= widest and ratio <= MAX_RATIO


def _narrow_twin(module: Module) -> Any:
    """Its projections take few features, so their weights are quickly drawn."""
    children = {
        name: torch.nn.Linear(PROBE_WIDTH, child.out_features)
        if hasattr(child, "out_features")
        else _narrow_twin(child)
        for name, child in module.named_children()
    }
    return twin_of(module, **children)


class Indexer(Selector):
    _facts: str  # the name of its family's module
    _probe_sizes: ClassVar[dict[str, Any]]  # small enough that a probe's queries must choose

    @staticmethod
    def _fits(module: Any) -> bool:
        """Whether our kernels take its sizes."""
        raise NotImplementedError

    @staticmethod
    def _probe_inputs(tokens: int, end: int) -> tuple[Any, ...]:
        """Its arguments between the hidden states and the mask."""
        return ((normal(2, tokens, 2), normal(2, tokens, 2)),)

    def _select(self, *args: Any, **kwargs: Any) -> Any:
        """Its `forward`."""
        raise NotImplementedError

    @classmethod
    def recognise(cls, module: Module, context: Context) -> str | None:
        if not all(hasattr(module, name) for name in cls._probe_sizes) or not cls._fits(module):
            return None
        if not any(parameter.dtype in HALVES for parameter in module.parameters()):
            return None
        twin = _narrow_twin(module)
        vars(twin).update(cls._probe_sizes, layer_idx=0)
        twin._facts = inspect.unwrap(type(twin).forward).__module__
        layers = [cache_utils.DynamicCompressedLayer() for _ in range(2)]
        theirs, ours = (cache_utils.Cache(layers=[layer]) for layer in layers)
        for end, tokens in PROBE_STEPS:
            mask = counts_of([end, end - PROBE_PADDING], end)
            inputs = normal(2, tokens, PROBE_WIDTH), *cls._probe_inputs(tokens, end), mask
            found, expected = twin(*inputs, cache=theirs), cls._select(twin, *inputs, cache=ours)
            found = found[1] if isinstance(found, tuple) else found
            states = (layer.compressed_states["indexer"] for layer in layers)
            if not (torch.equal(as_mask(found, end), as_mask(expected, end)) and same(*states)):
                return None
        return twin._facts


class EntryIndexer(Indexer):
    """DeepSeek V4's. It compresses keys of its own, and lists the best entries."""

    _probe_sizes: ClassVar = dict(index_topk=3)

    def _description(self) -> str:
        return "compress_kv and indexer_select"

    @staticmethod
    def _fits(module: Any) -> bool:
        return _suits_indexer_select(module.num_heads, module.head_dim, module.compress_rate)

    @staticmethod
    def _probe_inputs(tokens: int, end: int) -> tuple[Any, ...]:
        return normal(2, tokens, PROBE_WIDTH), torch.arange(end - tokens, end).expand(2, -1)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if may_skip_calling(self.scorer):
            return self._select(*args, **kwargs)
        return super().forward(*args, **kwargs)

    def _select(
        self,
        hidden_states: torch.Tensor,
        q_residual: torch.Tensor,
        position_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        family, tokens, ratio = sys.modules[self._facts], hidden_states.shape[1], self.compress_rate

        def turned(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
            tables = self.rotary_emb(x, position_ids=positions, layer_type="compress")
            return family.apply_rotary_pos_emb(x, *tables, unsqueeze_dim=2)

        rows = self.kv_proj(hidden_states), self.gate_proj(hidden_states), self.position_bias
        tail = None if cache is None else cache.get_compression_tail(self.layer_idx)
        keys, positions, tail, groups = compress(
            family.prepare_compression_groups, *rows, attention_mask, tail, 1, **kwargs
        )
        keys = turned(self.kv_norm(keys)[:, :, None], positions)[:, :, 0]
        if cache is not None:
            kept = dict(group_size=ratio, tail=tail, groups=groups)
            keys = cache.update_compressed_states(
                keys, self.layer_idx, attention_mask, tokens, **kept
            )
        q = turned(self.q_b_proj(q_residual).unflatten(-1, (-1, self.head_dim)), position_ids)
        weights = self.scorer.weights_proj(hidden_states)
        seen = _seen_counts(attention_mask, tokens)
        return _best_groups(q, weights, keys, seen, ratio, self.index_topk).long()


class GroupIndexer(Indexer):
    """Qwen4's. Its keys are the means of groups. It lists the best groups' tokens, and the rest."""

    _probe_sizes: ClassVar = dict(token_budget=9, compress_ratio=3)

    def _description(self) -> str:
        return "compress_kv and indexer_select"

    @staticmethod
    def _fits(module: Any) -> bool:
        sizes = module.index_n_heads, module.index_head_dim, module.compress_ratio
        return _suits_indexer_select(*sizes) and module.token_budget >= module.compress_ratio

    def forward(
        self,
        hidden_states: Any,
        position_embeddings: Any,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        select = self._select if attention_mask.ndim == 2 else super().forward  # packed sequences
        return select(hidden_states, position_embeddings, attention_mask, *args, **kwargs)

    def _select(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        attention_mask: torch.Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        family, (batch, tokens, _) = sys.modules[self._facts], hidden_states.shape
        ratio, dim, (cos, sin) = self.compress_ratio, self.index_head_dim, position_embeddings
        heads = self.index_qk_proj(hidden_states).unflatten(-1, (-1, dim))
        q, k = heads.split([self.index_n_heads, 1], 2)
        q = family.apply_rotary_pos_emb(self.q_layernorm(q), cos=cos, sin=sin, unsqueeze_dim=2)

        rows = torch.cat([k[:, :, 0], cos.expand(batch, -1, -1), sin.expand(batch, -1, -1)], -1)
        tail = None if cache is None else cache.get_compression_tail(self.layer_idx)
        groups, tail = family.prepare_compression_groups(
            rows, attention_mask, group_size=ratio, tail=tail, **kwargs
        )
        keys = self.k_layernorm(pool(groups[..., :dim]).to(k.dtype))[:, :, None]
        cos, sin = groups[:, :, 0, dim:].chunk(2, -1)  # of each group's first token
        keys = family.apply_rotary_pos_emb(keys, cos=cos, sin=sin, unsqueeze_dim=2)[:, :, 0]
        if cache is not None:
            kept = dict(group_size=ratio, tail=tail, groups=groups)
            keys = cache.update_compressed_states(
                keys, self.layer_idx, attention_mask, tokens, **kept
            )

        seen = _seen_counts(attention_mask, tokens)
        best = _best_groups(q, None, keys, seen, ratio, self.token_budget // ratio)
        best = torch.cat([best, seen[..., None] // ratio], -1)
        ranks = (best[..., None] * ratio + torch.arange(ratio, device=q.device)).flatten(-2)
        ranks = ranks.masked_fill(ranks >= seen[..., None], -1).clamp_min(-1)
        places = torch.searchsorted(attention_mask, ranks.flatten(1), right=True, out_int32=True)
        return places.view_as(ranks) - 1 + attention_mask[0, 0]  # a static mask starts below 0


class BlockIndexer(Indexer):
    """MiniMax M3's. In place of the blocks, our attention gets their keys that a query sees."""

    _probe_sizes: ClassVar = dict(
        block_size=4, topk_blocks=3, config=types.SimpleNamespace(_attn_implementation="eager")
    )

    def _description(self) -> str:
        return "indexer_select_blocks"

    @staticmethod
    def _fits(module: Any) -> bool:
        are_few = module.num_heads <= MAX_BLOCK_HEADS and 0 < module.topk_blocks <= MAX_TOP_BLOCKS
        are_small = module.head_dim <= MAX_HEAD_DIM and module.block_size <= MAX_BLOCK_SIZE
        return are_few and are_small and module.local_blocks == 1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation == NAME:
            return self._select(*args, **kwargs), None
        return super().forward(*args, **kwargs)

    def _select(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        attention_mask: torch.Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        q, keys = (
            norm(project(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
            for project, norm in [(self.q_proj, self.q_norm), (self.k_proj, self.k_norm)]
        )
        tables = (table[..., : self.head_dim] for table in position_embeddings)
        q, keys = sys.modules[self._facts].apply_rotary_pos_emb(q, keys, *tables)

        # Blocks count padding too. A static mask starts below 0, by the room that is left.
        start, width = attention_mask[:, :1], attention_mask.shape[1]
        places, keys = torch.arange(width, device=q.device) + start, keys[:, 0]
        if cache is not None:
            keys = cache.update_compressed_states(keys, self.layer_idx, places, q.shape[2])
        columns = (torch.arange(keys.shape[1], device=q.device) - start).clamp_max(width - 2)
        is_real = attention_mask.diff().gather(1, columns) > 0
        sizes = self.block_size, self.topk_blocks
        return _keys_of_best_blocks(q, keys, is_real, places[:, -1], *sizes)
