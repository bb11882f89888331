"""What the runtime needs from an array framework and from a place to run kernels."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias

from rtkernels.runtime.device import Device
from rtkernels.runtime.dtypes import DType
from rtkernels.runtime.kernel import Kernel
from rtkernels.runtime.spec import Array, Spec

if TYPE_CHECKING:
    from rtkernels.runtime.op import Op
    from rtkernels.runtime.plan import Call, Step

HOST = -1
"""The device number of arrays in host memory."""

NOWHERE = -3
"""That of arrays with a shape and no memory, such as torch's meta tensors."""

DEFAULT_DEVICE = -2
"""Stands for the simulator if it is switched on, and else for the current GPU."""

# Each of the next three pairs a function with nested tuples: all that it needs of a call's sizes.
# The function itself holds none of those, so with other tuples it serves other sizes.

Runner: TypeAlias = tuple[Callable[[list[Array], list[int], Any], Any], Any]
"""Runs a planned call on arrays and their addresses, and gives the op's results."""

Launcher: TypeAlias = tuple[Callable[[Sequence[int], int, Any], None], Any]
"""Launches one kernel, given the addresses of a plan's arrays and a stream."""

Allocator: TypeAlias = tuple[Callable[..., Array], tuple[Any, ...]]
"""Gives a new, uninitialised array when called with the tuple's entries."""

Tracer: TypeAlias = Callable[[type["Op"], tuple[Any, ...]], Any]
"""Records a call in a framework's graph instead of running it."""


class Layout(NamedTuple):
    """What a framework reports of an array. `strides` count elements, and None means dense."""

    shape: Sequence[int]
    strides: Sequence[int] | None
    dtype: DType | Any
    device: int
    address: int


class NeedsTracing(Exception):  # noqa: N818 (a redirection, not an error)
    """Raised by `Framework.read` for an array that stands for data instead of holding it."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer


class Framework(abc.ABC):
    """One family of array types."""

    name: ClassVar[str]
    takes_out: ClassVar[bool] = True
    # Whether the key of an array starts with its shape and strides, and a runner can take others.
    plans_ranges: ClassVar[bool] = False
    has_byte_strides: ClassVar[bool] = False  # in that key

    def __init__(self, backend_for: Callable[[int], "Backend"]) -> None:
        self.backend_for = backend_for  # where its arrays' kernels run, by device number

    @abc.abstractmethod
    def read(self, array: Array, arrays: list[Array], addresses: list[int]) -> Hashable:
        """Append an array and its address, and give a key for its layout. This is the hot path."""

    @abc.abstractmethod
    def describe(self, array: Array) -> Layout:
        """An array's layout, for planning."""

    def describe_seed(self, array: Array) -> Layout:
        """That of an argument named `seed`, which may be the framework's own kind of key."""
        return self.describe(array)

    @abc.abstractmethod
    def bind(self, call: "Call", arrays: list[Array]) -> Runner:
        """How to run `call` on any arrays that have the same keys as these."""

    @abc.abstractmethod
    def skip(self, call: "Call", arrays: list[Array]) -> Any:
        """The results of `call` without running it; new arrays hold zeros."""

    def run_once(self, call: "Call", arrays: list[Array]) -> Any:
        """The results of `call`, from a plan that is not kept."""
        addresses: list[int] = []
        for array in arrays:
            self.read(array, [], addresses)
        run, sizes = self.bind(call, arrays)
        return run(list(arrays), addresses, sizes)

    def mixes_with(self, other: "Framework") -> bool:
        """Whether these arrays may stand in one call with the other's."""
        return False

    def rehearse(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Call a function for `precompile`, which only wants to see its ops."""
        function(*args, **kwargs)


class Backend(Protocol):
    """A GPU or the simulator."""

    device: Device

    def load(self, kernel: Kernel) -> object:
        """Compile a kernel, unless that has been done."""

    def launcher(self, step: "Step", arrays: Sequence[Spec]) -> Launcher:
        """Make a step of a plan ready to launch."""

    def map_pinned(self, address: int, span: tuple[int, int], name: str) -> int:
        """Where kernels see a host array, whose `byte_span` must be pinned."""

    def read_bytes(self, address: int, count: int, stream: int) -> bytes | None:
        """Memory as it stands after the stream's work, or None during a graph capture."""

    def copy_bytes(self, destination: int, source: int, count: int, stream: int) -> None:
        """Copy within the device, in the stream's order."""

    def is_capturing(self, stream: int) -> bool:
        """Whether the stream's work is being recorded into a graph."""

    def time_us(self, work: Callable[[], object], stream: int) -> float:
        """How long the device takes over what `work` gives to the stream. It waits for that."""
