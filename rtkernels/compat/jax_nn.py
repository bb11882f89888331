"""`jax.nn.dot_product_attention` on `rk.attention`, for inference. See docs/jax.md."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import rtkernels as rk
from rtkernels.compat._refusals import refuse

__all__ = ["dot_product_attention"]


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> Any:
    """JAX's function for 16-bit floats. From `dropout_rng` on, what Flax gives an `attention_fn`.

    As in JAX, and unlike in `rk.attention`, the first query is aligned with the first key. A query
    that sees no key gives zeros. `implementation` and `precision` have nothing to choose.

    Example:
        >>> nnx.MultiHeadAttention(..., attention_fn=dot_product_attention)  # doctest: +SKIP
    """
    if dropout_rate and not deterministic:
        refuse("jax_nn.dot_product_attention", "dropout", "pass deterministic=True")
    if module is not None or qk_attn_weights_einsum or attn_weights_value_einsum:
        refuse("jax_nn.dot_product_attention", "sow_weights, or einsums of your own", "use Flax's")
    q, k, v = (_with_four_axes(jnp.asarray(x, dtype)) for x in (query, key, value))
    tokens, keys = q.shape[1], k.shape[1]
    is_pair = local_window_size is not None and not isinstance(local_window_size, int)
    window: Any = local_window_size if is_pair else (local_window_size,) * 2
    left, right = window[0], 0 if is_causal else window[1]
    masks = [] if mask is None else [jnp.asarray(mask, bool)]
    options: dict[str, Any] = {} if right is None else _band(tokens, keys, left, right, masks)
    if key_value_seq_lengths is not None and right is None:
        options["kv_end"] = jnp.asarray(key_value_seq_lengths)
    elif key_value_seq_lengths is not None:  # as `kv_end`, they would move the band
        masks.append(_is_within(keys, key_value_seq_lengths)[:, None, None])
    options.update(scale=scale, mask=_join(bias, masks, keys), return_lse=return_residual)
    out, *lse = jax.tree.leaves(rk.attention(q, k, v, **options))
    if query_seq_lengths is not None:
        out = jnp.where(_is_within(tokens, query_seq_lengths)[..., None, None], out, 0)
    rows = jnp.shape(query)[:-1]
    out = out.reshape(*rows, out.shape[-1])
    return (out, lse[0].astype(out.dtype).reshape(rows)) if return_residual else out


def _with_four_axes(x: Array) -> Array:
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def _is_within(size: int, lengths: Array) -> Array:
    return jnp.arange(size) < jnp.asarray(lengths)[:, None]


def _band(
    tokens: int, keys: int, left: int | None, right: int, masks: list[Array]
) -> dict[str, Any]:
    """Options for a window that counts from the first key. What they cannot say joins `masks`."""
    end = min(keys, tokens + right)
    shift = end - tokens  # of a query's position in `rk.attention`
    if left is not None and left + shift < 0:
        masks.append(jnp.arange(tokens)[:, None] - left <= jnp.arange(keys))
    window = None if left is None else max(left + shift, 0), right - shift
    return dict(window=window, causal=right == shift, kv_end=end if end < keys else None)


def _join(bias: Array | None, masks: list[Array], keys: int) -> Array | None:
    joined = functools.reduce(jnp.logical_and, masks) if masks else bias
    if masks and bias is not None:
        joined = jnp.where(joined, bias, -jnp.inf)
    return None if joined is None else jnp.broadcast_to(joined, (*jnp.shape(joined)[:-1], keys))
