"""Element types, under the names that NumPy, CuPy, torch and JAX share."""

import enum
import functools
from typing import Self


class DType(enum.StrEnum):
    """An element type. It equals its name, so `x.dtype == "float16"` works."""

    itemsize: int
    cuda_name: str

    def __new__(cls, name: str, itemsize: int = 0, cuda_name: str = "") -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.itemsize = itemsize
        member.cuda_name = cuda_name or name
        return member

    bool = "bool", 1
    int8 = "int8", 1, "int8_t"
    uint8 = "uint8", 1, "uint8_t"
    int16 = "int16", 2, "int16_t"
    uint16 = "uint16", 2, "uint16_t"
    int32 = "int32", 4, "int32_t"
    uint32 = "uint32", 4, "uint32_t"
    int64 = "int64", 8, "int64_t"
    uint64 = "uint64", 8, "uint64_t"
    float4_e2m1fn_x2 = "float4_e2m1fn_x2", 1, "uint8_t"  # torch's: two codes to a byte
    float8_e4m3fn = "float8_e4m3fn", 1
    float8_e5m2 = "float8_e5m2", 1
    float8_e8m0fnu = "float8_e8m0fnu", 1
    float16 = "float16", 2
    bfloat16 = "bfloat16", 2
    float32 = "float32", 4, "float"
    float64 = "float64", 8, "double"

    @classmethod
    def _missing_(cls, value: object) -> "DType | None":
        """Accept any framework's dtype object or scalar class."""
        name = getattr(value, "__name__", None) or str(value)
        return cls.__members__.get(name.rpartition(".")[2])


as_dtype = functools.cache(DType)  # an enum's own lookup is slow

HALVES = (DType.float16, DType.bfloat16)
FLOATS = (*HALVES, DType.float32)
ALL_FLOATS = (*FLOATS, DType.float64)  # what `Floats` takes, in the order of common/arrays.cuh
INDICES = (DType.int32, DType.int64)
