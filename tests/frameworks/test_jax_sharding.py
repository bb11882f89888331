"""Ops on sharded arrays, outside `shard_map`: what they give, and what they send."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import rtkernels as rk
from tests.support import run_python

pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")

HEADS, POOL = P(None, "model"), P(None, None, None, "model")
COLLECTIVE = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


@pytest.fixture(params=[AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def mesh(request):
    return jax.make_mesh((2,), ("model",), (request.param,))


def normal(rng, *shape):
    return jnp.asarray(rng.standard_normal(shape), "bfloat16")


def run_sharded(mesh, function, arguments, specs, **options):
    """Holds the results to those on one device, and gives them with the program's collectives."""
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    expected, placed = function(*arguments), jax.device_put(arguments, shardings)
    program = jax.jit(function, **options).lower(*placed).compile()
    results = program(*placed)
    for got, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        got, wanted = np.asarray(got, float), np.asarray(wanted, float)
        np.testing.assert_allclose(got, wanted, 0, np.abs(wanted).max() * 2**-6)
    return results, re.findall(COLLECTIVE, program.as_text())


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_pool_that_is_sharded_by_heads_stays_where_it_is(rng, mesh, is_packed):
    table, positions = jnp.array([[2, 0], [1, 3]]), jnp.array([20, 3])
    inv_freq = jnp.asarray(rk.rope_frequencies(64, theta=1e4), "float32")

    def decode(qkv, pools):
        slots = rk.kv_slots(table, jnp.arange(2), positions, page_size=16)

        def one_layer(pools, layer):
            q, *pools = rk.qk_norm_rope(
                qkv, positions, *pools, slots, inv_freq=inv_freq, layer=layer
            )
            return pools, rk.paged_attention(q, *pools, table, positions + 1, layer=layer)

        return jax.lax.scan(one_layer, pools, jnp.arange(2))

    qkv = normal(rng, 2, 8, 64) if is_packed else tuple(normal(rng, 2, n, 64) for n in (4, 2, 2))
    arguments = qkv, [normal(rng, 2, 4, 16, 2, 64) for _ in range(2)]
    specs = P() if is_packed else HEADS, POOL
    (pools, out), sent = run_sharded(mesh, decode, arguments, specs, donate_argnums=1)
    assert sent == []
    assert pools[0].addressable_shards[0].data.shape == (2, 4, 16, 1, 64)
    assert out.addressable_shards[0].data.shape == (2, 2, 2, 64)


def test_tensor_parallel_products_need_one_sum(rng, mesh):
    def mlp(x, up, down, bias):
        inner = rk.linear(rk.rmsnorm(x), up, activation="silu")
        return rk.linear(inner, down, bias=bias, residual=x)

    down = rk.prepare_weight(rk.quantize(normal(rng, 128, 256) / 64, rk.INT4_GROUP))
    by_depth = jax.tree.unflatten(jax.tree.structure(down), [HEADS, P("model")])
    arguments = normal(rng, 3, 128), normal(rng, 256, 128), down, normal(rng, 128)
    assert run_sharded(mesh, mlp, arguments, (P(), P("model"), by_depth, P()))[1] == ["all-reduce"]


def test_a_prepared_weight_under_an_activation(rng, mesh):
    weight = rk.prepare_weight(rk.quantize(normal(rng, 128, 256) / 16, rk.INT4_GROUP))
    by_features = jax.tree.unflatten(jax.tree.structure(weight), [P("model"), HEADS])
    up = functools.partial(rk.linear, activation="silu")
    assert run_sharded(mesh, up, (normal(rng, 3, 256), weight), (P(), by_features))[1] == []


