"""Scattered pages between pinned memory and the GPU, against one contiguous copy of as much."""

import dataclasses
from functools import partial

import torch

import rtkernels as rk
from benchmarks.harness import Result, Row
from benchmarks.timing import Time, random_bytes
from rtkernels.backends import backend_for

PAGE_BYTES = 32 * 1024
ROUNDS = 5


@dataclasses.dataclass(frozen=True)
class TransferCase:
    """A call takes milliseconds and is far larger than L2, so plain events time it."""

    src: torch.Tensor
    dst: torch.Tensor
    src_pages: torch.Tensor
    dst_pages: torch.Tensor

    def ours(self) -> None:
        rk.serving.transfer_kv(self.src, self.dst, self.src_pages, self.dst_pages)

    def baseline(self) -> None:
        self.dst.copy_(self.src, non_blocking=True)

    def verify(self) -> None:
        self.ours()
        assert self.dst.cuda()[self.dst_pages].equal(self.src.cuda()[self.src_pages])

    def measure(self) -> Result:
        time_us = backend_for(torch.cuda.current_device()).time_us
        stream = torch.cuda.current_stream().cuda_stream
        samples = [[time_us(f, stream) for f in (self.ours, self.baseline)] for _ in range(ROUNDS)]
        ours, baseline = map(Time.of, zip(*samples, strict=True))
        return Result(ours, baseline)


def transfer(num_bytes: int, *, to_device: bool) -> TransferCase:
    pages = num_bytes // PAGE_BYTES
    on_host = torch.from_numpy(rk.serving.pinned_empty((pages, PAGE_BYTES), "uint8"))
    on_device = random_bytes(num_bytes).view(on_host.shape)
    if to_device:
        on_host.copy_(on_device)
    pools = (on_host, on_device.zero_()) if to_device else (on_device, on_host)
    return TransferCase(*pools, *(torch.randperm(pages, device="cuda") for _ in pools))


ROWS = [
    Row("transfer_kv/host-to-device", 0.9, partial(transfer, 2**30, to_device=True)),
    Row("transfer_kv/device-to-host", 0, partial(transfer, 2**30, to_device=False)),
]
