"""Top-k gating, plain or grouped: from a router's logits to each token's experts."""

import enum
from collections.abc import Iterator

from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.row_output import check_valid_tokens
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, divisor, next_power_of_2
from rtkernels.ops.moe.choices import MAX_ROWS, check_rows
from rtkernels.runtime import (
    ALL_FLOATS,
    FLOATS,
    INDICES,
    A,
    Array,
    Device,
    DType,
    Kernel,
    Launch,
    Op,
    Spec,
)

MAX_EXPERTS = 2048
MAX_GROUPS = WARP_SIZE
MAX_SHARED_EXPERTS = WARP_SIZE
WARPS = 4


class Scoring(enum.StrEnum):
    softmax = "softmax"
    sigmoid = "sigmoid"
    none = "none"
    sqrt_softplus = "sqrt_softplus"


class GroupScore(enum.StrEnum):
    top2 = "top2"
    max = "max"


def moe_route(
    logits: A,
    *,
    top_k: int,
    scoring: str = "softmax",
    bias: Array | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    renormalize: bool = True,
    scale: float = 1.0,
    picks: Array | None = None,
    shared_experts: int = 0,
    first_shared_id: int | None = None,
    shared_weight: Array | float = 1.0,
    valid_tokens: Array | int | None = None,
    replicas: Array | None = None,
    loads: Array | None = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[A, ...]:
    """Pick each token's `top_k` best experts, best first. Ties go to the lower index.

    A logit of NaN ranks as -inf and has weight 0, so any row gives distinct ids in range.
    docs/moe.md has the options for well-known models.

    Args:
        logits: `[tokens, experts]`, with up to 2,048 experts; float16, bfloat16 or float32.
        top_k: How many experts a token gets.
        scoring: "softmax" over all experts, "sigmoid", "sqrt_softplus", or "none" if the logits
            are the scores.
        bias: `[experts]`. Added to the scores for ranking, but not to the weights.
        num_groups: The experts form so many equal groups, at most 32.
        top_groups: A token's experts come only from this many groups, its best.
        group_score: A group ranks by the sum of its two best experts, "top2", or by the "max".
        renormalize: Divide a token's weights by their sum, unless that is 0. With "softmax" this
            equals a softmax over the picked logits alone.
        scale: Multiplies the weights last.
        picks: `[tokens, top_k]`, int32 or int64: each token's experts, which are then only weighed.
            One that is negative or past the end gives an id of -1 and a weight of 0.
        shared_experts: Every token also gets so many experts, at most 32, in more columns of the
            results. They take no part in any of the above.
        first_shared_id: Their ids count up from this; by default from the number of experts.
        shared_weight: Their weight: a number, or a float for each token.
        valid_tokens: An int or device scalar. Rows from there on get ids of -1 and weights of 0.
        replicas: `[experts, max_replicas]`: the ids of each expert's copies, then -1s. The ids
            that come back are these: token `t` takes copy `t % copies`.
        loads: `[experts]`, int32. Each pick adds 1 to its expert's entry, in place.
        out: Where to write the weights and the ids.

    Returns:
        float32 weights and int32 expert ids, both `[tokens, top_k + shared_experts]`; then `loads`
        if it is given.

    Example:
        >>> weights, ids = rk.moe_route(xp.asarray([[0, 3, 1, 3]], "float32"), top_k=2)
        >>> weights.tolist(), ids.tolist()
        ([[0.5, 0.5]], [[1, 3]])
    """
    ranking = top_k, scoring, bias, num_groups, top_groups, group_score
    options = renormalize, scale, valid_tokens, replicas, loads, out, picks
    return MoeRoute.call(logits, *ranking, *options, shared_experts, first_shared_id, shared_weight)


class MoeRoute(Op):
    logits: Spec
    top_k: int
    scoring: Scoring
    bias: Spec | None
    num_groups: int
    top_groups: int
    group_score: GroupScore
    renormalize: bool
    scale: float
    valid_tokens: Spec | int | None
    replicas: Spec | None
    loads: Spec | None
    out: tuple[Spec, Spec] | None
    picks: Spec | None = None
    shared_experts: int = 0
    first_shared_id: int | None = None
    shared_weight: Spec | float = 1.0

    def check(self) -> tuple[Spec, ...]:
        tokens, experts = self.logits.require(FLOATS, ("tokens", "experts")).shape
        check_range("the number of experts in logits", experts, 1, MAX_EXPERTS)
        check_range("num_groups", self.num_groups, 1, MAX_GROUPS)
        check_range("top_groups", self.top_groups, 1, self.num_groups)
        if experts % self.num_groups:
            raise ValueError(f"num_groups is {self.num_groups}; expected a divisor of {experts}")
        check_range("top_k", self.top_k, 1, experts // self.num_groups * self.top_groups)
        check_valid_tokens(self.valid_tokens, self.logits)
        if self.bias is not None:
            self.bias.require(FLOATS, (experts,))
        if self.replicas is not None:
            self.replicas.require(INDICES, (experts, "max_replicas"))
        if self.picks is not None:
            self.picks.require(INDICES, (tokens, self.top_k))
        self._check_shared_experts(tokens)
        weights, ids = self.out or (None, None)
        shape = tokens, self.top_k + self.shared_experts
        results = (
            Spec.result(shape, DType.float32, weights),
            Spec.result(shape, DType.int32, ids),
        )
        return (*results, self.loads.require(DType.int32, (experts,))) if self.loads else results

    def _check_shared_experts(self, tokens: int) -> None:
        check_range("shared_experts", self.shared_experts, 0, MAX_SHARED_EXPERTS)
        if self.first_shared_id is not None:
            check_range("first_shared_id", self.first_shared_id, 0, MAX_ROWS)
        elif self.shared_experts and self.replicas is not None:
            raise ValueError("first_shared_id is None; with replicas, expected an id past theirs")
        if isinstance(self.shared_weight, Spec):
            self.shared_weight.require(ALL_FLOATS, (tokens,))

    def index_ranges(self) -> Iterator[tuple[Spec, None, int]]:
        if self.picks is not None:
            yield self.picks, None, self.logits.shape[1] - 1

    def plan(self, results: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        tokens, experts = self.logits.shape
        check_rows(tokens, "logits")
        group_size = experts // self.num_groups
        kernel = Kernel(
            "moe/moe_route.cu",
            THREADS=WARPS * WARP_SIZE,
            T=self.logits.dtype,
            Bias=self.bias.dtype if self.bias else DType.float32,
            Index=self.replicas.dtype if self.replicas else DType.int32,
            SLOTS=next_power_of_2(ceil_div(experts, WARP_SIZE)),
            SCORING=self.scoring,
            PICKS_ARE_GIVEN=self.picks is not None,
            Pick=self.picks.dtype if self.picks else DType.int32,
            SHARED_EXPERTS=self.shared_experts,
        )
        params = dict(
            logits=self.logits,
            bias=self.bias,
            replicas=self.replicas,
            valid_tokens=tokens if self.valid_tokens is None else self.valid_tokens,
            weights=results[0],
            expert_ids=results[1],
            loads=self.loads,
            tokens=tokens,
            experts=experts,
            top_k=self.top_k,
            max_replicas=self.replicas.shape[1] if self.replicas else 0,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            group_size=divisor(group_size),
            sums_top_two=self.group_score is GroupScore.top2 and group_size > 1,
            renormalize=self.renormalize,
            scale=self.scale,
            picks=self.picks,
            first_shared_id=experts if self.first_shared_id is None else self.first_shared_id,
            shared_weight=self.shared_weight,
        )
        yield Launch(kernel, grid=ceil_div(tokens, WARPS), params=params)
