"""Rotary position embedding (RoPE), in NeoX or GPT-J style, and M-RoPE."""

from collections.abc import Iterator, Sequence

from rtkernels.ops.common.tiling import ceil_div
from rtkernels.ops.rope.angles import Angles
from rtkernels.runtime import FLOATS, A, Array, Device, Kernel, Launch, Op, Spec, Updated

THREADS = 128


def rope(
    q: A,
    k: Updated,
    positions: Array,
    *,
    cos_sin: Array | None = None,
    inv_freq: Array | None = None,
    magnitude: float = 1.0,
    interleaved: bool = False,
    table_offsets: Array | None = None,
    sections: Sequence[int] | None = None,
    interleaved_sections: bool = False,
    out: tuple[Array, Array | None] | None = None,
) -> tuple[A, Updated]:
    """Rotate the first `rotary_dim` channels of each head, in pairs, by the token's position.

    Give exactly one of `cos_sin` and `inv_freq`; its width sets `rotary_dim`.

    Args:
        q: `[tokens, heads, head_dim]`; float16, bfloat16 or float32.
        k: `[tokens, kv_heads, head_dim]` in the same dtype, or None.
        positions: `[tokens]`, int32 or int64; with `sections`, `[axes, tokens]`.
        cos_sin: `[positions, rotary_dim]`, cosines then sines, in any of those float dtypes. A
            token whose position is negative, or past the table's end, is not rotated.
        inv_freq: `[rotary_dim / 2]`, float32 or float64: radians per position, as from
            `rope_frequencies`. Angles are reduced in float64, so far positions lose nothing.
        magnitude: Multiplies the rotated channels; see `rope_magnitude`.
        interleaved: Pair neighbouring channels (GPT-J), not `i` and `i + rotary_dim / 2` (Llama).
        table_offsets: `[tokens]`, int32 or int64, added to the positions. They pick among
            several tables that are stacked in `cos_sin`.
        sections: For multimodal rope (`mrope_section` in a config): how many pairs follow each of
            up to four axes of `positions`, such as time, height and width. They add up to
            `rotary_dim / 2`, and come one after another (Qwen2-VL).
        interleaved_sections: The axes take turns instead (Qwen3-VL): pair `i` follows the axis
            `a = i % axes` if `i // axes < sections[a]`, and otherwise the first.
        out: Where to write the two results; `(q, k)` works in place.

    Returns:
        The rotated `q` and `k`.

    Example:
        >>> q, quarter_turn = xp.asarray([[[1.0, 2.0]]], "float32"), xp.asarray([xp.pi / 2])
        >>> q, _ = rk.rope(q, None, xp.asarray([1]), inv_freq=quarter_turn)
        >>> q.round(3)
        array([[[-2.,  1.]]], dtype=float32)
    """
    angles = (
        cos_sin,
        inv_freq,
        magnitude,
        interleaved,
        table_offsets,
        sections,
        interleaved_sections,
    )
    return Rope.call(q, k, positions, *angles, out)


class Rope(Op):
    q: Spec
    k: Spec | None
    positions: Spec
    cos_sin: Spec | None
    inv_freq: Spec | None
    magnitude: float
    interleaved: bool
    table_offsets: Spec | None
    sections: tuple[int, ...] | None
    interleaved_sections: bool
    out: tuple[Spec, Spec | None] | None

    in_place = {"out[0]": "q", "out[1]": "k"}

    def check(self) -> tuple[Spec, Spec | None]:
        q, k = self.q, self.k
        tokens, _, head_dim = q.require(FLOATS, ("tokens", "heads", "head_dim")).shape
        Angles.of(self).check(tokens, head_dim)
        q_out, k_out = self.out or (None, None)
        if k is not None:
            k.require(q.dtype, (tokens, "kv_heads", head_dim))
        elif k_out is not None:
            raise ValueError("out[1] is an array, but k is None")
        return Spec.result(q.shape, q.dtype, q_out), k and Spec.result(k.shape, k.dtype, k_out)

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        return Angles.of(self).index_ranges()

    def plan(self, results: tuple[Spec, Spec | None], device: Device) -> Iterator[Launch]:
        tokens, q_heads, head_dim = self.q.shape
        k_heads = self.k.shape[1] if self.k else 0
        angles = Angles.of(self)
        vector = angles.vector_size(self.q, self.k, *results)
        thread_heads = choose_thread_heads(tokens, q_heads + k_heads)
        kernel = Kernel(
            "rope/rope.cu",
            THREADS=THREADS,
            T=self.q.dtype,
            HEAD_DIM=head_dim,
            Q_HEADS=q_heads,
            K_HEADS=k_heads,
            VECTOR=vector,
            THREAD_HEADS=thread_heads,
            **angles.constants(),
        )
        params = dict(
            q=self.q,
            k=self.k,
            q_out=results[0],
            k_out=results[1],
            angles=angles.params(),
            num_tokens=tokens,
        )
        token_threads = ceil_div(q_heads + k_heads, thread_heads) * (angles.pairs // vector)
        yield Launch(kernel, grid=ceil_div(tokens * token_threads, THREADS), params=params)


def choose_thread_heads(tokens: int, heads: int) -> int:
    """Few tokens want many threads, and many want few reads of the table.

    With 40 heads on an H200, five heads a thread took 20% longer than one at 64 tokens, 16% less at
    1,024 and 18% less at 16,384.
    """
    return 1 if tokens * heads <= 256 * 40 else ceil_div(heads, ceil_div(heads, 5))
