"""Products with 12-bit weights, some of which escape their row's window."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.linear.sm90.core import Tiles
from tests.ops.linear.test_sm90 import force  # noqa: F401
from tests.quant_support import trained_like
from tests.reference import linear as reference
from tests.reference.norm import rmsnorm
from tests.support import assert_close, assert_same_bits, device, host, normal, poisoned

SWIGLU = dict(activation="silu", gated=True)


def weights(rng, *shape):
    """Some rows begin or end with giants, so that escapes lie side by side and at the edges."""
    values = trained_like(rng, shape)
    values[..., ::16, :3] *= 1e5
    values[..., 1::16, -2:] *= 1e5
    plain = device(values, "bfloat16")
    packed = rk.quantize(plain, rk.LOSSLESS)
    assert packed.escapes.size
    return plain, packed


def assert_is_product(y, x, plain, **options):
    sums = np.abs(x) @ np.abs(host(plain)).T
    if options:
        gate, up = np.split(sums, 2, -1)
        sums = gate * up
    assert_close(y, reference.linear(x, host(plain), **options), atol=2e-6 * sums)


@pytest.mark.parametrize(
    ("tokens", "features", "depth", "options"),
    [(1, 37, 1216, {}), (13, 144, 576, SWIGLU), (3, 16, 8256, {}), (150, 136, 832, {})],
)
def test_matches_reference(rng, tokens, features, depth, options):
    x, (plain, packed) = normal(rng, (tokens, depth), "bfloat16"), weights(rng, features, depth)
    out = poisoned((tokens, features // 2 if options else features), "float32")
    assert_is_product(rk.linear(x, packed, out=out, **options), host(x), plain, **options)


def test_every_weight_reaches_the_tensor_cores_exactly(rng):
    plain, packed = weights(rng, 136, 320)
    y = rk.linear(device(np.eye(320), "bfloat16"), packed, out_dtype="float32")
    np.testing.assert_array_equal(host(y).T, host(plain))


@pytest.mark.parametrize("tokens", [2, 40])
def test_batch_invariant_gives_the_plain_weights_bits(rng, tokens):
    x, (plain, packed) = normal(rng, (tokens, 640), "bfloat16"), weights(rng, 64, 640)
    assert_same_bits(*(rk.linear(x, weight, batch_invariant=True) for weight in (packed, plain)))


def test_with_a_norm_and_a_residual(rng):
    x, (plain, packed) = normal(rng, (2, 512), "bfloat16"), weights(rng, 512, 512)
    norm_weight = device(2.0 ** rng.integers(-1, 2, 512), "bfloat16")
    residual = normal(rng, (2, 512), "float32")
    normed = rmsnorm(host(x), host(norm_weight), eps=1e-6)
    expected = host(residual) + normed @ host(plain).T
    rk.linear(x, packed, norm_weight=norm_weight, residual=residual)
    assert_close(residual, expected, atol=2e-6 * np.abs(normed) @ np.abs(host(plain)).T)


def test_a_weight_that_stayed_as_it_is(rng):
    x, plain = normal(rng, (3, 301), "float16"), normal(rng, (37, 301), "float16")
    assert_same_bits(rk.linear(x, rk.quantize(plain, rk.LOSSLESS)), rk.linear(x, plain))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "tiles", [Tiles(256, 128, True, peers=2, shares_x=True), Tiles(64, 64, True, splits=3)], ids=str
)
def test_hoppers_clusters_over_many_tiles(rng, force, tiles):  # noqa: F811
    force(tiles)
    x, (plain, packed) = normal(rng, (301, 832), "bfloat16"), weights(rng, 1168, 832)
    assert_is_product(rk.linear(x, packed, **SWIGLU), host(x), plain, **SWIGLU)


@pytest.mark.parametrize("tokens", [1, 70])
def test_experts_give_the_plain_weights_bits(rng, tokens):
    x, routing = normal(rng, (tokens, 256), "bfloat16"), normal(rng, (tokens, 2), "float32")
    ids = device(np.argsort(rng.random((tokens, 4)))[:, :2] - 1, "int32")
    stacks = zip(weights(rng, 3, 384, 256), weights(rng, 3, 256, 192), strict=True)
    plain, packed = (rk.fused_moe(x, *pair, routing, ids, batch_invariant=True) for pair in stacks)
    assert_same_bits(packed, plain)


def test_groups(rng):
    x, (plain, packed) = normal(rng, (9, 512), "bfloat16"), weights(rng, 3, 48, 512)
    y = rk.grouped_linear(x, packed, device([0, 4, 4, 9], "int32"), out_dtype="float32")
    assert_is_product(y[:4], host(x)[:4], plain[0])
    assert_is_product(y[4:], host(x)[4:], plain[2])
