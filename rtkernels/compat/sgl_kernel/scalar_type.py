"""The types of weight that `gptq_marlin_gemm` is told about."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ScalarType:
    """A number format by its bits. An integer has no exponent, and is stored with `bias` added."""

    exponent: int
    mantissa: int
    signed: bool
    bias: int = 0

    @property
    def size_bits(self) -> int:
        return self.exponent + self.mantissa + self.signed

    def is_signed(self) -> bool:
        return self.signed

    def is_floating_point(self) -> bool:
        return self.exponent > 0

    def is_integer(self) -> bool:
        return self.exponent == 0

    def has_bias(self) -> bool:
        return self.bias != 0

    def max(self) -> float:
        return _LARGEST_FLOATS[self] if self.exponent else 2**self.mantissa - 1 - self.bias

    def min(self) -> float:
        return -self.max() if self.exponent else -(self.signed << self.mantissa) - self.bias


class scalar_types:  # noqa: N801
    """The named types. `uint4b8` is four bits with a bias of 8."""

    int4 = ScalarType(0, 3, True)
    int8 = ScalarType(0, 7, True)
    uint4 = ScalarType(0, 4, False)
    uint8 = ScalarType(0, 8, False)
    uint2b2 = ScalarType(0, 2, False, 2)
    uint3b4 = ScalarType(0, 3, False, 4)
    uint4b8 = ScalarType(0, 4, False, 8)
    uint8b128 = ScalarType(0, 8, False, 128)
    float4_e2m1f = ScalarType(2, 1, True)
    float8_e4m3fn = ScalarType(4, 3, True)


_LARGEST_FLOATS = {scalar_types.float4_e2m1f: 6.0, scalar_types.float8_e4m3fn: 448.0}
