"""The types of weight that `gptq_marlin_gemm` is told about."""

import dataclasses
import enum

ID_FIELDS = (0, 8), (8, 8), (16, 1), (17, 32), (49, 1), (50, 8)  # first bit, and bits

NanRepr = enum.IntEnum("NanRepr", "NONE IEEE_754 EXTD_RANGE_MAX_MIN", start=0)


@dataclasses.dataclass(frozen=True)
class ScalarType:
    """A number format by its bits. An integer has no exponent, and is stored with `bias` added."""

    exponent: int
    mantissa: int
    signed: bool
    bias: int = 0
    _finite_values_only: bool = False
    nan_repr: NanRepr = NanRepr.IEEE_754

    @property
    def id(self) -> int:
        """The fields side by side, as `torch.ops` takes a type."""
        fields = zip(dataclasses.astuple(self), ID_FIELDS, strict=True)
        return sum((value & (1 << bits) - 1) << shift for value, (shift, bits) in fields)

    @classmethod
    def from_id(cls, scalar_type_id: int) -> "ScalarType":
        exponent, mantissa, signed, bias, is_finite, nans = (
            scalar_type_id >> shift & (1 << bits) - 1 for shift, bits in ID_FIELDS
        )
        return cls(exponent, mantissa, bool(signed), bias, bool(is_finite), NanRepr(nans))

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
        if self.is_integer():
            return 2**self.mantissa - 1 - self.bias
        power = 2 ** (self.exponent - 1) - (self.nan_repr == NanRepr.IEEE_754)
        spare_codes = 1 + (self.nan_repr == NanRepr.EXTD_RANGE_MAX_MIN)
        return (2 - spare_codes / 2**self.mantissa) * 2**power

    def min(self) -> float:
        return -self.max() if self.exponent else -(self.signed << self.mantissa) - self.bias

    def __str__(self) -> str:
        if self.is_integer():
            return f"{'int' if self.signed else 'uint'}{self.size_bits}" + f"b{self.bias}" * (
                self.bias != 0
            )
        suffix = "f" * self._finite_values_only + "n" * (
            self.nan_repr == NanRepr.EXTD_RANGE_MAX_MIN
        )
        return f"float{self.size_bits}_e{self.exponent}m{self.mantissa}{suffix}"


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
    float4_e2m1f = ScalarType(2, 1, True, 0, True, NanRepr.NONE)
    float6_e3m2f = ScalarType(3, 2, True, 0, True, NanRepr.NONE)
    float8_e4m3fn = ScalarType(4, 3, True, 0, True, NanRepr.EXTD_RANGE_MAX_MIN)
    float8_e5m2 = ScalarType(5, 2, True)
    float16 = float16_e5m10 = ScalarType(5, 10, True)
    bfloat16 = float16_e8m7 = ScalarType(8, 7, True)
