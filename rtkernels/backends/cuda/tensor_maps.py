"""Has the driver encode the descriptors that TMA copies go by."""

import ctypes
import functools
from array import array
from typing import Any

from rtkernels.backends.cuda.libraries import bare_driver, checked, driver
from rtkernels.runtime.dtypes import HALVES, DType
from rtkernels.runtime.kernel import BoxLayout
from rtkernels.runtime.params_layout import TENSOR_MAP_BYTES, WORD_BYTES

TENSOR_MAP_WORDS = TENSOR_MAP_BYTES // WORD_BYTES
MAX_RANK = 5

_UNIT_STEPS = array("I", [1] * MAX_RANK).tobytes()
_ROOM_TO_ALIGN = bytes(2 * TENSOR_MAP_BYTES)


@functools.cache
def _encoder(dtype: DType, swizzle_bytes: int) -> tuple[Any, int, tuple[int, ...]]:
    """The driver's function, and its enums for the element and for the rest."""
    # Copies only move bits, but a store that adds must know their type.
    element = dtype.upper() if dtype in HALVES else f"UINT{8 * dtype.itemsize}"
    swizzle = f"{swizzle_bytes}B" if swizzle_bytes else "NONE"
    modes = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    data_type = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")
    function = bare_driver().cuTensorMapEncodeTiled
    return function, int(data_type), tuple(map(int, modes))


@functools.lru_cache(maxsize=4096)
def encode_tensor_map(layout: BoxLayout, address: int) -> "array[int]":
    dtype, shape, stride_bytes, box, swizzle_bytes = layout
    encode, data_type, modes = _encoder(dtype, swizzle_bytes)
    words = array("Q", _ROOM_TO_ALIGN)
    start = words.buffer_info()[0]
    padding = -start % TENSOR_MAP_BYTES
    status = encode(
        ctypes.c_void_p(start + padding),
        data_type,
        len(shape),
        ctypes.c_void_p(address),
        array("Q", shape).tobytes(),
        array("Q", stride_bytes or (0,)).tobytes(),
        array("I", box).tobytes(),
        _UNIT_STEPS,
        *modes,
    )
    if status:
        checked((driver.CUresult(status),))
    first = padding // WORD_BYTES
    return words[first : first + TENSOR_MAP_WORDS]
