"""Filtering, drawing and verifying tokens."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import counting

MAX_SEED = 2**62


def apply_top_k_top_p(
    *,
    logits: Tensor,
    temperatures: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
) -> Tensor:
    """`rk.filter_logits`. Without a filter it gives `logits`, and ignores the temperatures."""
    if top_k is None and top_p is None:
        return logits
    given = dict(temperature=temperatures, top_k=top_k, top_p=top_p)
    options: Any = {name: x.to(logits.device) for name, x in given.items() if x is not None}
    return rk.filter_logits(logits, **options)


def random_sample(*, logits: Tensor) -> Tensor:
    """An int64 token for each row of what are probabilities, by torch's generator."""
    seed = torch.randint(MAX_SEED, (), device=logits.device)
    tokens = rk.sample(logits.flatten(0, -2), input="probs", seed=seed, offset=0)
    return tokens.view(logits.shape[:-1]).long()


def rejection_sample(
    *,
    draft_token_ids: Tensor,
    num_draft_tokens: Tensor,
    cu_num_draft_tokens: Tensor,
    draft_probs: Tensor | None = None,
    target_probs: Tensor,
    bonus_token_ids: Tensor,
    uniform_rand: Tensor,
    uniform_probs: Tensor,
    max_spec_len: int,
) -> Tensor:
    """Each request's accepted drafts, then the bonus or a recovered token, then -1s; packed.

    `uniform_probs` is exponential noise: the token whose weight over it is largest is recovered.
    """
    device, counts = draft_token_ids.device, num_draft_tokens[:, None]
    places = counting(max_spec_len + 1, device)
    rows = cu_num_draft_tokens[:, None] - counts + places
    own = rows.masked_fill(places >= counts, -1).flatten()

    def by_request(x: Tensor) -> Tensor:
        return rk.gather_rows(x, own).unflatten(0, rows.shape)

    tokens, accepted = rk.verify_draft(
        by_request(draft_token_ids[:, None])[:, :-1, 0],
        by_request(target_probs),
        draft_probs=None if draft_probs is None else by_request(draft_probs)[:, :-1],
        num_drafts=num_draft_tokens,
        uniforms=(by_request(uniform_rand[:, None])[:, :-1, 0], None),
        exponentials=by_request(uniform_probs),
        seed=None,
        offset=None,
    )
    is_bonus = (accepted[:, None] == counts) & (places == counts)
    tokens = torch.where(is_bonus, bonus_token_ids[: len(counts), None].int(), tokens)
    packed = (rows + counting(len(counts), device)[:, None]).masked_fill(places > counts, -1)
    out = tokens.new_empty(len(draft_token_ids) + len(counts), 1)
    return rk.scatter_rows(tokens.view(-1, 1), packed.flatten(), out).flatten()
