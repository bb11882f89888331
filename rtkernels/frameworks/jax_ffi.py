"""XLA's foreign function interface, in ctypes: a Python function as a named custom call.

Each structure is that of `xla/ffi/api/c_api.h` in jaxlib, up to the last field that is used here.
"""

import ctypes
import functools
import traceback
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

from rtkernels.runtime.interfaces import HOST

Target = Callable[[bytes, list[int], int, int], None]
"""Takes the call's one attribute, the addresses of its operands and then of its results, the
device's number and the stream."""

API_MAJOR = 0
METADATA_EXTENSION = 1
COMMAND_BUFFER_COMPATIBLE = 1
INTERNAL_ERROR = 13


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _extensible(**fields: Any) -> Any:
    return _structure(struct_size=c_size_t, extension_start=c_void_p, **fields)


_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)  # from its arguments, to an error or null

ByteSpan = _structure(ptr=c_void_p, len=c_size_t)
Buffer = _extensible(dtype=c_int, data=c_size_t)
Args = _extensible(size=c_int64, types=c_void_p, args=POINTER(POINTER(Buffer)))
Rets = _extensible(size=c_int64, types=c_void_p, rets=POINTER(POINTER(Buffer)))
Attrs = _extensible(size=c_int64, types=c_void_p, names=c_void_p, attrs=POINTER(POINTER(ByteSpan)))
ApiVersion = _extensible(major_version=c_int, minor_version=c_int)
Api = _extensible(
    api_version=ApiVersion,
    internal_api=c_void_p,
    XLA_FFI_Error_Create=_Function,
    _errors_and_handlers=c_void_p * 3,
    XLA_FFI_Stream_Get=_Function,
    _state_memory_and_threads=c_void_p * 12,
    XLA_FFI_DeviceOrdinal_Get=_Function,
)
CallFrame = _extensible(
    api=POINTER(Api), ctx=c_void_p, stage=c_int, args=Args, rets=Rets, attrs=Attrs
)
ExtensionBase = _structure(struct_size=c_size_t, type=c_int, next=c_void_p)
Metadata = _structure(struct_size=c_size_t, api_version=ApiVersion, traits=c_uint32)
MetadataExtension = _structure(extension_base=ExtensionBase, metadata=POINTER(Metadata))
ErrorCreateArgs = _extensible(message=c_char_p, errc=c_int)
StreamGetArgs = _extensible(ctx=c_void_p, stream=c_size_t)
DeviceOrdinalGetArgs = _extensible(ctx=c_void_p, device_ordinal=c_int32)

_handlers: list[Any] = []  # XLA holds only their addresses


def register(name: str, target: Target, *, is_replayable: bool) -> None:
    """For both platforms, neither of which starts for it.

    A replayable target does nothing but enqueue work that its arguments determine. XLA then records
    that work in a command buffer, and calls the target again only if an address changes.
    """
    import jax  # here, since importing it is what calls this

    for platform, is_gpu in [("cpu", False), ("CUDA", True)]:
        traits = COMMAND_BUFFER_COMPATIBLE if is_gpu and is_replayable else 0
        _handlers.append(_Function(functools.partial(handle, target, is_gpu, traits)))
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_handlers[-1]), platform=platform)


def handle(target: Target, is_gpu: bool, traits: int, frame_address: int) -> int | None:
    """XLA's handler. It gives an error or None, since ctypes would only print an exception."""
    frame = CallFrame.from_address(frame_address)
    api = frame.api.contents
    if frame.extension_start:
        extension = MetadataExtension.from_address(frame.extension_start)
        if extension.extension_base.type == METADATA_EXTENSION:
            metadata = extension.metadata.contents
            metadata.api_version.major_version = API_MAJOR
            metadata.api_version.minor_version = api.api_version.minor_version  # it only adds
            metadata.traits = traits
            return None
    device, stream = HOST, 0
    if is_gpu:
        ordinal = DeviceOrdinalGetArgs(ctypes.sizeof(DeviceOrdinalGetArgs), None, frame.ctx)
        queue = StreamGetArgs(ctypes.sizeof(StreamGetArgs), None, frame.ctx)
        failure = api.XLA_FFI_DeviceOrdinal_Get(ctypes.addressof(ordinal))
        if failure := failure or api.XLA_FFI_Stream_Get(ctypes.addressof(queue)):
            return failure
        device, stream = ordinal.device_ordinal, queue.stream
    try:
        text = frame.attrs.attrs[0].contents
        buffers = frame.args.args[: frame.args.size] + frame.rets.rets[: frame.rets.size]
        addresses = [buffer.contents.data for buffer in buffers]
        target(ctypes.string_at(text.ptr, text.len), addresses, device, stream)
    except BaseException as error:
        message = "".join(traceback.format_exception_only(error)).encode()
        arguments = ErrorCreateArgs(ctypes.sizeof(ErrorCreateArgs), None, message, INTERNAL_ERROR)
        return api.XLA_FFI_Error_Create(ctypes.addressof(arguments))
    return None
