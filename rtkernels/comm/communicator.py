"""The communicator."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self, TypedDict, Unpack, overload

from rtkernels.comm.collectives import AllReduce, Redistribute
from rtkernels.comm.connection import Connection, Engine, all_gather_of, load_nccl
from rtkernels.comm.experts import Combine, Dispatch, Dispatched
from rtkernels.comm.group import MAX_PEERS, Group
from rtkernels.comm.norm import AllReduceAddRmsnorm
from rtkernels.ops.common.formats import Format, Quantized
from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.quant import as_quantized
from rtkernels.runtime import A, Array
from rtkernels.runtime.annotations import converter_for

ID_BYTES = 128
MAX_RANKS = 2**16
WORKSPACE_ALIGNMENT = 256


def unique_id() -> bytes:
    """128 bytes that one rank makes and hands to all, for `Communicator.from_id`. It needs NCCL.

    Example:
        >>> def first_rank(send_to_others, size):
        ...     identifier = rk.comm.unique_id()
        ...     send_to_others(identifier)
        ...     return rk.comm.Communicator.from_id(identifier, rank=0, size=size)
    """
    return load_nccl().unique_id()


class _NormKeywords(TypedDict, total=False):
    eps: float
    weight_offset: float
    quant_scale: Array | float | None
    batch_invariant: bool
    out: Array | Quantized | None


class Communicator:
    """Collectives among processes, each on the GPU that is current when it makes this.

    All ranks make it together, and then make the same calls in the same order, with arrays of the
    same shapes and dtypes. Calls take CuPy and torch arrays, go on the current stream, and can be
    captured in a graph or traced by `torch.compile`. Two calls may not run at once: give a second
    stream or thread its own communicator. It is a context manager.

    Args:
        group: How the ranks find each other: a `torch.distributed` group, an mpi4py communicator,
            or a function that takes bytes and returns every rank's, in their order. It is called
            from another thread, while connecting and closing.
        timeout: Seconds to wait for another rank, at any point.
        engine: "peer" is our kernels over CUDA IPC, for up to 8 ranks on one machine. "nccl" is
            NCCL alone. "auto" takes whichever can be had. Peers must pass a trial exchange.

    Attributes:
        rank: This process's number, from 0.
        size: How many ranks there are.
        engines: Those in use: "peer", "nccl" or both.

    Raises:
        CommError: If a rank does not come in time.

    Example:
        >>> with rk.comm.Communicator(lambda message: [message]) as comm:
        ...     comm.all_reduce(xp.ones(2, "float32")).tolist()
        [1.0, 1.0]
    """

    rank: int
    size: int
    engines: tuple[str, ...]

    def __init__(self, group: Any, *, timeout: float = 60.0, engine: str = "auto") -> None:
        all_gather, chosen = all_gather_of(group), converter_for(Engine)(engine, "engine")
        self._connect(timeout, Connection.join, all_gather, chosen)

    @classmethod
    def from_id(cls, identifier: bytes, *, rank: int, size: int, timeout: float = 60.0) -> Self:
        """A communicator whose ranks find each other through NCCL, by one `unique_id()`."""
        if not isinstance(identifier, bytes) or len(identifier) != ID_BYTES:
            raise ValueError(f"identifier must be the {ID_BYTES} bytes of rk.comm.unique_id()")
        check_range("size", operator.index(size), 1, MAX_RANKS)
        check_range("rank", operator.index(rank), 0, size - 1)
        return cls.__new__(cls)._connect(timeout, Connection.join_by_id, identifier, rank, size)

    @classmethod
    def from_workspaces(cls, addresses: Sequence[int], *, rank: int, timeout: float = 60.0) -> Self:
        """A communicator of the peer kernels, in memory that the caller has shared and will free.

        Args:
            addresses: Where each rank's `workspace_bytes(size)` bytes are mapped in this process;
                multiples of 256. All must hold zeros before any rank makes its first call.
            rank: This process's number.
            timeout: As for the constructor.
        """
        workspaces = [operator.index(address) for address in addresses]
        check_range("the number of addresses", len(workspaces), 1, MAX_PEERS)
        check_range("rank", operator.index(rank), 0, len(workspaces) - 1)
        if not all(0 < at < 2**63 and at % WORKSPACE_ALIGNMENT == 0 for at in workspaces):
            raise ValueError(f"addresses is {workspaces}; expected positive multiples of 256")
        arguments = workspaces, rank, len(workspaces)
        return cls.__new__(cls)._connect(timeout, Connection.join_by_workspaces, *arguments)

    def _connect(self, timeout: float, join: Callable[..., Group], *arguments: object) -> Self:
        connection = Connection(timeout)
        # Only the finalizer holds the connection, so all of it goes on closing.
        self._abandon = weakref.finalize(self, connection.close, waits_for_others=False)
        try:
            group = join(connection, *arguments)
        except BaseException:
            self._abandon()
            raise
        self._group, self.rank, self.size = group.name, group.rank, group.size
        self.engines = ("peer",) * bool(group.workspaces) + ("nccl",) * bool(group.nccl)
        return self

    def all_reduce(self, x: A, *, batch_invariant: bool = False, out: Array | None = None) -> A:
        """The sum of every rank's `x`, with the same bits on each.

        It is added in float32 and rounded once; by the peer kernels, in the order of the ranks.

        Args:
            x: Contiguous, of any shape; float16, bfloat16 or float32.
            batch_invariant: Keep to the peer kernels at any size, so that an element's bits do not
                depend on how many there are.
            out: Where to write the result; may be `x`.
        """
        return AllReduce.call(x, self._group, batch_invariant, out)

    # fmt: off
    @overload
    def all_reduce_add_rmsnorm(self, x: A, residual: Array, weight: Array = None, *,
        quant: None = None, **options: Unpack[_NormKeywords]) -> tuple[A, A]: ...
    @overload
    def all_reduce_add_rmsnorm(self, x: A, residual: Array, weight: Array = None, *, quant: Format,
        **options: Unpack[_NormKeywords]) -> tuple[Quantized[A], A]: ...
    # fmt: on
    def all_reduce_add_rmsnorm(
        self,
        x: Array,
        residual: Array,
        weight: Array | None = None,
        *,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        quant: Format | None = None,
        quant_scale: Array | float | None = None,
        batch_invariant: bool = False,
        out: Array | Quantized | None = None,
    ) -> tuple[Array, Array]:
        """`rk.add_rmsnorm(all_reduce(x), residual, ...)`, with the arguments of the two.

        Between peers it is one kernel, for up to 128 rows of more than 1 KB and at most 32 KB.

        Returns:
            The normalized rows, and the updated residual.
        """
        norm = x, weight, eps, weight_offset, quant, quant_scale, out, residual
        results = AllReduceAddRmsnorm.call(*norm, self._group, batch_invariant)
        return results if quant is None else (as_quantized(results, quant, out), results[-1])

    def reduce_scatter(self, x: A, *, batch_invariant: bool = False, out: Array | None = None) -> A:
        """This rank's part of `all_reduce(x)`: from `[size * rows, ...]`, `[rows, ...]`."""
        return Redistribute.call(x, self._group, "reduce_scatter", batch_invariant, out)

    def all_gather(self, x: A, *, out: Array | None = None) -> A:
        """Every rank's contiguous `[rows, ...]` of any dtype, joined as `[size * rows, ...]`."""
        return Redistribute.call(x, self._group, "all_gather", False, out)

    def all_to_all(self, x: A, *, out: Array | None = None) -> A:
        """Sends part `r` of `x` to rank `r`, and gives the parts that came, in the ranks' order.

        Args:
            x: `[size * rows, ...]`, contiguous, in any dtype.
            out: Where to write the result, which is like `x`.
        """
        return Redistribute.call(x, self._group, "all_to_all", False, out)

    def dispatch(
        self,
        x: A | Quantized[A],
        weights: Array | None,
        expert_ids: Array,
        *,
        num_experts: int,
        max_tokens: int | None = None,
    ) -> Dispatched[A]:
        """Send each token, once, to each rank that holds any of its experts.

        Args:
            x: `[tokens, hidden]`; float16, bfloat16 or float32, or a `Quantized` with plain scales
                that belong to one token each, such as `FP8_GROUP`.
            weights: `[tokens, top_k]`; float16, bfloat16 or float32, or None.
            expert_ids: `[tokens, top_k]`, int32 or int64. A negative id is skipped.
            num_experts: Of all ranks together. Each holds equally many, rank 0 the first.
            max_tokens: The most tokens that any rank has, the same on all. Ranks may then differ
                in `tokens`, down to none. None says that all have equally many.

        Example:
            >>> x, ids = xp.ones((2, 8), "float16"), xp.asarray([[0], [-1]])
            >>> with rk.comm.Communicator(lambda message: [message]) as comm:
            ...     sent = comm.dispatch(x, None, ids, num_experts=4, max_tokens=3)
            ...     sent.expert_ids.tolist(), comm.combine(sent.x, sent)[:, 0].tolist()
            ([[0], [-1], [-1]], [1.0, 0.0])
        """
        arrays = x, weights, expert_ids
        rows, scales, weights, ids = Dispatch.call(*arrays, self._group, num_experts, max_tokens)
        received = Quantized(rows, scales, x.format) if isinstance(x, Quantized) else rows
        expert_offset = self.rank * (num_experts // self.size)
        return Dispatched(received, weights, ids, expert_offset, expert_ids.shape[0])

    def combine(self, y: A, dispatched: Dispatched, *, out: Array | None = None) -> A:
        """Send the experts' results back, and add up each token's in the order of the ranks.

        Args:
            y: `[size * max_tokens, width]`, a row for each of `dispatched`, as `fused_moe` gives
                it; float16, bfloat16 or float32. Rows that got no token are not read.
            dispatched: What `dispatch` gave.

        Returns:
            `[tokens, width]`, for the tokens that this rank sent.
        """
        if not isinstance(dispatched, Dispatched):
            raise TypeError(f"dispatched is a {type(dispatched).__name__}; expected a Dispatched")
        return Combine.call(y, dispatched.expert_ids, self._group, dispatched.tokens, out)

    def check(self) -> None:
        """Raise `CommError` if a collective has failed by now. It does not wait for the GPU.

        Every call does this first. A replayed graph makes no call, so do it after reading one's
        results: those of a failed collective mean nothing.
        """
        Group.named(self._group).check()

    def close(self) -> None:
        """Wait for the GPU and for the other ranks, and free everything.

        No graph of this communicator may be replayed afterwards. Closing again does nothing.

        Raises:
            CommError: After freeing, if a collective has failed or a rank does not close in time.
        """
        if pending := self._abandon.detach():
            _, close_connection, _, _ = pending
            group = Group.named(self._group)
            close_connection(waits_for_others=True)
            group.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()
