"""Grouped GEMM, contiguous or masked: each group of rows has its own matrix."""

from collections.abc import Iterator

from rtkernels.ops.activation import Activation
from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, vector_size
from rtkernels.ops.common.views import with_leading_axes
from rtkernels.ops.linear import Problem, check_product, operands, tile_list_params
from rtkernels.ops.moe.choices import check_rows
from rtkernels.ops.moe.product import Load, Product, reorder_launch, stacked_x
from rtkernels.ops.quant import ReorderedWeight
from rtkernels.runtime import INDICES, A, Array, Device, DType, Kernel, Launch, Op, Spec

LIST_THREADS = 256


def grouped_linear(
    x: A | Quantized[A],
    weights: Array | Quantized,
    offsets: Array | None = None,
    *,
    valid_tokens: Array | None = None,
    weight_indices: Array | None = None,
    bias: Array | None = None,
    activation: str | None = None,
    gated: bool = False,
    gate_limit: float | None = None,
    out_dtype: object = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> A:
    """`linear` with a matrix for each group of rows, whose sizes are read on the device.

    Give either `offsets` or `valid_tokens`. Groups may be empty. Rows that are in no group give
    zeros, or in `out` are left alone. There may be 2**29 rows.

    Args:
        x: `[rows, in_features]`, or with `valid_tokens` `[groups, capacity, in_features]`.
        weights: `[matrices, out_features, in_features]`, in any format that `linear` takes.
        offsets: `[groups + 1]`, not decreasing. Group g is rows `offsets[g]` to `offsets[g + 1]`.
        valid_tokens: `[groups]`. Group g is `x[g, :valid_tokens[g]]`.
        weight_indices: `[groups]`: each group's matrix, such as its LoRA adapter; by default the
            group's own number. A group whose index is negative or past the end counts as empty.
        bias: `[matrices, out_features]`.
        activation, gated, gate_limit, out_dtype: As for `linear`.
        batch_invariant: A row's bits depend only on that row and its matrix.

    Returns:
        `[rows, out_features]`, or `[groups, capacity, out_features]`.

    Example:
        >>> x, weights = xp.ones((3, 2), "float16"), xp.asarray([[[1, 2]], [[3, 4]]], "float16")
        >>> rk.grouped_linear(x, weights, xp.asarray([0, 1, 3])).T.tolist()
        [[3.0, 7.0, 7.0]]
    """
    epilogue = bias, activation, gated, out_dtype, batch_invariant, out, gate_limit
    return GroupedLinear.call(x, weights, offsets, valid_tokens, weight_indices, *epilogue)


class GroupedLinear(Op):
    x: Spec | Quantized
    weights: Spec | Quantized
    offsets: Spec | None
    valid_tokens: Spec | None
    weight_indices: Spec | None
    bias: Spec | None
    activation: Activation | None
    gated: bool
    out_dtype: DType | None
    batch_invariant: bool
    out: Spec | None
    gate_limit: float | None = None

    def check(self) -> Spec:
        if self.offsets is not None and self.valid_tokens is None:
            *leading, depth = operands.check_x(self.x, ("rows", "in_features"))
            groups = self.offsets.require(INDICES, ("groups + 1",)).shape[0] - 1
            if groups < 0:
                raise ValueError("offsets is empty; expected [groups + 1]")
        elif self.valid_tokens is not None and self.offsets is None:
            *leading, depth = operands.check_x(self.x, ("groups", "capacity", "in_features"))
            (groups,) = self.valid_tokens.require(INDICES, (leading[0],)).shape
        else:
            raise ValueError("expected exactly one of offsets and valid_tokens")
        if self.weight_indices is not None:
            self.weight_indices.require(INDICES, (groups,))
        shape = ("matrices" if self.weight_indices else groups, "out_features", depth)
        return check_product(self, leading, self.weights, shape, "weights")

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int | None]]:
        if self.offsets is not None:
            yield self.offsets, 0, self.x.shape[0]
        if self.valid_tokens is not None:
            yield self.valid_tokens, 0, None
        if self.weight_indices is not None:
            yield self.weight_indices, None, self.weights.shape[0] - 1

    def plan(self, y: Spec, device: Device) -> Iterator[Launch]:
        x, order = self.x, None
        if isinstance(self.weights, ReorderedWeight) and isinstance(x, Spec):
            order = self.weights.order
            x = Spec((*x.shape[:-1], order.shape[-1]), x.dtype)
        problem = Problem(
            stacked_x(x),
            operands.weight_operand(self.weights),
            with_leading_axes(y, 3),
            self.bias,
            self.activation,
            self.gated,
            self.batch_invariant,
            gate_limit=self.gate_limit,
        )
        rows = problem.batches * problem.tokens
        check_rows(rows, "x")
        groups = self.offsets.size - 1 if self.offsets else problem.batches
        product = Product(problem, Load(rows, groups, problem.tokens), device)
        yield self._list_launch(product)
        if order and isinstance(self.x, Spec):
            yield reorder_launch(self.x, order, problem.x.values, product.groups)
        if self.weights.shape[0] > 0:
            yield from product.launches()

    def _list_launch(self, product: Product) -> Launch:
        problem = product.problem
        kernel = Kernel(
            "moe/list_groups.cu",
            THREADS=LIST_THREADS,
            Out=problem.out.dtype,
            OUT_VECTOR=vector_size(problem.outputs, problem.out),
            IS_MASKED=self.offsets is None,
        )
        params = dict(
            bounds=self.offsets or self.valid_tokens,
            weight_indices=self.weight_indices,
            num_groups=product.load.groups,
            num_weights=self.weights.shape[0],
            out=problem.out,
            batches=problem.batches,
            tokens=problem.tokens,
            outputs=problem.outputs,
            list=tile_list_params(product.groups),
        )
        clearing_blocks = 0 if self.out else ceil_div(product.load.rows, WARP_SIZE)
        return Launch(kernel, grid=1 + clearing_blocks, params=params)
