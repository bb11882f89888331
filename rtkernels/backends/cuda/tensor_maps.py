"""Has the driver encode the descriptors that TMA copies go by."""

import ctypes
import functools
import struct
import threading
from array import array

from rtkernels.backends.cuda.libraries import bare_driver, checked, driver
from rtkernels.runtime.dtypes import HALVES, DType
from rtkernels.runtime.kernel import BoxLayout
from rtkernels.runtime.params_layout import TENSOR_MAP_BYTES, WORD_BYTES

TENSOR_MAP_WORDS = TENSOR_MAP_BYTES // WORD_BYTES
MAX_RANK = 5

_UNIT_STEPS = array("I", [1] * MAX_RANK).tobytes()


class _Encoder:
    """The driver's arguments for one kind of box, converted once and then only patched."""

    def __init__(self, dtype: DType, box: tuple[int, ...], swizzle_bytes: int) -> None:
        rank, pointer = len(box), ctypes.c_void_p.from_param
        self._lock = threading.Lock()
        self._words = array("Q", bytes(2 * TENSOR_MAP_BYTES))  # with room to align
        start = self._words.buffer_info()[0]
        padding = -start % TENSOR_MAP_BYTES
        self._result = slice(padding // WORD_BYTES, padding // WORD_BYTES + TENSOR_MAP_WORDS)
        self._address = ctypes.c_void_p()
        self._sizes = array("Q", [0] * 2 * rank)  # the shape, then the strides
        self._put_sizes = struct.Struct(f"{2 * rank - 1}Q").pack_into
        sizes = self._sizes.buffer_info()[0]
        data_type, *modes = _enums(dtype, swizzle_bytes)
        self._encode = functools.partial(
            bare_driver().cuTensorMapEncodeTiled,
            *(pointer(start + padding), data_type, rank, self._address),
            *(pointer(sizes), pointer(sizes + rank * WORD_BYTES)),
            *(array("I", box).tobytes(), _UNIT_STEPS, *modes),
        )

    def encode(self, address: int, sizes: tuple[int, ...]) -> "array[int]":
        with self._lock:
            self._address.value = address
            self._put_sizes(self._sizes, 0, *sizes)
            if status := self._encode():
                checked((driver.CUresult(status),))
            return self._words[self._result]


def _enums(dtype: DType, swizzle_bytes: int) -> list[int]:
    # Copies only move bits, but a store that adds must know their type.
    element = dtype.upper() if dtype in HALVES else f"UINT{8 * dtype.itemsize}"
    swizzle = f"{swizzle_bytes}B" if swizzle_bytes else "NONE"
    members = (
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return [int(member) for member in members]


_encoder = functools.cache(_Encoder)


@functools.lru_cache(maxsize=4096)
def encode_tensor_map(layout: BoxLayout, address: int) -> "array[int]":
    dtype, shape, stride_bytes, box, swizzle_bytes = layout
    return _encoder(dtype, box, swizzle_bytes).encode(address, shape + stride_bytes)