def test_gated_weights_stay_and_their_sums_move(rng, mesh):
    def mlp(x, gate_up, bias, down):
        return rk.linear(rk.linear(x, gate_up, bias=bias, activation="silu", gated=True), down)

    arguments = normal(rng, 3, 64), normal(rng, 256, 64), normal(rng, 256), normal(rng, 64, 128)
    _, sent = run_sharded(mesh, mlp, arguments, (P(), P("model"), P("model"), HEADS))
    assert set(sent) == {"collective-permute", "all-reduce"}

    experts = functools.partial(rk.grouped_linear, activation="gelu", gated=True)
    arguments = normal(rng, 5, 64), normal(rng, 2, 128, 64), jnp.array([0, 1, 4])
    assert set(run_sharded(mesh, experts, arguments, (P(), HEADS, P()))[1]) == {
        "collective-permute"
    }


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ((P("model"), P("model"), P(), P(), P("model")), []),
        ((HEADS, P(), P(), HEADS, P()), []),
        ((P(), HEADS, P(None, None, "model"), P(), P()), ["all-reduce"]),
    ],
    ids=["tokens", "out_features", "in_features"],
)
def test_adapters(rng, mesh, specs, expected):
    a, b = normal(rng, 3, 8, 128) / 8, normal(rng, 3, 64, 8) / 2
    arguments = normal(rng, 4, 64), normal(rng, 4, 128), a, b, jnp.array([2, -1, 0, 2])
    add = functools.partial(rk.add_lora, scales=0.5, parts=(64,))
    assert run_sharded(mesh, add, arguments, specs)[1] == expected


def test_hyper_connections_by_token(rng, mesh):
    gates = normal(rng, 8, 128) / 8, normal(rng, 3), normal(rng, 8)
    ends = gates[0][:2], gates[1][:1], gates[2][:2]

    def two_blocks(streams):
        x, post, comb = rk.hyper_connection(streams, *gates)
        x, post, comb, streams = rk.hyper_connection(streams, *gates, previous=(x, post, comb))
        streams = rk.hyper_mix(streams, x, post, comb)
        return rk.hyper_head(streams, *ends), rk.hyper_gate(streams, streams)

    assert run_sharded(mesh, two_blocks, (normal(rng, 4, 2, 64),), (P("model"),))[1] == []


def test_indexers(rng, mesh):
    q, cache, rows = normal(rng, 2, 2, 64), normal(rng, 4, 16, 64), P("model")
    pages = jnp.array([[2, 0], [1, 3]]), jnp.array([30, 20])
    keys = functools.partial(rk.indexer_select, top_k=4)
    arguments = q, normal(rng, 2, 2), cache, *pages
    assert run_sharded(mesh, keys, arguments, (rows, rows, P(), rows, rows))[1] == []
    blocks = functools.partial(rk.indexer_select_blocks, block_size=4, top_k=3)
    assert run_sharded(mesh, blocks, (q, cache, *pages), (HEADS, P(), P(), P()))[1] == []
    pooled = functools.partial(rk.compress_kv, compress_ratio=4)
    arguments, wide = (cache, cache, pages[0], jnp.arange(2), pages[1] - 1), P(None, None, "model")
    assert run_sharded(mesh, pooled, arguments, (wide, wide, P(), P(), P()))[1] == []


def test_steps_between_attentions_and_experts(rng, mesh):
    def join(x, lses, rows):
        merged, _ = rk.merge_states([x, 2 * x], [lses, -lses])
        return rk.concat_heads(merged, x), rk.moe_combine(x.reshape(3, -1), None, rows)

    arguments = normal(rng, 3, 2, 64), normal(rng, 3, 2).astype("float32"), jnp.array([[2, 0]])
    assert run_sharded(mesh, join, arguments, (HEADS, HEADS, P()))[1] == []


def test_experts_stay_on_their_devices(rng, mesh):
    experts = normal(rng, 4, 128, 64), normal(rng, 4, 64, 64)
    arguments = (
        normal(rng, 3, 64),
        *experts,
        normal(rng, 3, 2),
        jnp.array([[0, 3], [2, -1], [1, 0]]),
    )
    specs = P(), P("model"), P("model"), P(), P()
    moe = functools.partial(rk.fused_moe, residual=normal(rng, 3, 64) * 200)
    assert run_sharded(mesh, moe, arguments, specs)[1] == ["all-reduce"]


