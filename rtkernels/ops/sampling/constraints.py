"""Changes to logits, in place, before a token is drawn."""

from collections.abc import Iterator

from rtkernels.ops.common.ranges import MAX_INT64
from rtkernels.ops.common.table import table
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, vector_size
from rtkernels.ops.common.views import broadcast_to, elements_as_rows
from rtkernels.ops.sampling.chunks import check_rows
from rtkernels.ops.sampling.options import check_option
from rtkernels.runtime import ALL_FLOATS, INDICES, A, Array, Device, DType, Kernel, Launch, Op, Spec

MAX_HISTORY = 2**24
MAX_PENALTY = 1e30
WORD_BITS = 32
# On an H100, 40,000 bfloat16 rows of 1,000 took 65 µs with one load in flight, and 59 with 2 or 4.
BITMASK_THREADS, BITMASK_IN_FLIGHT = 256, 2
PENALTY_THREADS, SLICE = 512, 8192


def apply_token_bitmask(logits: A, bitmask: Array, *, rows: Array | None = None) -> A:
    """Set the logits of the tokens that a grammar forbids to -inf, in place.

    Args:
        logits: `[batch, vocabulary]`; float16, bfloat16 or float32. Up to 2,097,152 tokens.
        bitmask: int32 `[batch, words]`, as xgrammar fills it: token t is allowed if bit `t % 32` of
            word `t // 32` is set. Tokens past the last word are left alone.
        rows: int32 or int64 `[count]`: the only rows to mask, of both arrays, which may then
            differ in their number of rows. A negative entry is skipped.

    Returns:
        `logits`.

    Example:
        >>> rk.apply_token_bitmask(xp.ones((1, 3), "float32"), xp.asarray([[0b101]], "int32"))
        array([[  1., -inf,   1.]], dtype=float32)
    """
    return ApplyTokenBitmask.call(logits, bitmask, rows)


def apply_penalties(
    logits: A,
    history: Array,
    *,
    lengths: int | Array | None = None,
    requests: Array | None = None,
    prompt_lens: int | Array = 0,
    repetition: float | Array = 1.0,
    frequency: float | Array = 0.0,
    presence: float | Array = 0.0,
    min_tokens: int | Array = 0,
    stop_tokens: Array | None = None,
    banned_words: Array | None = None,
) -> A:
    """Penalise the tokens that a request already has, and ban others, in place.

    `prompt_lens`, the penalties and `min_tokens` are each a number, a 0-d array or an array with
    one value per request. Integer arrays are int32 or int64, and the others any float. A banned
    token gets -inf.

    Args:
        logits: `[batch, vocabulary]`; float16, bfloat16 or float32. Up to 2,097,152 tokens.
        history: `[requests, capacity]`: each prompt, and then what was generated. Negative entries
            are padding. The capacity is at most 16,777,216.
        lengths: A number, `[]` or `[batch]`: how much of its history a row comes after, so that
            the rows of a draft can each see one token more. By default, up to its last token.
        requests: `[batch]`, the request of each row; by default they go one to one. A negative
            entry skips the row.
        prompt_lens: Where the generated tokens start.
        repetition: Divides the positive logits of all tokens in the history, and multiplies the
            negative ones. It comes first. In an array, a value that is not positive counts as 1.
        frequency: Subtracted for each time that a token was generated.
        presence: Subtracted once if it was.
        min_tokens: `stop_tokens` are banned until so many tokens have been generated.
        stop_tokens: `[count]` or `[requests, count]`, padded with -1.
        banned_words: `[words]` of one token each, or `[words, length]` or
            `[requests, words, length]` with -1 after each word's end. A word's last token is
            banned when the history ends with its others.

    Returns:
        `logits`.

    Example:
        >>> logits, history = xp.full((1, 4), 6.0, "float32"), xp.asarray([[0, 1, 1, -1]])
        >>> rk.apply_penalties(logits, history, prompt_lens=1, repetition=2.0, frequency=1.0)
        array([[3., 1., 6., 6.]], dtype=float32)
    """
    return ApplyPenalties.call(
        *(logits, history, lengths, requests, prompt_lens, repetition, frequency, presence),
        *(min_tokens, stop_tokens, banned_words),
    )


