"""Streams that each keep to their own SMs, on the driver's green contexts."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

from rtkernels.ops.common.tiling import ceil_div
from rtkernels.runtime import settings
from rtkernels.runtime.errors import DeviceError


class PartitionStream:
    """A stream of `partition_streams`. It lasts until `close`, even if this object does not.

    CuPy takes it as `cupy.cuda.Stream.from_external(stream)`, and torch as
    `torch.cuda.ExternalStream(stream.handle)`.

    Attributes:
        handle: The `CUstream`, as an int.
        multiprocessors: How many SMs its kernels run on.
    """

    def __init__(self, card: Any, resources: list[Any]) -> None:
        from rtkernels.backends.cuda.libraries import checked, driver

        default = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM.value
        non_blocking = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        description = checked(driver.cuDevResourceGenerateDesc(resources, len(resources)))
        with contextlib.ExitStack() as cleanup:
            context = checked(driver.cuGreenCtxCreate(description, card.handle, default))
            cleanup.callback(driver.cuGreenCtxDestroy, context)
            stream = checked(driver.cuGreenCtxStreamCreate(context, non_blocking, 0))
            cleanup.callback(driver.cuStreamDestroy, stream)
            cleanup.callback(driver.cuStreamSynchronize, stream)
            self._cleanup = cleanup.pop_all()
        self.handle = int(stream)
        self.multiprocessors: int = sum(resource.sm.smCount for resource in resources)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def close(self) -> None:
        """Wait for the stream's work, and free it. No framework may use it afterwards."""
        self._cleanup.close()


def partition_streams(
    multiprocessors: Sequence[int], *, device: int | None = None
) -> tuple[PartitionStream, ...]:
    """Streams whose kernels run on separate SMs, so that prefill does not hold up decode.

    The driver deals out SMs in groups: of 8 on Hopper, of 2 on Ampere. Each count is rounded up to
    whole groups, and a last count that no longer fits so gets all the SMs that remain. It needs
    driver 550 and a GPU; the simulator has no streams.

    Args:
        multiprocessors: How many SMs each stream should have; together at most the GPU's.
        device: The number of the GPU. The default is the current one.

    Example:
        >>> def run_on_a_part(work):
        ...     prefill, decode = rk.serving.partition_streams([96, 32])
        ...     with xp.cuda.Stream.from_external(decode):
        ...         work()
    """
    counts = [operator.index(count) for count in multiprocessors]
    if not counts or min(counts) < 1:
        raise ValueError(f"multiprocessors is {counts}; expected one or more positive counts")
    if settings.simulate():
        raise DeviceError("partition_streams needs a GPU; the simulator has no streams")
    from rtkernels.backends.cuda import gpu

    card = gpu.current() if device is None else gpu.numbered(device)
    with card.as_current(), contextlib.ExitStack() as on_failure:
        streams = []
        for resources in _deal(counts, *_groups_of(card), card.device.multiprocessors):
            streams.append(PartitionStream(card, resources))
            on_failure.callback(streams[-1].close)
        on_failure.pop_all()
    return tuple(streams)


def _groups_of(card: Any) -> tuple[list[Any], list[Any]]:
    """The smallest groups of SMs that the driver makes, and the rest if there is one."""
    from rtkernels.backends.cuda.libraries import checked, driver

    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = checked(driver.cuDeviceGetDevResource(card.handle, kind))
    groups, count, rest = checked(driver.cuDevSmResourceSplitByCount(whole.sm.smCount, whole, 0, 1))
    return groups[:count], [rest] if rest.sm.smCount else []


def _deal(counts: list[int], groups: list[Any], rest: list[Any], total: int) -> list[list[Any]]:
    size, hands = groups[0].sm.smCount, []
    for index, count in enumerate(counts):
        wanted = ceil_div(count, size)
        if wanted <= len(groups):
            hands.append(groups[:wanted])
        else:
            hands.append(groups + rest if index == len(counts) - 1 else [])
        groups = groups[wanted:]
    if sum(counts) > total or not all(hands):
        raise ValueError(
            f"multiprocessors is {counts}; the GPU has {total} SMs, in groups of {size}"
        )
    return hands
