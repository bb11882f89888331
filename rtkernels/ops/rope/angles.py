"""The arguments that say how far each pair of channels turns (rope/rotation.cuh)."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rtkernels.ops.common.tiling import vector_size
from rtkernels.runtime import FLOATS, INDICES, DType, Spec

MAX_AXES = 4
MAX_VECTOR = 4  # 8 was up to 7% slower from 1 to 16,384 tokens on an H200


class Angles(NamedTuple):
    positions: Spec
    cos_sin: Spec | None
    inv_freq: Spec | None
    magnitude: float
    interleaved: bool
    table_offsets: Spec | None
    sections: tuple[int, ...] | None
    interleaved_sections: bool

    @classmethod
    def of(cls, op: object) -> "Angles":
        """From an op's fields of the same names."""
        return cls(*[getattr(op, name) for name in cls._fields])

    def check(self, tokens: int, head_dim: int) -> None:
        source, rotary_dim = self._table_or_frequencies()
        if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
            raise ValueError(
                f"{source.name} has shape {list(source.shape)}, so it rotates {rotary_dim}"
                f" channels; expected an even number from 2 to the head size, {head_dim}"
            )
        self._check_sections(rotary_dim // 2)
        axes = () if self.sections is None else (len(self.sections),)
        self.positions.require(INDICES, (*axes, tokens))
        if self.table_offsets is not None:
            self.table_offsets.require(INDICES, (tokens,))

    def _table_or_frequencies(self) -> tuple[Spec, int]:
        """The table or the frequencies, and how many channels they rotate."""
        if self.cos_sin is not None and self.inv_freq is None:
            self.cos_sin.require(FLOATS, ("positions", "rotary_dim"))
            return self.cos_sin, self.cos_sin.shape[1]
        if self.inv_freq is not None and self.cos_sin is None:
            self.inv_freq.require((DType.float32, DType.float64), ("rotary_dim / 2",))
            return self.inv_freq, 2 * self.inv_freq.shape[0]
        given = "neither" if self.cos_sin is None else "both"
        raise ValueError(f"rope takes exactly one of cos_sin and inv_freq; got {given}")

    def _check_sections(self, pairs: int) -> None:
        sections = self.sections
        if sections is None:
            if self.interleaved_sections:
                raise ValueError("interleaved_sections is True, but sections is None")
        elif not 0 < len(sections) <= MAX_AXES or min(sections) < 0 or sum(sections) != pairs:
            raise ValueError(
                f"sections is {sections}; expected 1 to {MAX_AXES} counts that are not negative"
                f" and add up to rotary_dim / 2, {pairs}"
            )

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        if self.cos_sin is not None and self.table_offsets is None:
            yield self.positions, None, self.cos_sin.shape[0] - 1

    @property
    def pairs(self) -> int:
        return self._table_or_frequencies()[1] // 2

    def vector_size(self, heads: Spec, *others: Spec | None) -> int:
        run = math.gcd(self.pairs, heads.shape[-1], MAX_VECTOR)
        return vector_size(run, heads, *others, self._table_or_frequencies()[0])

    def constants(self) -> dict[str, Any]:
        sections = self.sections or (self.pairs,)
        later = (*sections, *[0] * MAX_AXES)[1:MAX_AXES]
        return dict(
            {f"SECTION_{axis}": pairs for axis, pairs in enumerate(later, start=1)},
            Angle=self._table_or_frequencies()[0].dtype,
            HAS_TABLE=self.cos_sin is not None,
            HAS_TABLE_OFFSETS=self.table_offsets is not None,
            INTERLEAVED=self.interleaved,
            ROTARY_DIM=2 * self.pairs,
            AXES=len(sections),
            INTERLEAVED_SECTIONS=self.interleaved_sections,
        )

    def params(self) -> dict[str, Any]:
        source, axes = self._table_or_frequencies()[0], [self.positions]
        if self.sections is not None:
            axes = [self.positions.select(axis) for axis in range(len(self.sections))]
        return dict(
            source=source,
            positions=[*axes, *[None] * MAX_AXES][:MAX_AXES],
            table_offsets=self.table_offsets,
            table_rows=source.shape[0],
            magnitude=self.magnitude,
        )