def test_what_cannot_be_divided_is_gathered(rng, mesh):
    x, weight = normal(rng, 2, 64), normal(rng, 128, 64)
    gated = functools.partial(rk.linear, activation="silu", gated=True, gate_limit=1.0)
    assert "all-gather" in run_sharded(mesh, gated, (x, weight), (P(), P("model")))[1]
    assert run_sharded(mesh, rk.rmsnorm, (x,), (HEADS,))[1]
    hook = rk.Hook("return score * head;")
    hooked = functools.partial(rk.attention, score_hook=hook)
    assert "all-gather" in run_sharded(mesh, hooked, (normal(rng, 3, 2, 64),) * 3, (HEADS,) * 3)[1]


def test_a_key_for_each_request(rng, mesh):
    arguments = normal(rng, 6, 64), jax.random.split(jax.random.key(0), 6)
    draw = lambda logits, keys: rk.sample(logits, seed=keys, offset=0)  # noqa: E731
    assert run_sharded(mesh, draw, arguments, (P("model"), P("model")))[1] == []


def test_eager_calls_and_vmap(rng, mesh):
    x = normal(rng, 3, 4, 64)
    sharded = jax.device_put(x, jax.NamedSharding(mesh, HEADS))
    for y in (rk.rmsnorm(sharded), jax.jit(jax.vmap(rk.rmsnorm))(sharded)):
        assert y.addressable_shards[0].data.shape == (3, 2, 64)
        np.testing.assert_array_equal(y, rk.rmsnorm(x))


def test_requests_and_heads_on_two_axes():
    run_python(
        """
        import jax, jax.numpy as jnp, numpy as np, rtkernels as rk
        from jax.sharding import AxisType

        rng = np.random.default_rng(0)
        qkv = [jnp.asarray(rng.standard_normal((2, 5, n, 64)), "bfloat16") for n in (4, 2, 2)]
        attend = lambda *qkv: rk.attention(*qkv, causal=True, batch_invariant=True)
        for kind, is_nested in [(AxisType.Auto, 0), (AxisType.Explicit, 0), (AxisType.Explicit, 1)]:
            mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
            sharding = jax.NamedSharding(mesh, jax.P("data", None, "model"))
            by_hand = dict(in_specs=jax.P("data"), out_specs=jax.P("data"), axis_names={"data"})
            function = jax.shard_map(attend, mesh=mesh, **by_hand) if is_nested else attend
            program = jax.jit(function).lower(*jax.device_put(qkv, sharding)).compile()
            assert is_nested or "all-" not in program.as_text()  # JAX gathers at its own shard_map
            out = program(*jax.device_put(qkv, sharding))
            assert out.addressable_shards[0].data.shape == (1, 5, 2, 64)
            np.testing.assert_array_equal(out, attend(*qkv))

        x, weight = (jnp.asarray(rng.standard_normal((n, 64)), "bfloat16") for n in (3, 256))
        gated = lambda weight: rk.linear(x, weight, activation="silu", gated=True)
        for kind in AxisType.Auto, AxisType.Explicit:
            mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
            for over, width in [("model", 64), (("data", "model"), 32), (("model", "data"), None)]:
                out = jax.jit(gated)(jax.device_put(weight, jax.NamedSharding(mesh, jax.P(over))))
                assert not width or out.addressable_shards[0].data.shape == (3, width)
                np.testing.assert_allclose(*(np.float32(y) for y in (out, gated(weight))), 2**-7)
        """,
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="4",
        RTKERNELS_SIMULATE="1",
    )


def test_an_empty_batch(mesh):
    x = jax.device_put(jnp.ones((0, 64)), jax.NamedSharding(mesh, HEADS))
    assert rk.rmsnorm(x).shape == (0, 64)
