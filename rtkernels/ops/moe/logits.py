"""A router's product, for weights that are kept in float32."""

from collections.abc import Iterator

from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.row_tiles import check_width
from rtkernels.ops.common.run_product import RUN_ROWS, WARP_TOKENS, split_depth
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, vector_size
from rtkernels.ops.moe.choices import MAX_EXPERTS, check_rows
from rtkernels.runtime import FLOATS, A, Array, Device, DType, Kernel, Launch, Op, Spec

WARPS = 4
THREADS = WARPS * WARP_SIZE
EXPERT_TILES = 4
MAX_SPLITS = 48  # one thread adds them up


def router_logits(
    x: A,
    weight: Array,
    *,
    bias: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> A:
    """`x @ weight.T + bias` to the precision of float32: neither operand is rounded.

    Where `weight` has the 16-bit dtype of `x`, `linear(x, weight, out_dtype="float32")` does less
    work for the same. An operand that is not finite makes its logits NaN or infinite.

    Args:
        x: `[tokens, hidden]`; float16, bfloat16 or float32.
        weight: `[experts, hidden]` in any of those dtypes, with up to 4,096 experts.
        bias: `[experts]`, likewise.
        batch_invariant: A token's bits do not depend on how many tokens there are.

    Returns:
        float32 `[tokens, experts]`.

    Example:
        >>> weight = xp.asarray([[4096, 0.125]], "float32")
        >>> rk.router_logits(xp.ones((1, 2), "bfloat16"), weight).tolist()
        [[4096.125]]
    """
    return RouterLogits.call(x, weight, bias, batch_invariant, out)


class RouterLogits(Op):
    x: Spec
    weight: Spec
    bias: Spec | None
    batch_invariant: bool
    out: Spec | None

    def check(self) -> Spec:
        tokens, hidden = self.x.require(FLOATS, ("tokens", "hidden")).shape
        check_width("x", hidden)
        experts, _ = self.weight.require(FLOATS, ("experts", hidden)).shape
        check_range("the number of experts in weight", experts, 0, MAX_EXPERTS)
        if self.bias is not None:
            self.bias.require(FLOATS, (experts,))
        return Spec.result((tokens, experts), DType.float32, self.out)

    def plan(self, logits: Spec, device: Device) -> Iterator[Launch]:
        x, weight, (tokens, experts), depth = self.x, self.weight, logits.shape, self.x.shape[1]
        check_rows(tokens, "x")
        token_tiles = ceil_div(tokens, WARP_TOKENS)
        expert_blocks = ceil_div(experts, EXPERT_TILES * RUN_ROWS)
        warps = token_tiles * expert_blocks
        stretch = split_depth(depth, warps, MAX_SPLITS, device, self.batch_invariant)
        splits = max(ceil_div(depth, stretch), 1)
        shared = dict(partials=Spec((splits, tokens, experts), DType.float32), experts=experts)
        kernel = Kernel(
            "moe/router_product.cu",
            THREADS=THREADS,
            T=x.dtype,
            Weight=weight.dtype,
            PIECE=vector_size(depth, x, weight),
            EXPERT_TILES=EXPERT_TILES,
        )
        yield Launch(
            kernel,
            grid=(ceil_div(token_tiles, WARPS), expert_blocks, splits),
            params=dict(
                shared, x=x, weight=weight, tokens=tokens, depth=depth, split_depth=stretch
            ),
        )
        yield Launch(
            Kernel("moe/router_sum.cu", THREADS=THREADS),
            grid=(tokens, ceil_div(experts, THREADS)),
            params=dict(shared, bias=self.bias or 0.0, logits=logits, splits=splits),
        )
