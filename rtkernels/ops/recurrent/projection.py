"""The split of Qwen3-Next's fused input projections."""

import math
from collections.abc import Iterator

from rtkernels.ops.common.tiling import ceil_div, vector_size
from rtkernels.runtime import FLOATS, A, Array, Device, Kernel, Launch, Op, Spec

THREADS = 256


def split_gated_projection(
    qkvz: A,
    ba: Array,
    *,
    key_heads: int,
    key_dim: int,
    out: tuple[Array, Array, Array, Array] | None = None,
) -> tuple[A, A, A, A]:
    """Take apart Qwen3-Next's `in_proj_qkvz` and `in_proj_ba`, which are grouped by key head.

    Args:
        qkvz: `[tokens, 2 * (key_heads * key_dim + heads * value_dim)]`; float16, bfloat16 or
            float32. For each key head it has q, k, the v of that head's value heads, and their z.
        ba: `[tokens, 2 * heads]` in any of those dtypes: for each key head the b of its value
            heads, then their a.
        key_heads: How many key heads there are. `heads` is a multiple of it.
        key_dim: Their size. `heads` and `value_dim` follow from the shapes.
        out: Where to write the four results.

    Returns:
        `qkv`, `[tokens, 2 * key_heads * key_dim + heads * value_dim]` with all q, then all k, then
        all v; `z`, `[tokens, heads, value_dim]`; and `b` and `a`, each `[tokens, heads]`.

    Example:
        >>> qkvz, ba = xp.arange(8, dtype="float32")[None], xp.zeros((1, 4), "float32")
        >>> qkv, z, b, a = rk.split_gated_projection(qkvz, ba, key_heads=2, key_dim=1)
        >>> qkv
        array([[0., 4., 1., 5., 2., 6.]], dtype=float32)
    """
    return SplitGatedProjection.call(qkvz, ba, key_heads, key_dim, out)


class SplitGatedProjection(Op):
    qkvz: Spec
    ba: Spec
    key_heads: int
    key_dim: int
    out: tuple[Spec, Spec, Spec, Spec] | None

    def check(self) -> tuple[Spec, ...]:
        tokens, width = self.qkvz.require(FLOATS, ("tokens", "width")).shape
        gates = self.ba.require(FLOATS, (tokens, "2 * heads")).shape[1]
        for name, size in (("key_heads", self.key_heads), ("key_dim", self.key_dim)):
            if size < 1:
                raise ValueError(f"{name} is {size}; expected 1 or more")
        if gates == 0 or gates % (2 * self.key_heads):
            raise ValueError(
                f"ba has {gates} columns; expected a positive multiple of 2 * key_heads,"
                f" {2 * self.key_heads}"
            )
        heads, qk_width = gates // 2, 2 * self.key_heads * self.key_dim
        if width <= qk_width or (width - qk_width) % gates:
            raise ValueError(
                f"qkvz has {width} columns; expected {qk_width} for q and k, and a positive"
                f" multiple of {gates} more for v and z"
            )
        value_dim = (width - qk_width) // gates
        qkv, z, b, a = self.out or (None,) * 4
        return (
            Spec.result((tokens, qk_width + heads * value_dim), self.qkvz.dtype, qkv),
            Spec.result((tokens, heads, value_dim), self.qkvz.dtype, z),
            Spec.result((tokens, heads), self.ba.dtype, b),
            Spec.result((tokens, heads), self.ba.dtype, a),
        )

    def plan(self, results: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        qkv, z, b, a = results
        tokens, heads, value_dim = z.shape
        vector = vector_size(math.gcd(self.key_dim, value_dim), self.qkvz, qkv, z)
        kernel = Kernel(
            "recurrent/split_gated_projection.cu",
            THREADS=THREADS,
            T=qkv.dtype,
            Gate=b.dtype,
            KEY_HEADS=self.key_heads,
            GROUP=heads // self.key_heads,
            KEY_DIM=self.key_dim,
            VALUE_DIM=value_dim,
            VECTOR=vector,
        )
        params = dict(qkvz=self.qkvz, ba=self.ba, qkv=qkv, z=z, b=b, a=a, num_tokens=tokens)
        yield Launch(kernel, grid=ceil_div(self.qkvz.size // vector, THREADS), params=params)
