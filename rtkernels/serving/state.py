"""The state of a batch, and the inputs of one step. kernels_cu/serving/batch.cuh mirrors them."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any, Generic

from rtkernels.ops.common.ranges import MAX_INT32, check_range
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.runtime import A_co, Bundle, DType, Kernel, Launch, Spec

MAX_SLOTS = 4096  # the scheduler sorts them in shared memory
MAX_TOKENS = 2**24  # of a request, a page or a step
MAX_DRAFTS = 255
THREADS = 128


class Status(enum.IntEnum):
    """What `Batch.status` says of a slot. The last three are the ways in which a request ends.

    Attributes:
        EMPTY: It has no request.
        RUNNING: Its request has tokens to come, even if it waits for pages or was pre-empted.
        STOPPED: The last token is a stop token, or completes a stop sequence.
        AT_LIMIT: It has `max_new_tokens`, or as many tokens as a slot or the whole cache holds.
        REFUSED: The prompt alone is as long as a slot or the whole cache, or its id or its place
            in `cu_seqlens` is out of range.

    Example:
        >>> rk.serving.Status(2).name
        'STOPPED'
    """

    EMPTY = 0
    RUNNING = 1
    STOPPED = 2
    AT_LIMIT = 3
    REFUSED = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Batch(Bundle, Generic[A_co]):
    """The requests of an engine and the pages of their cache, in dense int32 arrays.

    `new_batch` makes one. Functions update it in place and return it. It is a pytree in torch and
    JAX. An array is `[slots]` unless another shape is given, and -1 stands for nothing.

    Attributes:
        tokens: `[slots, max_len]`: the prompt, the answer and, during a step, its drafts.
        lengths: How many tokens there are, without the drafts.
        prompt_lens: How many of them are the prompt.
        max_lens: The length at which the request ends.
        cached_lens: How many tokens are in the cache. A request that decodes lacks only its last.
        ids: At first the caller's number for the request. Lower ones are served first.
        status: A `Status`.
        num_published: How much of the answer `publish_tokens` has sent; `-1 - id` until it runs.
        drafts: `[slots, max_drafts]`: guesses at the tokens that follow.
        num_drafts: How many drafts there are.
        draft_limits: The most drafts that the request may have.
        block_table: `[slots, ceil(max_len / page_size)]`: each request's pages in order.
        num_held: How many pages it has.
        free_pages: `[pages]`: a stack of the pages that no request has.
        num_free: `[1]`: the height of that stack.
        page_size: Tokens per page.

    Example:
        >>> batch = rk.serving.new_batch(xp.arange(9), slots=2, max_len=40, page_size=16)
        >>> batch.block_table.tolist(), batch.num_free.tolist()
        ([[-1, -1, -1], [-1, -1, -1]], [9])
    """

    tokens: A_co
    lengths: A_co
    prompt_lens: A_co
    max_lens: A_co
    cached_lens: A_co
    ids: A_co
    status: A_co
    num_published: A_co
    drafts: A_co
    num_drafts: A_co
    draft_limits: A_co
    block_table: A_co
    num_held: A_co
    free_pages: A_co
    num_free: A_co
    page_size: int

    _static = ("page_size",)


@dataclasses.dataclass(frozen=True, eq=False)
class Step(Bundle, Generic[A_co]):
    """What a model needs for one forward pass, in dense int32 arrays of fixed shapes.

    Each request's rows lie together, in the order of the slots. Padding has -1 in the first four.

    Attributes:
        tokens: `[rows]`.
        requests: `[rows]`: each row's slot in the batch.
        positions: `[rows]`, for `rope`.
        kv_slots: `[rows]`, for `write_kv_cache`.
        cu_seqlens_q: `[slots + 1]`, for `paged_attention`.
        seq_lens: `[slots]`, likewise. It is 0 for a request that sits this step out.
        output_rows: `[slots, outputs]`: the rows that need logits, or -1. The first is that of a
            request's last token, and the others are those of its drafts.

    Example:
        >>> batch = rk.serving.new_batch(xp.arange(9), slots=2, max_len=40, page_size=16)
        >>> batch, step = rk.serving.schedule_step(batch, max_tokens=3)
        >>> step.tokens.tolist(), step.output_rows.tolist()
        ([-1, -1, -1], [[-1], [-1]])
    """

    tokens: A_co
    requests: A_co
    positions: A_co
    kv_slots: A_co
    cu_seqlens_q: A_co
    seq_lens: A_co
    output_rows: A_co


def check_count(name: str, count: Any, least: int, most: int) -> None:
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"{name} is {count!r}; expected an int")
    check_range(name, count, least, most)


def batch_shapes(
    slots: int, max_len: int, max_drafts: int, pages: int, page_size: int
) -> list[tuple[int, ...]]:
    """Of a `Batch`'s arrays, in order."""
    check_count("slots", slots, 0, MAX_SLOTS)
    check_count("max_len", max_len, 1, MAX_TOKENS)
    check_count("max_drafts", max_drafts, 0, MAX_DRAFTS)
    check_count("page_size", page_size, 1, MAX_TOKENS)
    check_count("the number of pages", pages, 0, MAX_INT32 // page_size)
    shapes = dict(
        tokens=(slots, max_len),
        drafts=(slots, max_drafts),
        block_table=(slots, ceil_div(max_len, page_size)),
        free_pages=(pages,),
        num_free=(1,),
    )
    return [shapes.get(name, (slots,)) for name in _array_names(Batch)]


def step_shapes(slots: int, rows: int, outputs: int) -> list[tuple[int, ...]]:
    """Of a `Step`'s arrays, in order."""
    return [*[(rows,)] * 4, (slots + 1,), (slots,), (slots, outputs)]


def new_arrays(shapes: list[tuple[int, ...]]) -> tuple[Spec, ...]:
    return tuple(Spec(shape, DType.int32) for shape in shapes)


def check_batch(batch: Batch) -> tuple[Spec, ...]:
    """Raise unless the arrays fit one another, and give them."""
    arrays = _arrays(batch, "batch")
    slots, max_len = batch.tokens.require(shape=("slots", "max_len")).shape
    _, max_drafts = batch.drafts.require(shape=(slots, "max_drafts")).shape
    (pages,) = batch.free_pages.require(shape=("pages",)).shape
    shapes = batch_shapes(slots, max_len, max_drafts, pages, batch.page_size)
    return tuple(a.require(shape=shape) for a, shape in zip(arrays, shapes, strict=True))


def check_step(step: Step, batch: Batch) -> None:
    arrays, slots = _arrays(step, "step"), batch.tokens.shape[0]
    (rows,) = step.tokens.require(shape=("rows",)).shape
    _, outputs = step.output_rows.require(shape=(slots, "outputs")).shape
    check_count("the length of step.tokens", rows, 0, MAX_TOKENS)
    check_count("the width of step.output_rows", outputs, 1, MAX_DRAFTS + 1)
    for array, shape in zip(arrays, step_shapes(slots, rows, outputs), strict=True):
        array.require(shape=shape)


def batch_ranges(batch: Batch) -> Iterator[tuple[Spec, int, int]]:
    """For `Op.index_ranges`."""
    for lengths in (batch.lengths, batch.prompt_lens, batch.max_lens, batch.cached_lens):
        yield lengths, 0, batch.tokens.shape[1]
    yield batch.status, min(Status), max(Status)
    yield batch.num_drafts, 0, batch.drafts.shape[1]
    yield batch.num_held, 0, batch.block_table.shape[1]
    yield batch.num_free, 0, batch.free_pages.size


def as_batch(arrays: tuple[Any, ...], page_size: int) -> Batch:
    """From the first of an op's results."""
    return Batch(*arrays[:_BATCH_ARRAYS], page_size=page_size)  # type: ignore[misc]


def as_batch_and_step(arrays: tuple[Any, ...], page_size: int) -> tuple[Batch, Step]:
    return as_batch(arrays, page_size), Step(*arrays[_BATCH_ARRAYS:])


def launch(name: str, grid: int, constants: dict[str, Any] | None = None, **params: Any) -> Launch:
    """Of a kernel in kernels_cu/serving. Parameters may be a `Batch` or a `Step`."""
    kernel = Kernel(f"serving/{name}.cu", **{"THREADS": THREADS, **(constants or {})})
    return Launch(kernel, grid=grid, params={key: _as_param(v) for key, v in params.items()})


def _as_param(value: Any) -> Any:
    if isinstance(value, Step):
        return dict(vars(value), num_rows=value.tokens.size, num_outputs=value.output_rows.shape[1])
    if not isinstance(value, Batch):
        return value
    return dict(
        vars(value),
        num_slots=value.tokens.shape[0],
        max_len=value.tokens.shape[1],
        max_drafts=value.drafts.shape[1],
        table_width=value.block_table.shape[1],
        num_pages=value.free_pages.size,
        longest=min(value.tokens.shape[1], value.free_pages.size * value.page_size),
    )


def _array_names(kind: type[Bundle]) -> list[str]:
    return [name for name in kind.__dataclass_fields__ if name not in kind._static]


def _arrays(bundle: Bundle, argument: str) -> list[Spec]:
    arrays = {name: getattr(bundle, name) for name in _array_names(type(bundle))}
    for name, array in arrays.items():
        if not isinstance(array, Spec):
            raise TypeError(f"{argument}.{name} is a {type(array).__name__}; expected an array")
    return [array.require(DType.int32) for array in arrays.values()]


_BATCH_ARRAYS = len(_array_names(Batch))
