"""Compiles kernels through CuPy and launches them through the driver."""

import array
import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rtkernels.backends.cuda.libraries import bare_driver, checked, cupy, driver, is_capturing
from rtkernels.backends.cuda.nvrtc import compiler_input
from rtkernels.backends.cuda.raw_module import compile_module
from rtkernels.backends.cuda.tensor_maps import TENSOR_MAP_WORDS, encode_tensor_map
from rtkernels.backends.kernel_cache import KernelCache
from rtkernels.runtime import source
from rtkernels.runtime.device import Device, Feature, as_requested
from rtkernels.runtime.errors import CompileError, DeviceError
from rtkernels.runtime.interfaces import Launcher
from rtkernels.runtime.kernel import Kernel, Launch
from rtkernels.runtime.params import copy_arrays
from rtkernels.runtime.plan import Step
from rtkernels.runtime.spec import Spec

MIN_CAPABILITY = 80
MAX_PORTABLE_CLUSTER = 8

_Attribute = driver.CUdevice_attribute
_FunctionAttribute = driver.CUfunction_attribute
_LaunchAttribute = driver.CUlaunchAttributeID


class _Function(NamedTuple):
    owner: Any  # the CuPy kernel, which keeps the module loaded
    handle: Any
    shared_bytes: int
    is_dependent: bool


class _LaunchBuffers:
    """What cuLaunchKernelEx reads, built once and then only patched."""

    __slots__ = ("_params", "arguments", "config", "sizes", "stream", "words")

    def __init__(self, launch: Launch, function: _Function, words: "array.array[int]") -> None:
        self.stream = 0
        self.sizes: object = None
        self.config = _launch_config(launch, function)
        self.words = words
        self._params = ctypes.c_void_p(words.buffer_info()[0])
        addresses = self.config.getPtr(), int(function.handle), ctypes.addressof(self._params)
        self.arguments = *map(ctypes.c_void_p.from_param, addresses), None


