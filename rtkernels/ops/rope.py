"""Rotary position embedding."""

import math
from collections.abc import Iterator

from rtkernels.ops.tiling import ceil_div, vector_size
from rtkernels.runtime import FLOATS, INDICES, Array, Device, DType, Kernel, Launch, Op, Spec

THREADS = 128
MAX_VECTOR = 4  # 8 was up to 7% slower from 1 to 16,384 tokens on an H200


def rope(
    q: Array,
    k: Array | None,
    positions: Array,
    *,
    cos_sin: Array | None = None,
    inv_freq: Array | None = None,
    magnitude: float = 1.0,
    interleaved: bool = False,
    out: tuple[Array, Array | None] | None = None,
) -> tuple[Array, Array | None]:
    """Rotate the first `rotary_dim` channels of each head, in pairs, by the token's position.

    Give exactly one of `cos_sin` and `inv_freq`; its width sets `rotary_dim`.

    Args:
        q: `[tokens, heads, head_dim]`; float16, bfloat16 or float32.
        k: `[tokens, kv_heads, head_dim]` in the same dtype, or None.
        positions: `[tokens]`, int32 or int64.
        cos_sin: `[positions, rotary_dim]`, cosines then sines, in any of those float dtypes. A
            token whose position is negative, or past the table's end, is not rotated.
        inv_freq: `[rotary_dim / 2]`, float32 or float64: radians per position, as from
            `rope_frequencies`. Angles are reduced in float64, so far positions lose nothing.
        magnitude: Multiplies the rotated channels; see `rope_magnitude`.
        interleaved: Pair neighbouring channels (GPT-J), not `i` and `i + rotary_dim / 2` (Llama).
        out: Where to write the two results; `(q, k)` works in place.

    Returns:
        The rotated `q` and `k`.

    Example:
        >>> q, quarter_turn = xp.asarray([[[1.0, 2.0]]], "float32"), xp.asarray([xp.pi / 2])
        >>> q, _ = rk.rope(q, None, xp.asarray([1]), inv_freq=quarter_turn)
        >>> q.round(3)
        array([[[-2.,  1.]]], dtype=float32)
    """
    return Rope.call(q, k, positions, cos_sin, inv_freq, magnitude, interleaved, out)


class Rope(Op):
    q: Spec
    k: Spec | None
    positions: Spec
    cos_sin: Spec | None
    inv_freq: Spec | None
    magnitude: float
    interleaved: bool
    out: tuple[Spec, Spec | None] | None

    in_place = {"out[0]": "q", "out[1]": "k"}

    def check(self) -> tuple[Spec, Spec | None]:
        q, k = self.q, self.k
        tokens, _, head_dim = q.require(FLOATS, ("tokens", "heads", "head_dim")).shape
        self.positions.require(INDICES, (tokens,))
        angles, rotary_dim = self._angles()
        if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
            raise ValueError(
                f"{angles.name} has shape {list(angles.shape)}, so it rotates {rotary_dim}"
                f" channels; expected an even number from 2 to the head size, {head_dim}"
            )
        q_out, k_out = self.out or (None, None)
        if k is not None:
            k.require(q.dtype, (tokens, "kv_heads", head_dim))
        elif k_out is not None:
            raise ValueError("out[1] is an array, but k is None")
        return Spec.result(q.shape, q.dtype, q_out), k and Spec.result(k.shape, k.dtype, k_out)

    def _angles(self) -> tuple[Spec, int]:
        """The table or the frequencies, and how many channels they rotate."""
        if self.cos_sin is not None and self.inv_freq is None:
            self.cos_sin.require(FLOATS, ("positions", "rotary_dim"))
            return self.cos_sin, self.cos_sin.shape[1]
        if self.inv_freq is not None and self.cos_sin is None:
            self.inv_freq.require((DType.float32, DType.float64), ("rotary_dim / 2",))
            return self.inv_freq, 2 * self.inv_freq.shape[0]
        given = "neither" if self.cos_sin is None else "both"
        raise ValueError(f"rope takes exactly one of cos_sin and inv_freq; got {given}")

    def index_ranges(self) -> Iterator[tuple[Spec, None, int]]:
        if self.cos_sin is not None:
            yield self.positions, None, self.cos_sin.shape[0] - 1

    def plan(self, results: tuple[Spec, Spec | None], device: Device) -> Iterator[Launch]:
        tokens, q_heads, head_dim = self.q.shape
        k_heads = self.k.shape[1] if self.k else 0
        angles, rotary_dim = self._angles()
        run = math.gcd(rotary_dim // 2, head_dim, MAX_VECTOR)
        vector = vector_size(run, self.q, self.k, *results, angles)
        thread_heads = choose_thread_heads(tokens, q_heads + k_heads)
        kernel = Kernel(
            "rope/rope.cu",
            THREADS=THREADS,
            T=self.q.dtype,
            Angle=angles.dtype,
            HAS_TABLE=self.cos_sin is not None,
            INTERLEAVED=self.interleaved,
            HEAD_DIM=head_dim,
            ROTARY_DIM=rotary_dim,
            Q_HEADS=q_heads,
            K_HEADS=k_heads,
            VECTOR=vector,
            THREAD_HEADS=thread_heads,
        )
        params = dict(
            q=self.q,
            k=self.k,
            q_out=results[0],
            k_out=results[1],
            angles=angles,
            positions=self.positions,
            table_rows=angles.shape[0],
            num_tokens=tokens,
            magnitude=self.magnitude,
        )
        token_threads = ceil_div(q_heads + k_heads, thread_heads) * (rotary_dim // 2 // vector)
        yield Launch(kernel, grid=ceil_div(tokens * token_threads, THREADS), params=params)


def choose_thread_heads(tokens: int, heads: int) -> int:
    """Few tokens want many threads, and many want few reads of the table.

    With 40 heads on an H200, five heads a thread took 20% longer than one at 64 tokens, 16% less at
    1,024 and 18% less at 16,384.
    """
    return 1 if tokens * heads <= 256 * 40 else ceil_div(heads, ceil_div(heads, 5))
