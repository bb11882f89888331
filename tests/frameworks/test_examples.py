"""The examples of torch, JAX and a user's own op."""

import jax
import numpy as np
import pytest

from examples import jax_decode_loop, torch_decoder_layer
from examples.softcap import Softcap
from tests.support import FLOATS, assert_close, host, normal


@pytest.mark.parametrize("dtype", FLOATS)
def test_softcap(rng, dtype):
    x = normal(rng, (3, 700), dtype, scale=20)[:, 1:]
    assert_close(Softcap.call(x, cap=20.0), 20 * np.tanh(host(x) / 20))


def test_compiled_decoder_layer_equals_the_eager_one(capsys):
    torch_decoder_layer.main(steps=3)
    assert capsys.readouterr().out.count("differ by 0\n") == 3


def test_decode_loop_equals_the_same_steps_taken_eagerly():
    _, generated = jax_decode_loop.decode(*jax_decode_loop.random_inputs(2), steps=3)
    with jax.disable_jit():
        _, expected = jax_decode_loop.decode(*jax_decode_loop.random_inputs(2), steps=3)
    np.testing.assert_array_equal(generated, expected)
    assert len(np.unique(generated)) > 2


def test_donated_caches_are_not_copied():
    embedding, layers, caches, tokens = jax_decode_loop.random_inputs(requests=2)
    caches = tuple(jax.numpy.tile(cache, (1, 32, 1, 1, 1)) for cache in caches)  # 32 MB each
    inputs = embedding, layers, caches, tokens
    addresses = [cache.unsafe_buffer_pointer() for cache in caches]
    memory = jax_decode_loop.decode.lower(*inputs, steps=2).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * caches[0].nbytes
    assert memory.temp_size_in_bytes < caches[0].nbytes / 2
    updated, _ = jax_decode_loop.decode(*inputs, steps=2)
    assert [cache.unsafe_buffer_pointer() for cache in updated] == addresses
    assert np.asarray(updated[0][1, 0, 1]).any()