class Gpu:
    """One card, through its primary context, which CuPy, torch and JAX all use."""

    def __init__(self, ordinal: int) -> None:
        checked(driver.cuInit(0))
        self.ordinal = ordinal
        self.handle = handle = checked(driver.cuDeviceGet(ordinal))
        self._card = card = _query(handle)
        if card.capability < MIN_CAPABILITY:
            raise DeviceError(f"{card.name} is {card.target}; the kernels need sm_80")
        self.device = as_requested(card)
        self._context = checked(driver.cuDevicePrimaryCtxRetain(handle))
        self._functions = KernelCache(self.device.target, self._build)

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def release(self, free: Callable[[Any], Any], resource: Any) -> None:
        """Call a driver function that frees something, once no kernel can be using it."""
        with self.as_current():
            driver.cuCtxSynchronize()
            free(resource)

    def load(self, kernel: Kernel) -> _Function:
        return self._functions(kernel)

    def _build(self, kernel: Kernel) -> _Function:
        facts = source.read(kernel)
        with self.as_current():
            module = compile_module(*compiler_input(kernel, self.device, self._card))
            try:
                entry = module.get_function(kernel.name)
            except cupy.cuda.driver.CUDADriverError as error:
                message = f'{kernel.file} must define an extern "C" kernel named {kernel.name}'
                raise CompileError(message) from error
            handle = driver.CUfunction(entry.kernel.ptr)
            shared_bytes = self._reserve_shared(kernel, module, handle) if facts.uses_shared else 0
        can_overlap = Feature.dependent_launch in self.device.features  # PDL
        return _Function(entry, handle, shared_bytes, facts.waits_for_prior_kernel and can_overlap)

    def _reserve_shared(self, kernel: Kernel, module: Any, handle: Any) -> int:
        units: int = module.get_function(source.SHARED_PROBE).max_threads_per_block
        shared_bytes = units * source.SHARED_UNIT_BYTES
        if shared_bytes > self.device.shared_bytes:
            raise DeviceError(
                f"{kernel} needs {shared_bytes} bytes of shared memory;"
                f" {self.device.name} has {self.device.shared_bytes}"
            )
        limit = _FunctionAttribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(handle, limit, shared_bytes))
        return shared_bytes

    def launcher(self, step: Step, arrays: Sequence[Spec]) -> Launcher:
        function = self.load(step.launch.kernel)
        if step.launch.cluster > MAX_PORTABLE_CLUSTER:
            allow = _FunctionAttribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            with self.as_current():
                checked(driver.cuFuncSetAttribute(function.handle, allow, 1))
        idle: list[_LaunchBuffers] = []  # a thread takes one for the time of its launch
        context, current_context = int(self._context), cupy.cuda.driver.ctxGetCurrent
        launch_kernel, params = bare_driver().cuLaunchKernelEx, step.params

        def launch(addresses: Sequence[int], stream: int, sizes: Any) -> None:
            if current_context() != context:
                with self.as_current():
                    return launch(addresses, stream, sizes)
            grid, (pieces, pointers, tensor_maps, copies) = sizes
            try:
                buffers = idle.pop()
            except IndexError:
                buffers = _LaunchBuffers(step.launch, function, params.new_words(pieces))
            words = buffers.words
            if buffers.stream != stream:
                buffers.stream = buffers.config.hStream = stream
            if buffers.sizes is not sizes:
                buffers.sizes, config = sizes, buffers.config
                config.gridDimX, config.gridDimY, config.gridDimZ = grid
                params.refill(words, 0, *pieces)
            for word, slot, offset in pointers:
                words[word] = addresses[slot] + offset
            if copies:
                copy_arrays(words, copies, addresses)
            for word, layout in tensor_maps:  # whose first word holds their array's address so far
                words[word : word + TENSOR_MAP_WORDS] = encode_tensor_map(layout, words[word])
            status = launch_kernel(*buffers.arguments)
            idle.append(buffers)
            if status:
                checked((driver.CUresult(status),))

        return launch, (step.launch.grid, params.contents)

    def map_pinned(self, address: int, span: tuple[int, int], name: str) -> int:
        with self.as_current():
            first, last = (
                driver.cuMemHostGetDevicePointer(address + offset, 0)
                for offset in (span[0], span[1] - 1)
            )
        if first[0] or last[0]:
            raise ValueError(
                f"{name} is in host memory that is not pinned; expected an array on the GPU, from"
                " rk.serving.pinned_empty, or from torch with pin_memory=True"
            )
        return int(first[1]) - span[0]

    def read_bytes(self, address: int, count: int, stream: int) -> bytes | None:
        with self.as_current():
            if is_capturing(stream):
                return None
            copy = ctypes.create_string_buffer(count)
            checked(driver.cuMemcpyDtoHAsync(ctypes.addressof(copy), address, count, stream))
            checked(driver.cuStreamSynchronize(stream))
        return copy.raw

    def copy_bytes(self, destination: int, source: int, count: int, stream: int) -> None:
        with self.as_current():
            checked(driver.cuMemcpyDtoDAsync(destination, source, count, stream))

    def is_capturing(self, stream: int) -> bool:
        with self.as_current():
            return is_capturing(stream)

    def time_us(self, work: Callable[[], object], stream: int) -> float:
        with self.as_current(), contextlib.ExitStack() as cleanup:
            start, end = (checked(driver.cuEventCreate(0)) for _ in range(2))
            for event in (start, end):
                cleanup.callback(driver.cuEventDestroy, event)
            checked(driver.cuEventRecord(start, stream))
            work()
            checked(driver.cuEventRecord(end, stream))
            checked(driver.cuEventSynchronize(end))
            return 1000 * float(checked(driver.cuEventElapsedTime(start, end)))


@functools.cache
def numbered(ordinal: int) -> Gpu:
    return Gpu(ordinal)


def current() -> Gpu:
    return numbered(current_number())


def current_number() -> int:
    try:
        return int(cupy.cuda.runtime.getDevice())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise DeviceError(f"there is no usable GPU ({error}); try `rtkernels doctor`") from None


def _query(handle: Any) -> Device:
    def attribute(name: str) -> int:
        which = getattr(_Attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(which, handle)))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    return Device(
        name=checked(driver.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(),
        capability=capability,
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        hopper=capability == 90,
    )


def _launch_config(launch: Launch, function: _Function) -> Any:
    config = driver.CUlaunchConfig()
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.kernel.constants["THREADS"], 1, 1
    config.sharedMemBytes = function.shared_bytes
    attributes = _launch_attributes(function.is_dependent, launch.cluster)
    if attributes:
        config.attrs = attributes
        config.numAttrs = len(attributes)
    return config


@functools.cache
def _launch_attributes(is_dependent: bool, cluster: int) -> list[Any]:
    attributes = []
    if is_dependent:
        overlap = driver.CUlaunchAttribute()
        overlap.id = _LaunchAttribute.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes.append(overlap)
    if cluster > 1:
        shape = driver.CUlaunchAttribute()
        shape.id = _LaunchAttribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = shape.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        attributes.append(shape)
    return attributes
