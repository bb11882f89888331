"""Constants and converted weights, which are made once and kept for as long as they are true.

A tensor's version counter misses writes through `.data` and under `inference_mode`. So each
source's storage is marked copy-on-write instead, with no second owner: torch then takes the mark
off, without a copy, whenever anything asks for the address to write to.

Nothing is kept that is made under a tracer or in a graph capture; there it is part of the graph.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

import rtkernels as rk

Function = TypeVar("Function", bound=Callable[..., Any])

SPARE_SHARE = 8  # copies that only gain speed may take one part in so many of a GPU's memory


def kept(make: Function) -> Function:
    """Remember what a function gives for its positional arguments, until one of them is written.

    They are tensors, `Quantized`s and hashable values. The result holds tensors, which callers may
    only read. It goes when the memory of any argument does.
    """
    return _keeper(make, is_spare=False)


def kept_if_room(make: Function) -> Function:
    """As `kept`, for a copy that the caller can do without. It gives None for one not kept."""
    return _keeper(make, is_spare=True)


def distrust_all() -> None:
    for watch in list(_watches.values()):
        watch.writes += 1


def is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


class _Watch:
    """Counts the times that a storage was found written, and lists what was made from it."""

    def __init__(self) -> None:
        self.writes = 0
        self.keys: set[Hashable] = set()

    @staticmethod
    def of(tensor: Tensor) -> "_Watch":
        storage = tensor.untyped_storage()
        if (watch := _watches.get(id(storage))) is None:
            watch = _watches[id(storage)] = _Watch()
            weakref.finalize(storage, _forget, id(storage)).atexit = False
        return watch


@dataclasses.dataclass
class _Entry:
    value: Any
    spare_bytes: int
    writes: list[int] = dataclasses.field(default_factory=list)
    made: torch.cuda.Event | None = None  # until it is known to have passed


class _Call:
    def __init__(self, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.make, self.arguments = make, arguments
        self.sources: list[tuple[Tensor, _Watch]] = []
        self.key = make, *map(self._describe, arguments)

    def _describe(self, x: Any) -> Hashable:
        if isinstance(x, rk.Quantized):
            return type(x), *map(self._describe, vars(x).values())
        if not isinstance(x, Tensor):
            return cast(Hashable, x)
        self.sources.append((x, watch := _Watch.of(x)))
        return watch, x.storage_offset(), x.shape, x.stride(), x.dtype

    def count_writes(self) -> list[int]:
        for tensor, watch in self.sources:
            watch.writes += not torch._C._is_cow_tensor(tensor)
        return [watch.writes for _, watch in self.sources]

    def mark_sources(self) -> bool:
        try:
            for tensor, _ in self.sources:
                torch._lazy_clone(tensor)
        except RuntimeError:  # memory that torch did not allocate
            return False
        return True

    def renew(self, is_spare: bool = False) -> Any:
        """An entry's tensors stay where they are, since graphs may point at them."""
        with _lock, torch.inference_mode(False), torch.no_grad():
            writes, value = self.count_writes(), self.make(*self.arguments)
            if entry := _entries.get(self.key):
                for old, new in zip(_tensors(entry.value), _tensors(value), strict=True):
                    old.copy_(new)
            else:
                entry = _Entry(self._own(value), is_spare * sum(x.nbytes for x in _tensors(value)))
            if self.mark_sources():
                _entries[self.key], entry.writes = entry, writes
                for _, watch in self.sources:
                    watch.keys.add(self.key)
            if (device := next(_tensors(value)).device).type == "cuda":
                entry.made = torch.cuda.current_stream(device).record_event()
            return entry.value

    def _own(self, x: Any) -> Any:
        """With copies for the views of sources, which would keep those alive."""
        if isinstance(x, rk.Quantized):
            return dataclasses.replace(x, **{name: self._own(y) for name, y in vars(x).items()})
        is_view = isinstance(x, Tensor) and any(
            x.untyped_storage() is source.untyped_storage() for source, _ in self.sources
        )
        return x.clone() if is_view else x

    def has_room(self) -> bool:
        tensor, watch = self.sources[0]
        if watch not in _can_be_marked:
            self.count_writes()
            _can_be_marked[watch] = self.mark_sources()
        wanted = sum(entry.spare_bytes for entry in list(_entries.values())) + tensor.nbytes
        return _can_be_marked[watch] and wanted <= _memory_bytes(tensor.device) // SPARE_SHARE


_lock = threading.RLock()
_watches: dict[int, _Watch] = {}
_entries: dict[Hashable, _Entry] = {}
_can_be_marked: weakref.WeakKeyDictionary[_Watch, bool] = weakref.WeakKeyDictionary()
_being_captured: dict[Hashable, _Call] = {}


def _keeper(make: Function, is_spare: bool) -> Function:
    @functools.wraps(make)
    def look_up(*arguments: Any) -> Any:
        if is_tracing():
            return None if is_spare else make(*arguments)
        call = _Call(make, arguments)
        entry, is_capturing = _entries.get(call.key), _is_capturing()
        if entry is None or entry.writes != call.count_writes():
            if is_spare and (is_capturing or not (entry or call.has_room())):
                return None
            return make(*arguments) if is_capturing else call.renew(is_spare)
        if is_capturing:
            _renew_before_replays(call)
        elif made := entry.made:
            made.wait()  # it may have been made on another stream
            entry.made = None if made.query() else made
        return entry.value

    return cast(Function, look_up)


def _forget(storage_id: int) -> None:
    for key in _watches.pop(storage_id).keys:
        _entries.pop(key, None)


def _tensors(x: Any) -> Iterator[Tensor]:
    parts = vars(x).values() if isinstance(x, rk.Quantized) else [x]
    return (part for part in parts if isinstance(part, Tensor))


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def _memory_bytes(device: torch.device) -> int:
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).total_memory if is_gpu else 2**33


def _renew_before_replays(call: _Call) -> None:
    if call.sources:
        _extend_graphs()
        _being_captured[call.key] = call


@functools.cache
def _extend_graphs() -> None:
    """A replay runs none of our code, and torch has no hook for it: so wrap two of its methods."""
    graphs: Any = torch.cuda.CUDAGraph
    capture_end, replay = graphs.capture_end, graphs.replay

    def end_with_calls(graph: Any) -> None:
        graph._rtkernels_calls = list(_being_captured.values())
        _being_captured.clear()
        capture_end(graph)

    def renew_and_replay(graph: Any) -> None:
        for call in getattr(graph, "_rtkernels_calls", ()):
            if _entries[call.key].writes != call.count_writes():
                call.renew()
        replay(graph)

    graphs.capture_end, graphs.replay = end_with_calls, renew_and_replay
