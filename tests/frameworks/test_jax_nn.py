"""Our `dot_product_attention` against JAX's in float32, and within Flax's layers."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rtkernels.compat.jax_nn import dot_product_attention

assert_close = functools.partial(np.testing.assert_allclose, rtol=2**-7, atol=0.02)
LENGTHS = dict(query_seq_lengths=np.int32([4, 6]), key_value_seq_lengths=np.int32([9, 5]))


def normal(rng, *shape):
    return jnp.asarray(rng.standard_normal(shape), "bfloat16")


def compare(q, k, v, rows=slice(None), **options):
    ours = jax.jit(functools.partial(dot_product_attention, **options))(q, k, v)
    theirs = jax.nn.dot_product_attention(*(x.astype("float32") for x in (q, k, v)), **options)
    for got, wanted in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, q.dtype)
        assert_close(got.astype("float32")[:, rows], wanted[:, rows])


def test_it_starts_with_jaxs_arguments():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("keys", [9, 14, 6])
@pytest.mark.parametrize(
    "options",
    [
        dict(scale=0.2, return_residual=True),
        dict(is_causal=True),
        dict(local_window_size=3),
        dict(local_window_size=(4, 2), is_causal=True, **LENGTHS),
        LENGTHS,
    ],
    ids="-".join,
)
def test_positions_count_from_the_first_key(rng, keys, options):
    compare(normal(rng, 2, 9, 4, 64), *normal(rng, 2, 2, keys, 2, 64), **options)


def test_a_window_that_ends_before_the_last_queries(rng):
    q, (k, v) = normal(rng, 2, 9, 4, 64), normal(rng, 2, 2, 5, 2, 64)
    compare(q, k, v, slice(6), local_window_size=(1, 0))
    assert not dot_product_attention(q, k, v, local_window_size=(1, 0))[:, 6:].any()


def test_a_bias_and_a_mask_without_a_batch(rng):
    mask = (rng.random((5, 7)) < 0.5) | (np.arange(7) == 0)
    bias = rng.standard_normal((4, 1, 7), np.float32)
    q, (k, v) = normal(rng, 5, 4, 64), normal(rng, 2, 7, 2, 64)
    compare(q, k, v, bias=bias, mask=mask)
    compare(q, k, v, bias=bias)


def test_flax_layers_switch_by_one_argument(rng):
    pytest.importorskip("flax")
    from flax import linen, nnx

    x, mask = normal(rng, 2, 9, 128), linen.make_causal_mask(jnp.ones((2, 9)))
    options = dict(dtype=jnp.bfloat16, dropout_rate=0.5, deterministic=True, decode=False)
    results = []
    for switch in ({}, dict(attention_fn=dot_product_attention)):
        layer = linen.MultiHeadAttention(2, **options, **switch)
        variables = layer.init(jax.random.key(0), x)
        model = nnx.MultiHeadAttention(2, 128, **options, **switch, rngs=nnx.Rngs(0))
        outs = jax.jit(layer.apply)(variables, x, mask=mask), model(x, is_causal=True)
        results.append(np.asarray(outs, "float32"))
    assert_close(*results)
    with pytest.raises(ValueError, match="does not take dropout"):
        model(x, deterministic=False)
    with pytest.raises(ValueError, match="does not take sow_weights"):
        model(x, sow_weights=True)