class ApplyTokenBitmask(Op):
    logits: Spec
    bitmask: Spec
    rows: Spec | None

    def check(self) -> Spec:
        batch, _ = check_rows(self.logits, "batch")
        self.bitmask.require(DType.int32, (batch if self.rows is None else "rows", "words"))
        if self.rows is not None:
            self.rows.require(INDICES, ("count",))
        return self.logits

    def _num_rows(self) -> int:
        return min(self.logits.shape[0], self.bitmask.shape[0])

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int | None]]:
        if self.rows is not None:
            yield self.rows, None, self._num_rows() - 1

    def plan(self, logits: Spec, device: Device) -> Iterator[Launch]:
        width = min(logits.shape[1], self.bitmask.shape[1] * WORD_BITS)
        vector = vector_size(width, logits)
        count = logits.shape[0] if self.rows is None else self.rows.size
        warps = count * ceil_div(width, WARP_SIZE * vector * BITMASK_IN_FLIGHT)
        yield Launch(
            Kernel(
                "sampling/apply_token_bitmask.cu",
                THREADS=BITMASK_THREADS,
                T=logits.dtype,
                VECTOR=vector,
                IN_FLIGHT=BITMASK_IN_FLIGHT,
            ),
            grid=ceil_div(warps * WARP_SIZE, BITMASK_THREADS),
            params=dict(vars(self), count=count, num_rows=self._num_rows(), width=width),
        )


class ApplyPenalties(Op):
    logits: Spec
    history: Spec
    lengths: Spec | int | None
    requests: Spec | None
    prompt_lens: Spec | int
    repetition: Spec | float
    frequency: Spec | float
    presence: Spec | float
    min_tokens: Spec | int
    stop_tokens: Spec | None
    banned_words: Spec | None

    def check(self) -> Spec:
        batch, _ = check_rows(self.logits, "batch")
        leading = batch if self.requests is None else "requests"
        requests, capacity = self.history.require(INDICES, (leading, "capacity")).shape
        if capacity > MAX_HISTORY:
            raise ValueError(f"history has rows of {capacity} tokens; the limit is {MAX_HISTORY}")
        if self.requests is not None:
            self.requests.require(INDICES, (batch,))
        if self.lengths is not None:
            check_option("lengths", self.lengths, batch, INDICES, 0, MAX_INT64)
        for name in ("prompt_lens", "min_tokens"):
            check_option(name, getattr(self, name), requests, INDICES, 0, MAX_INT64)
        lowest = dict(frequency=-MAX_PENALTY, presence=-MAX_PENALTY, repetition=1 / MAX_PENALTY)
        for name, least in lowest.items():
            check_option(name, getattr(self, name), requests, ALL_FLOATS, least, MAX_PENALTY)
        self._check_bans(requests)
        return self.logits

    def _check_bans(self, requests: int) -> None:
        if self.stop_tokens is not None:
            _require_one_of(self.stop_tokens, ("count",), (requests, "count"))
        elif isinstance(self.min_tokens, Spec) or self.min_tokens > 0:
            raise ValueError("min_tokens is given, but there are no stop_tokens to ban")
        if self.banned_words is not None:
            shapes = ("words",), ("words", "length"), (requests, "words", "length")
            _require_one_of(self.banned_words, *shapes)

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int | None]]:
        if self.requests is not None:
            yield self.requests, None, self.history.shape[0] - 1

    def plan(self, logits: Spec, device: Device) -> Iterator[Launch]:
        batch, vocabulary = logits.shape
        requests, capacity = self.history.shape
        stops, words = self.stop_tokens, self.banned_words
        if words is not None and words.ndim == 1:
            words = elements_as_rows(words)
        num_stops = stops.shape[-1] if stops else 0
        num_words, word_length = words.shape[-2:] if words else (0, 0)
        params = dict(
            vars(self),
            history=table(self.history),
            stop_tokens=table(stops and broadcast_to(stops, (requests, num_stops))),
            banned_words=table(words and broadcast_to(words, (requests, num_words, word_length))),
            vocabulary=vocabulary,
            num_requests=requests,
            capacity=capacity,
            num_stop_tokens=num_stops,
            num_words=num_words,
            word_length=word_length,
            has_lengths=self.lengths is not None,
        )
        kernel = Kernel(
            "sampling/apply_penalties.cu", THREADS=PENALTY_THREADS, T=logits.dtype, SLICE=SLICE
        )
        yield Launch(kernel, grid=batch * ceil_div(vocabulary, SLICE), params=params)


def _require_one_of(tokens: Spec, *shapes: tuple[int | str, ...]) -> None:
    """Holds `tokens` to the shape that is nearest in its number of axes."""
    tokens.require(INDICES, min(shapes, key=lambda shape: abs(len(shape) - tokens.ndim)))
