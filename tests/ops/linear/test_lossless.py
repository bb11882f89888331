"""Products with 12-bit weights, some of which escape their row's window."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.linear.sm90.core import Tiles
from rtkernels.ops.quant import LosslessWeight
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.recording import record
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


@pytest.mark.parametrize(
    ("tokens", "features", "depth", "invariant"),
    [
        (2, 64, 640, True),
        (40, 64, 640, True),
        (3, 16, 8256, False),
        (60, 64, 4096, False),
        (150, 136, 832, False),
    ],
)
def test_gives_the_plain_weights_bits(rng, tokens, features, depth, invariant):
    x, pair = normal(rng, (tokens, depth), "bfloat16"), weights(rng, features, depth)
    options = dict(out_dtype="float32", batch_invariant=invariant)
    assert_same_bits(*(rk.linear(x, weight, **options) for weight in pair))


def order_of_sums(x, weight, card):
    """All in the plan that decides in which order a result's terms are added."""
    call = rk.linear, (x, weight), dict(norm_weight=rk.Spec(x.shape[-1:], x.dtype))
    names = "DEPTH_WARPS", "WARP_DEPTH", "IS_SPLIT", "SPLITS", "NORMALIZES"
    return [(k.file, *map(k.constants.get, names)) for _, k in record(*call, device=card)]


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90a"])
@pytest.mark.parametrize(
    ("features", "depth"), [(576, 1536), (960, 576), (4096, 14336), (6144, 4096)]
)
def test_real_cards_sum_in_the_plain_weights_order(target, features, depth):
    plain = rk.Spec((features, depth), "bfloat16")
    codes, headers = rk.Spec((features, depth // 2 * 3), "uint8"), rk.Spec((features, 4), "int32")
    packed = LosslessWeight(codes, headers, rk.LOSSLESS, escapes=rk.Spec((9,), "int32"))
    for tokens in 1, 9, 17, 40, 75, 200, 700, 4096:
        x, card = rk.Spec((tokens, depth), "bfloat16"), TYPICAL_DEVICES[target]
        assert order_of_sums(x, packed, card) == order_of_sums(x, plain, card)


@pytest.mark.hopper
@pytest.mark.parametrize("splits", [3, 4])
def test_hoppers_splits_are_added_alike_in_any_tile(rng, force, splits):  # noqa: F811
    x, (plain, packed) = normal(rng, (70, 1024), "bfloat16"), weights(rng, 72, 1024)
    force(Tiles(64, 32, splits=splits))
    expected = rk.linear(x, plain, out_dtype="float32")
    force(Tiles(64, 64, True, splits=splits))
    assert_same_bits(rk.linear(x, packed, out_dtype="float32"), expected)


@pytest.mark.hopper
def test_wider_tiles_give_the_plain_weights_bits(rng):
    features = 192 * rk.device_info().multiprocessors
    x, pair = normal(rng, (9, 320), "bfloat16"), weights(rng, features, 320)
    assert_same_bits(*(rk.linear(x, weight, norm_weight=x[0]) for weight in pair))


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
    plain, packed = (rk.fused_moe(x, *pair, routing, ids) for pair in stacks)
    assert_same_bits(packed, plain)


def test_groups(rng):
    x, (plain, packed) = normal(rng, (9, 512), "bfloat16"), weights(rng, 3, 48, 512)
    y = rk.grouped_linear(x, packed, device([0, 4, 4, 9], "int32"), out_dtype="float32")
    assert_is_product(y[:4], host(x)[:4], plain[0])
    assert_is_product(y[4:], host(x)[4:], plain[2])
