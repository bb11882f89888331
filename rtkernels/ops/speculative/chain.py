"""Rejection sampling of drafts in which each token follows the last."""

from collections.abc import Iterator
from typing import Any

from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.table import table
from rtkernels.ops.common.tiling import WARP_SIZE
from rtkernels.ops.sampling import check_option, check_rows, check_seeds, seeds
from rtkernels.ops.speculative.final import (
    MAX_DRAFTS,
    Seed,
    Uniforms,
    check_randomness,
    coins,
    draw_final,
    float_table,
    new_stops,
)
from rtkernels.runtime import ALL_FLOATS, INDICES, A, Array, Device, DType, Kernel, Launch, Op, Spec

MAX_CANDIDATES = 4096


def verify_draft(
    draft_tokens: A,
    target_probs: Array,
    *,
    seed: int | Array | None,
    offset: int | Array | None,
    draft_probs: Array | None = None,
    num_drafts: int | Array | None = None,
    uniforms: tuple[Array, Array | None] | None = None,
    exponentials: Array | None = None,
    return_passed: bool = False,
) -> tuple[A, ...]:
    """Accept the start of each draft and add one token, all with the target's distribution.

    A draft passes with probability `min(1, target / draft)`. At the first that fails, the final
    token is drawn from the positive part of `target - draft`; if none does, from the next row.

    Args:
        draft_tokens: `[batch, drafts]`, int32 or int64; at most 1024 drafts. A token outside the
            vocabulary, such as -1, ends a draft.
        target_probs: `[batch, drafts + 1, vocabulary]`; float16, bfloat16 or float32. Row i is
            for the place of draft i, and sums to 1. Up to 2,097,152 tokens.
        seed: As for `sample`, and so is `offset`. Both are None with `uniforms`.
        draft_probs: `[batch, drafts, vocabulary]` in the same dtype: what the drafts were drawn
            from. Leave it out if they were chosen without chance.
        num_drafts: A number, `[]` or `[batch]`: how many drafts count.
        uniforms: Your own random numbers from 0 to below 1: `[batch, drafts]` to test
            the drafts with, and `[batch]` to draw the final token, or None with `exponentials`.
        exponentials: Your own exponential noise, float32 in the shape of `target_probs`. The final
            token is then the one whose weight over its noise is largest; of equal ones, the first.
        return_passed: Also give how many drafts passed, those after a failure included.

    Returns:
        int32 `[batch, drafts + 1]`: the accepted drafts and the final token, padded with -1; and
        int32 `[batch]`: how many drafts were accepted.

    Example:
        >>> target = xp.eye(3, dtype="float32")[None]  # sure of token 0, then of 1, then of 2
        >>> rk.verify_draft(xp.asarray([[0, 2]]), target, seed=7, offset=0)
        (array([[ 0,  1, -1]], dtype=int32), array([1], dtype=int32))
    """
    return VerifyDraft.call(
        *(draft_tokens, target_probs, seed, offset, draft_probs, num_drafts),
        *(uniforms, exponentials, return_passed),
    )


def verify_draft_candidates(
    draft_tokens: A,
    candidates: Array,
    *,
    num_drafts: int | Array | None = None,
    candidate_probs: Array | None = None,
    top_p: float | Array = 1.0,
    window: int | None = None,
    seed: int | Array | None = None,
    offset: int | Array | None = None,
) -> tuple[A, A]:
    """Accept drafts while they are among the target's candidates, and add one of those.

    With one candidate for each place, from `sample`, the tokens are those that the target alone
    would give. More candidates accept more drafts, but do not keep the target's distribution.

    Args:
        draft_tokens: `[batch, drafts]`, int32 or int64; at most 1024 drafts. -1 ends a draft.
        candidates: `[batch, drafts + 1, count]`, int32 or int64: for the place of each draft and
            the one after, 1 to 4096 tokens, the likeliest first, padded with -1.
        num_drafts: A number, `[]` or `[batch]`: how many drafts count.
        candidate_probs: Their probabilities, in any float dtype. `top_p` and `seed` need them.
        top_p: A number, `[]` or `[batch]`. Only the candidates count up to the one with which they
            reach this probability.
        window: If the first draft to fail is the second candidate, whether that counts or not, and
            so many after it are all first, accept it and them, and stop there.
        seed: With `offset`, as for `sample`: draw the final token from the candidates that count.
            By default it is the first.

    Returns:
        The tokens and the number of accepted drafts, as `verify_draft` gives them.

    Example:
        >>> candidates = xp.asarray([[[4, 5], [6, 7], [8, 9]]])
        >>> rk.verify_draft_candidates(xp.asarray([[5, 1]]), candidates)
        (array([[ 5,  6, -1]], dtype=int32), array([1], dtype=int32))
    """
    return VerifyDraftCandidates.call(
        draft_tokens, candidates, num_drafts, candidate_probs, top_p, window, seed, offset
    )


