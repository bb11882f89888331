"""Expert parallelism: rows of bytes go to their experts' ranks, and their results come back.

A layout is `[ranks, 2]`: for each rank, a first row and a count. Rows travel in `max_token_num`
places for each pair of ranks, so that no count has to reach the host.
"""

import dataclasses
import itertools

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import counting, offsets_of


def moe_all2all_gen_send_layout(*, token_count: Tensor, nrank: int) -> Tensor:
    """The layout of rows that are sorted by expert."""
    counts = token_count.view(nrank, -1).sum(1)
    return torch.stack([offsets_of(counts)[:-1], counts], 1).int()


def moe_all2all_gen_gather_index(
    *, token_num: Tensor, pad_num: int, return_cusum_token_count: bool = False
) -> list[Tensor]:
    """Indices for `gather_split`, from how many rows each rank sent to each expert here.

    Returns:
        The rows of the dispatch's buffer, expert after expert; the places in that order of the
        rows, rank after rank; the experts' counts; their sum; and if asked for, their first rows.
    """
    ranks, experts = token_num.shape
    places = counting(pad_num, token_num.device).long().repeat(ranks, 1)
    ids = torch.searchsorted(token_num.cumsum(1), places, right=True).view(-1, 1)
    order = rk.moe_sort(ids, num_experts=experts)
    arrived = rk.moe_sort(ids // experts, num_experts=1).tokens
    by_rank = rk.gather_rows(order.rows, arrived).flatten()
    results = [order.tokens, by_rank, order.counts, order.offsets[-1:].clone()]
    return results + [order.offsets] * return_cusum_token_count


@dataclasses.dataclass
class _Exchange:
    rank: int
    ranks: int
    max_tokens: int
    dispatch_send: Tensor
    dispatch_recv: Tensor
    combine_send: Tensor
    combine_recv: Tensor
    communicator: rk.comm.Communicator | None = None

    def swap(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self.communicator is None:
            raise ValueError("the handle is not connected; expected moe_all2all_init first")
        return self.communicator.all_to_all(x, out=out)

    def rows(self, layout: Tensor) -> Tensor:
        """The row for each place, or -1."""
        places, (firsts, counts) = counting(self.max_tokens, layout.device), layout.split(1, 1)
        return (firsts + places).masked_fill(places >= counts, -1).flatten()


_exchanges: dict[int, _Exchange] = {}
_handles = itertools.count(1)


def _find(handle: int) -> _Exchange:
    if handle not in _exchanges:
        raise ValueError(f"the handle is {handle}; expected one that has not been destroyed")
    return _exchanges[handle]


def _as_rows(buffer: Tensor, token_byte: int) -> Tensor:
    data = buffer.view(-1).view(torch.int8)
    return data[: len(data) - len(data) % token_byte].view(-1, token_byte)


def moe_all2all_create(
    *,
    dispatch_token_byte: int,
    combine_token_byte: int,
    max_expert_num: int,
    max_token_num: int,
    rank: int,
    nrank: int,
    device: torch.device | str,
) -> list[Tensor]:
    """The handle, what to tell the other ranks, and each step's buffers to send and receive."""
    sizes = [dispatch_token_byte, dispatch_token_byte * nrank]
    sizes += [combine_token_byte * nrank, combine_token_byte]
    identifier = torch.tensor(list(rk.comm.unique_id()), dtype=torch.uint8, device="cpu")
    buffers = [torch.zeros(max_token_num * x, dtype=torch.int8, device=device) for x in sizes]
    handle = next(_handles)
    _exchanges[handle] = _Exchange(rank, nrank, max_token_num, *buffers)
    return [torch.tensor([handle], device="cpu"), identifier, *buffers]


def moe_all2all_init(
    *, handle: int, all_exchange_info: Tensor, device: torch.device | str | None = None
) -> None:
    """Connect the ranks, each on its current GPU. All call it together."""
    exchange, identifier = _find(handle), bytes(all_exchange_info[0].tolist())
    exchange.communicator = rk.comm.Communicator.from_id(
        identifier, rank=exchange.rank, size=exchange.ranks
    )


def moe_all2all_dispatch(
    *,
    handle: int,
    token_byte: int,
    token_num: int,
    send_layout: Tensor,
    send_token_num: Tensor,
    recv_layout: Tensor,
    recv_token_num: Tensor,
    send_token: Tensor | None = None,
    recv_token: Tensor | None = None,
) -> None:
    """Rank `r`'s rows arrive from row `r * max_token_num` on, with their layout and counts."""
    exchange = _find(handle)
    source = _as_rows(exchange.dispatch_send if send_token is None else send_token, token_byte)
    target = _as_rows(exchange.dispatch_recv if recv_token is None else recv_token, token_byte)
    sent = rk.gather_rows(source[:token_num], exchange.rows(send_layout))
    exchange.swap(sent, target[: len(sent)])
    exchange.swap(send_layout, recv_layout)
    exchange.swap(send_token_num, recv_token_num)


def moe_all2all_combine(
    *,
    handle: int,
    token_byte: int,
    token_num: int,
    send_src_layout: Tensor,
    send_dst_layout: Tensor,
    send_token: Tensor | None = None,
    recv_token: Tensor | None = None,
) -> None:
    """Send each rank its rows of `send_src_layout`, to where `send_dst_layout` says they were."""
    exchange = _find(handle)
    source = _as_rows(exchange.combine_send if send_token is None else send_token, token_byte)
    target = _as_rows(exchange.combine_recv if recv_token is None else recv_token, token_byte)
    arrived = exchange.swap(rk.gather_rows(source, exchange.rows(send_src_layout)))
    rk.scatter_rows(arrived, exchange.rows(exchange.swap(send_dst_layout)), target[:token_num])


def moe_all2all_destroy(*, handle: int, device: torch.device | str | None = None) -> None:
    """Disconnect. All ranks call it together."""
    communicator = _find(handle).communicator
    del _exchanges[handle]
    if communicator is not None:
        communicator.close()
