"""A whole decode loop as one XLA program: a `scan` over tokens around a `scan` over layers.

The inner scan passes its index as `layer=`, so no layer's weights are copied, and the caches, which
are donated, are updated in place. Without a GPU, run it with RTKERNELS_SIMULATE=1.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rtkernels as rk

LAYERS, VOCABULARY, WIDTH, INNER, HEADS, KV_HEADS, HEAD_DIM = 2, 512, 256, 512, 4, 2, 64
PAGE_SIZE, PAGES_PER_REQUEST = 16, 64

Caches = tuple[Array, Array]
Carry = tuple[Array, Array, Caches]


class Layers(NamedTuple):
    """All layers' weights, along a first axis."""

    qkv: Array
    output: Array
    gate_up: Array
    down: Array


def run_layer(
    layers: Layers, block_table: Array, positions: Array, carry: Carry, layer: Array
) -> tuple[Carry, None]:
    x, residual, caches = carry
    requests = len(x)
    pages = block_table[jnp.arange(requests), positions // PAGE_SIZE]
    slots = pages * PAGE_SIZE + positions % PAGE_SIZE

    x, residual = rk.add_rmsnorm(x, residual)
    qkv = rk.linear(x, layers.qkv, layer=layer).reshape(requests, -1, HEAD_DIM)
    q, k, v = jnp.split(qkv, [HEADS, HEADS + KV_HEADS], axis=1)
    inv_freq = jnp.asarray(rk.rope_frequencies(HEAD_DIM, theta=10000.0))
    q, k = rk.rope(q, k, positions, inv_freq=inv_freq)
    caches = rk.write_kv_cache(k, v, *caches, slots, layer=layer)
    heads = rk.paged_attention(q, *caches, block_table, positions + 1, layer=layer)
    x = rk.linear(heads.reshape(requests, -1), layers.output, layer=layer)
    x, residual = rk.add_rmsnorm(x, residual)
    x = rk.gated_activation(rk.linear(x, layers.gate_up, layer=layer))
    x = rk.linear(x, layers.down, layer=layer)
    return (x, residual, caches), None


@partial(jax.jit, static_argnames="steps", donate_argnames="caches")
def decode(
    embedding: Array, layers: Layers, caches: Caches, tokens: Array, steps: int
) -> tuple[Caches, Array]:
    """The next `steps` tokens of each request, as `[steps, requests]`."""
    block_table = jnp.arange(len(tokens) * PAGES_PER_REQUEST).reshape(len(tokens), -1)

    def step(carry: tuple[Array, Caches], position: Array) -> tuple[tuple[Array, Caches], Array]:
        tokens, caches = carry
        x = embedding[tokens]
        one_layer = partial(run_layer, layers, block_table, jnp.full(len(tokens), position))
        carry = x, jnp.zeros_like(x), caches
        (x, residual, caches), _ = jax.lax.scan(one_layer, carry, jnp.arange(LAYERS))
        logits = rk.linear(rk.add_rmsnorm(x, residual)[0], embedding)
        tokens = rk.sample(logits, seed=0, offset=position, temperature=0.8, top_k=40)
        return (tokens, caches), tokens

    (_, caches), generated = jax.lax.scan(step, (tokens, caches), jnp.arange(steps))
    return caches, generated


def random_inputs(requests: int) -> tuple[Array, Layers, Caches, Array]:
    rng = np.random.default_rng(0)

    def weight(*shape: int) -> Array:
        return jax.device_put((rng.standard_normal(shape) * shape[-1] ** -0.5).astype(jnp.bfloat16))

    layers = Layers(
        qkv=weight(LAYERS, (HEADS + 2 * KV_HEADS) * HEAD_DIM, WIDTH),
        output=weight(LAYERS, WIDTH, HEADS * HEAD_DIM),
        gate_up=weight(LAYERS, 2 * INNER, WIDTH),
        down=weight(LAYERS, WIDTH, INNER),
    )
    pool = (LAYERS, requests * PAGES_PER_REQUEST, PAGE_SIZE, KV_HEADS, HEAD_DIM)
    caches = jnp.zeros(pool, jnp.bfloat16), jnp.zeros(pool, jnp.bfloat16)
    return weight(VOCABULARY, WIDTH), layers, caches, jnp.arange(requests, dtype=jnp.int32)


if __name__ == "__main__":
    _, generated = decode(*random_inputs(requests=3), steps=8)
    print(generated.T)