class VerifyDraft(Op):
    draft_tokens: Spec
    target_probs: Spec
    seed: Seed
    offset: Seed
    draft_probs: Spec | None
    num_drafts: Spec | int | None
    uniforms: Uniforms
    exponentials: Spec | None
    return_passed: bool

    def check(self) -> tuple[Spec, ...]:
        results = _check_chains(self.draft_tokens, self.num_drafts)
        batch, drafts = self.draft_tokens.shape
        *_, vocabulary = check_rows(self.target_probs, batch, drafts + 1)
        if self.draft_probs is not None:
            self.draft_probs.require(self.target_probs.dtype, (batch, drafts, vocabulary))
        if self.exponentials is not None:
            self.exponentials.require(DType.float32, self.target_probs.shape)
        check_randomness(
            self.seed, self.offset, self.uniforms, self.draft_tokens, self.exponentials
        )
        return (*results, Spec((batch,), DType.int32)) if self.return_passed else results

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int | None]]:
        yield self.draft_tokens, None, self.target_probs.shape[-1] - 1

    def plan(self, results: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        tokens, num_accepted = results[:2]
        batch, _, vocabulary = self.target_probs.shape
        shared: dict[str, Any] = dict(
            target=self.target_probs,
            draft=self.draft_probs,
            stops=new_stops(batch, max_rejected=1),
            coins=coins(self.seed, self.offset, self.uniforms),
        )
        yield Launch(
            Kernel("speculative/walk_chain.cu", THREADS=WARP_SIZE, T=self.target_probs.dtype),
            grid=batch,
            params=dict(
                shared,
                chains=_chains(self.draft_tokens, self.num_drafts, tokens, num_accepted),
                num_passed=results[2] if self.return_passed else None,
                vocabulary=vocabulary,
            ),
        )
        yield from draw_final(
            **shared, exponentials=self.exponentials, tokens=tokens, num_accepted=num_accepted
        )


class VerifyDraftCandidates(Op):
    draft_tokens: Spec
    candidates: Spec
    num_drafts: Spec | int | None
    candidate_probs: Spec | None
    top_p: Spec | float
    window: int | None
    seed: Seed
    offset: Seed

    def check(self) -> tuple[Spec, Spec]:
        results = _check_chains(self.draft_tokens, self.num_drafts)
        batch, drafts = self.draft_tokens.shape
        count = self.candidates.require(INDICES, (batch, drafts + 1, "count")).shape[-1]
        if not 0 < count <= MAX_CANDIDATES:
            raise ValueError(f"candidates has {count} for a place; expected 1 to {MAX_CANDIDATES}")
        check_option("top_p", self.top_p, batch, ALL_FLOATS, 0, 1)
        if self.window is not None:
            check_range("window", self.window, 0, MAX_DRAFTS)
        if self._draws():
            check_seeds(self.seed, self.offset, batch)
        if self.candidate_probs is not None:
            self.candidate_probs.require(ALL_FLOATS, self.candidates.shape)
        elif self._draws() or isinstance(self.top_p, Spec) or self.top_p < 1:
            raise ValueError("candidate_probs is None; top_p and seed need an array")
        return results

    def _draws(self) -> bool:
        return self.seed is not None or self.offset is not None

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        yield Launch(
            Kernel("speculative/verify_candidates.cu", THREADS=WARP_SIZE),
            grid=self.draft_tokens.shape[0],
            params=dict(
                chains=_chains(self.draft_tokens, self.num_drafts, *results),
                candidates=table(self.candidates),
                probs=float_table(self.candidate_probs),
                top_p=self.top_p,
                seeds=seeds(self.seed, self.offset),
                width=self.candidates.shape[-1],
                window=-1 if self.window is None else self.window,
                draws=self._draws(),
            ),
        )


def _check_chains(draft_tokens: Spec, num_drafts: Spec | int | None) -> tuple[Spec, Spec]:
    batch, drafts = draft_tokens.require(INDICES, ("batch", "drafts")).shape
    if drafts > MAX_DRAFTS:
        raise ValueError(f"draft_tokens has {drafts} drafts; the limit is {MAX_DRAFTS}")
    if num_drafts is not None:
        check_option("num_drafts", num_drafts, batch, INDICES, 0, drafts)
    return Spec((batch, drafts + 1), DType.int32), Spec((batch,), DType.int32)


def _chains(
    draft_tokens: Spec, num_drafts: Spec | int | None, tokens: Spec, num_accepted: Spec
) -> dict[str, object]:
    """The `Chains` of speculative/chain.cuh."""
    capacity = draft_tokens.shape[1]
    return dict(
        drafts=table(draft_tokens),
        num_drafts=capacity if num_drafts is None else num_drafts,
        tokens=tokens,
        num_accepted=num_accepted,
        capacity=capacity,
    )
