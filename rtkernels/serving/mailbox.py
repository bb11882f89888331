"""Handing tokens to the host without waiting for the GPU."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div
from rtkernels.runtime import A, Device, DType, Launch, Op, Spec, Updated
from rtkernels.serving import state
from rtkernels.serving.state import THREADS, Batch, Status

# A row of the mailbox. kernels_cu/serving/publish_tokens.cu explains the order of its writes.
STAMP, ID, PROGRESS, HEADER = 0, 1, 2, 3
EXTRA_WORDS = HEADER - 1  # of a row, beyond max_len: a prompt takes at least one token
BEAT_BITS, STATUS_BITS = 16, 3
LOST = 7


def publish_tokens(batch: Batch[A], mailbox: Updated) -> tuple[Batch[A], Updated]:
    """Write each request's new tokens and its status where a `TokenReader` finds them.

    It is a kernel like any other, so it may end the graph of a step. The mailbox has room for every
    answer, and the host may fall any number of steps behind.

    Args:
        batch: Its `num_published` is updated in place, so it serves one mailbox.
        mailbox: `[slots, max_len + 2]`, int32, from `pinned_empty`; for a batch of tensors, a
            pinned CPU tensor will do too.

    Returns:
        `batch` and `mailbox`.

    Example:
        >>> batch = rk.serving.new_batch(xp.arange(4), slots=1, max_len=8, page_size=2)
        >>> mailbox = rk.serving.pinned_empty((1, 10), "int32")
        >>> reader = rk.serving.TokenReader(mailbox)
        >>> prompt = xp.asarray([7, 8])
        >>> batch = rk.serving.add_requests(batch, prompt, slots=0, ids=42, max_new_tokens=1)
        >>> batch, step = rk.serving.schedule_step(batch, max_tokens=4)
        >>> batch = rk.serving.advance_batch(batch, step, xp.asarray([9]))
        >>> batch, mailbox = rk.serving.publish_tokens(batch, mailbox)
        >>> batch.num_published.tolist()  # this waits for the GPU, as an engine would not
        [1]
        >>> reader.poll()
        [Update(id=42, slot=0, tokens=[9], status=<Status.AT_LIMIT: 3>)]
    """
    arrays = PublishTokens.call(batch, mailbox)
    return state.as_batch(arrays, batch.page_size), arrays[-1]


class Update(NamedTuple):
    """What is new of one request.

    Attributes:
        id: As given to `add_requests`, whatever has been written to `batch.ids` since.
        slot: Its slot, which is free for another request once `status` is not `RUNNING`.
        tokens: The next tokens of its answer.
        status: A `Status`.

    Example:
        >>> rk.serving.Update(id=7, slot=0, tokens=[3], status=rk.serving.Status.RUNNING).tokens
        [3]
    """

    id: int
    slot: int
    tokens: list[int]
    status: Status


class TokenReader:
    """Reads a mailbox while the GPU writes to it. Each token is given once, and in order.

    It writes nothing, so readers may be many, and may start at any time. Each takes every slot's
    request from its first token, once `publish_tokens` next runs. What the memory held before, such
    as the answers of an earlier batch, is never reported.

    Args:
        mailbox: The memory that `publish_tokens` writes, as a NumPy array or a CPU tensor.

    Example:
        >>> rk.serving.TokenReader(rk.serving.pinned_empty((4, 130), "int32")).poll()
        []
    """

    def __init__(self, mailbox: Any) -> None:
        if str(mailbox.dtype).removeprefix("torch.") != DType.int32:
            raise TypeError(f"mailbox has dtype {mailbox.dtype}; expected int32")
        if mailbox.ndim != 2 or mailbox.shape[1] < HEADER:
            shape = list(mailbox.shape)
            raise ValueError(f"mailbox has shape {shape}; expected [slots, max_len + 2]")
        self._mailbox = mailbox
        self._old_stamps = mailbox[:, STAMP].tolist()  # None, once a row has been written
        self._seen = [(0, -1, 0)] * len(mailbox)  # each row's turn, id and progress

    def poll(self) -> list[Update]:
        """An `Update` for each request that has new tokens or has ended. It never waits.

        If a request's slot is given to another, its unread tokens are dropped.

        Raises:
            ValueError: The mailbox was cleared or changed while its requests ran.
        """
        columns = [self._mailbox[:, word].tolist() for word in (STAMP, PROGRESS, ID)]  # in order
        updates = []
        for slot, (stamp, progress, id) in enumerate(zip(*columns, strict=True)):
            if stamp != self._old_stamps[slot]:
                self._old_stamps[slot], now = None, (stamp >> BEAT_BITS, id, progress)
                if now != self._seen[slot] and (update := self._read(slot, *now)):
                    updates.append(update)
        return updates

    def _read(self, slot: int, turn: int, id: int, progress: int) -> Update | None:
        *seen_request, seen_progress = self._seen[slot]
        first = seen_progress >> STATUS_BITS if [turn, id] == seen_request else 0
        count, status = divmod(progress, 1 << STATUS_BITS)
        tokens = self._mailbox[slot, HEADER + first : HEADER + count].tolist()
        if status == Status.EMPTY or int(self._mailbox[slot, STAMP]) >> BEAT_BITS != turn:
            return None
        if status == LOST:
            raise ValueError(
                f"mailbox lacks tokens that slot {slot} has published; a batch serves one mailbox,"
                " which nothing else may write"
            )
        self._seen[slot] = turn, id, progress
        is_news = tokens or status != Status.RUNNING
        return Update(id, slot, tokens, Status(status)) if is_news else None


class PublishTokens(Op):
    batch: Batch
    mailbox: Spec

    _host_fields = ("mailbox",)

    def check(self) -> tuple[Spec, ...]:
        arrays = state.check_batch(self.batch)
        slots, max_len = self.batch.tokens.shape
        return *arrays, self.mailbox.require(DType.int32, (slots, max_len + EXTRA_WORDS))

    def index_ranges(self) -> Iterator[tuple[Spec, int, int]]:
        return state.batch_ranges(self.batch)

    def plan(self, arrays: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        blocks = ceil_div(self.batch.lengths.size * WARP_SIZE, THREADS)
        layout = dict(STAMP=STAMP, ID=ID, PROGRESS=PROGRESS, HEADER=HEADER, LOST=LOST)
        layout.update(BEAT_BITS=BEAT_BITS, STATUS_BITS=STATUS_BITS)
        yield state.launch("publish_tokens", blocks, layout, **vars(self))
