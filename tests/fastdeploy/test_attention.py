import numpy as np
import pytest
from scipy.special import softmax

from tests.fastdeploy.support import assert_equal, assert_near, call, ints, normal, wide

HEADS, KV_HEADS, DIM, BLOCK, MAX_LEN = 4, 2, 64, 16, 48
# A first chunk, a decode with drafts, an idle slot, a later chunk and a plain decode.
CACHED, NEW = ints(0, 17, 3, 20, 4), ints(18, 3, 0, 2, 1)
STARTS, KEYS = ints(0, *np.cumsum(NEW)), (CACHED + NEW) * (NEW > 0)
SLOTS = np.repeat(range(5), NEW)
POSITIONS = np.arange(len(SLOTS)) - STARTS[SLOTS] + CACHED[SLOTS]


def new_step(rng):
    return dict(
        seq_lens_encoder=ints(18, 0, 0, 2, 0, 0)[:, None],
        seq_lens_decoder=ints(*CACHED, 0)[:, None],
        seq_lens_this_time=NEW[:, None],
        cu_seqlens_q=STARTS,
        block_tables=rng.permutation(12).astype("int32").reshape(6, 2),
    )


def entries(step, slots, positions):
    """An index of `[tokens, kv_heads, width]` into a cache."""
    return step["block_tables"][slots, positions // BLOCK], slice(None), positions % BLOCK


def held_by(step, slot):
    return entries(step, slot, np.arange(KEYS[slot]))


def rotate(x, angles, neox):
    pairs = (
        (np.s_[..., : DIM // 2], np.s_[..., DIM // 2 :])
        if neox
        else (np.s_[..., ::2], np.s_[..., 1::2])
    )
    turned, out = (x[pairs[0]] + 1j * x[pairs[1]]) * np.exp(1j * angles[:, None]), x.copy()
    out[pairs[0]], out[pairs[1]] = turned.real, turned.imag
    return out


def attend(q, k, v, scale, causal, hidden=False):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    seen = np.tri(len(q), len(k), len(k) - len(q), dtype=bool) | (not causal)
    seen[:, -len(q) :] &= ~np.asarray(hidden)
    probs = softmax(np.where(seen, np.einsum("qhd,khd->hqk", q, k) * scale, -np.inf), axis=-1)
    return np.einsum("hqk,khd->qhd", probs, v).reshape(len(q), -1)


class Cache:
    """Holds random values. `read` gives them, for `write` and `arguments` to start from."""

    def __init__(self, rng, kind, which):
        self.kind, self.which = kind, which
        top = dict(none=1, cache_int8=127, cache_fp8=448, cache_int4_zp=7)[kind]
        shape = (KV_HEADS, DIM) if kind == "cache_int4_zp" else (KV_HEADS, 1)
        self.factors = (top / rng.uniform(5, 6, shape)).astype("float16")
        self.scales = (1.01 / self.factors).astype("float16")  # which shows if the two are mixed up
        self.zeros = rng.uniform(-1, 1, shape).astype("float16") * (kind == "cache_int4_zp")
        self.array = normal(rng, 12, KV_HEADS, BLOCK, DIM)
        if kind != "none":
            size = *self.array.shape[:3], DIM // 2 if kind == "cache_int4_zp" else DIM
            self.array = rng.integers(256, size=size, dtype="uint8") & (
                0xEF if top == 448 else 0xFF
            )

    def arguments(self):
        given = dict(quant_scales=self.factors, dequant_scales=self.scales, zp=self.zeros)
        given = {f"cache_{self.which[0]}_{name}": x.ravel() for name, x in given.items()}
        return {f"{self.which}_cache": self.array, **({} if self.kind == "none" else given)}

    def codes(self, index):
        x = self.array[index]
        if self.kind == "cache_int4_zp":
            return (np.stack([x << 4, x], -1).view("int8") >> 4).reshape(*x.shape[:2], DIM)
        return wide(
            x.view(dict(cache_int8="int8", cache_fp8="float8_e4m3fn").get(self.kind, x.dtype))
        )

    def read(self, index):
        codes = self.codes(index)
        return codes if self.kind == "none" else (codes - wide(self.zeros)) * wide(self.scales)

    def assert_holds(self, index, values):
        if self.kind == "none":
            return assert_near(self.array[index], values)
        exact = values * wide(self.factors) + wide(self.zeros)
        allowed = np.abs(exact) / 15 + 0.01 if self.kind == "cache_fp8" else 0.6
        assert (np.abs(self.codes(index) - exact) <= allowed).all()


class Layer:
    def __init__(self, rng, kind="none", neox=False, rope_3d=False):
        self.step, self.qkv = new_step(rng), normal(rng, len(SLOTS), (HEADS + 2 * KV_HEADS) * DIM)
        self.caches, self.neox = [Cache(rng, kind, which) for which in ("key", "value")], neox
        angles = rng.uniform(0, 7, (6, MAX_LEN, DIM // 2))
        self.angles = angles[SLOTS * rope_3d, POSITIONS]
        angles = np.tile(angles, 1 + neox)[:, None, :, None]
        tables = np.stack([np.cos(angles), np.sin(angles)], 1).astype("float32")
        self.arguments = self.step | self.caches[0].arguments() | self.caches[1].arguments()
        self.arguments |= dict(qkv=self.qkv, rotary_embs=tables if rope_3d else tables[0])
        self.arguments |= dict(use_neox_rotary_style=neox, rope_3d=rope_3d, causal=True)
        self.arguments |= dict(
            cache_quant_type_str=kind, cache_quant_type=kind, compute_dtype="fp16"
        )
        self.arguments |= dict(set_max_lengths=ints(18, 18, 20, 22, 17), out_linear_in_scale=-1.0)

    def rotated(self, qkv):
        x = wide(qkv).reshape(len(qkv), -1, DIM)
        x[:, :-KV_HEADS] = rotate(x[:, :-KV_HEADS], self.angles, self.neox)
        return x

    def assert_written(self, x):
        for cache, values in zip(self.caches, np.split(x[:, HEADS:], 2, axis=1), strict=True):
            cache.assert_holds(entries(self.step, SLOTS, POSITIONS), values)

    def attention(self, x, causal=True, hidden=None):
        def of(slot):
            k, v = (cache.read(held_by(self.step, slot)) for cache in self.caches)
            return attend(
                x[slot == SLOTS, :HEADS], k, v, DIM**-0.5, causal, (hidden or {}).get(slot, False)
            )

        return np.concatenate([of(slot) for slot in np.flatnonzero(NEW)])


@pytest.mark.parametrize(
    ("options", "causal"),
    [
        ({}, True),
        (dict(neox=True), False),
        (dict(rope_3d=True), True),
        (dict(kind="cache_int8"), True),
        (dict(kind="cache_fp8"), True),
        (dict(kind="cache_int4_zp"), True),
    ],
    ids=str,
)
def test_append_attention(rng, options, causal):
    layer = Layer(rng, **options)
    x, before = layer.rotated(layer.qkv), layer.caches[0].array.copy()
    out, qkv = call("append_attention", layer.arguments, causal=causal)
    assert_equal(qkv, layer.qkv, "float16")
    assert_near(qkv.reshape(x.shape), x)
    layer.assert_written(x)
    assert (before != layer.caches[0].array).any(-1).sum() == len(SLOTS) * KV_HEADS
    assert_near(out, layer.attention(wide(qkv).reshape(x.shape), causal), roundings=6)


def test_a_mask_is_for_the_drafts_of_a_decode(rng):
    layer, mask = Layer(rng), np.ones((6, 4, 4), bool)
    mask[1, :3, :3] = hidden = np.array([[0, 1, 1], [0, 0, 1], [0, 1, 0]], bool)
    out, qkv = call("append_attention", layer.arguments, attn_mask=mask)
    x = wide(qkv).reshape(len(SLOTS), -1, DIM)
    assert_near(out, layer.attention(x, hidden={1: hidden}), roundings=6)


def test_append_attention_without_rope(rng):
    layer = Layer(rng)
    x = wide(layer.qkv).reshape(len(SLOTS), -1, DIM)
    out, _ = call("append_attention", layer.arguments, rotary_embs=None)
    layer.assert_written(x)
    assert_near(out, layer.attention(x), roundings=4)


@pytest.mark.parametrize("bound", [127.0, 448.0])
def test_append_attention_between_quantized_products(rng, bound):
    layer = Layer(rng)
    sums, width = rng.integers(-999, 999, layer.qkv.shape, "int32"), layer.qkv.shape[1]
    scales, bias = rng.uniform(1e-3, 2e-3, width).astype("float32"), normal(rng, width)
    shifts, smooths = normal(rng, 2, HEADS * DIM, scale=0.5)
    out, qkv = call(
        "append_attention",
        layer.arguments,
        dict(qkv=sums, qkv_out_scales=scales, qkv_bias=bias, quant_max_bound=bound),
        dict(out_linear_shifts=shifts, out_linear_smooths=smooths, out_linear_in_scale=0.12),
    )
    x = layer.rotated(sums * wide(scales) + bias)
    assert_near(qkv.reshape(x.shape), x, roundings=4)
    exact = layer.attention(wide(qkv).reshape(x.shape))
    exact = bound * 0.12 * (exact if bound == 448 else (exact + shifts) * smooths)
    assert out.dtype == ("int8" if bound == 127 else "float8_e4m3fn")
    np.testing.assert_allclose(wide(out), exact, rtol=1 / 15 * (bound == 448), atol=0.6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(attn_mask=np.ones(3, bool)), "attn_mask is paddle.bool of shape"),
        (dict(qkv_bias=np.ones(3)), "does not take qkv_bias"),
        (dict(cache_quant_type_str="cache_int2"), "quant type is 'cache_int2'"),
        (dict(cache_quant_type_str="cache_int8"), "needs its quant_scales"),
        (dict(out_linear_in_scale=1.0, quant_max_bound=7.0), "quant_max_bound is 7.0"),
        (dict(rope_3d=True), "rotary_embs has shape"),
    ],
)
def test_what_append_attention_turns_down(rng, change, message):
    with pytest.raises(ValueError, match=message):
        call("append_attention", Layer(rng).arguments, change)


@pytest.mark.parametrize("kind", ["none", "cache_int8"])
def test_gqa_rope_write_cache(rng, kind):
    layer, starts = Layer(rng, kind), ints(0, *np.cumsum(KEYS))
    given = layer.qkv.copy()
    *parts, qkv = call(
        "gqa_rope_write_cache", layer.arguments, cu_seqlens_k=starts, kv_token_num=int(starts[-1])
    )
    assert_equal(layer.qkv, given, "float16")
    x = layer.rotated(given)
    layer.assert_written(x)
    assert_near(qkv.reshape(x.shape), x)
    assert_near(parts[0], x[:, :HEADS])
    for got, cache, new in zip(parts[1:], layer.caches, np.split(x[:, HEADS:], 2, 1), strict=True):
        expected = np.concatenate([cache.read(held_by(layer.step, slot)) for slot in range(5)])
        expected[starts[SLOTS] + POSITIONS] = new
        assert_near(got, expected)


@pytest.mark.parametrize("neox", [False, True])
def test_fused_rotary_position_encoding(rng, neox):
    q, k, angles = normal(rng, 5, 3, DIM), normal(rng, 5, DIM), rng.uniform(0, 7, (9, DIM // 2))
    positions, table = ints(3, 0, 8, 8, 1), np.hstack([np.cos(angles), np.sin(angles)])
    expected = [rotate(wide(x).reshape(5, -1, DIM), angles[positions], neox) for x in (q, k)]
    given = dict(query=q, key=k, position_ids=positions, cos_sin_cache=table.astype("float16"))
    call("fused_rotary_position_encoding", given, head_size=DIM, is_neox=neox)
    assert_near(q, expected[0], roundings=3)
    assert_near(k[:, None], expected[1], roundings=3)


@pytest.mark.parametrize(
    ("name", "lengths", "drafts", "written"),
    [
        ("prefill_mla_write_cache", "seq_lens_encoder", False, [0, 3]),
        ("decode_mla_write_cache", "seq_lens_decoder", False, [1, 4]),
        ("decode_mla_write_cache", "seq_lens_decoder", True, [1, 3, 4]),
    ],
)
def test_mla_writes(rng, name, lengths, drafts, written):
    step, cache, rows = new_step(rng), normal(rng, 12, 1, BLOCK, 96), normal(rng, len(SLOTS), 1, 96)
    expected, chosen = cache.copy(), np.isin(SLOTS, written)
    expected[entries(step, SLOTS[chosen], POSITIONS[chosen])] = rows[chosen]
    given = dict(
        kv_nope=rows[:, 0, :64], kv_pe=rows[..., 64:], kv_cache=cache, seq_lens=step[lengths]
    )
    assert call(name, step, given, cache_quant_type_str="none", speculate_decoder=drafts) == []
    assert_equal(cache, expected, "float16")


@pytest.mark.parametrize("causal", [True, False])
def test_latent_attention(rng, causal):
    step, cache, q = (
        new_step(rng),
        normal(rng, 12, 1, BLOCK, 96),
        normal(rng, len(SLOTS), HEADS * 96),
    )
    given = dict(query=q, key_cache=cache, value_cache=cache, nope_size=64, softmax_scale=0.1)
    given |= dict(cache_quant_type_str="none", out_linear_in_scale=-1.0, causal=causal)
    (out,) = call("multi_head_latent_attention", step, given)
    expected = np.zeros((len(q), HEADS * 64))
    for slot in 1, 4:
        keys, own = wide(cache[held_by(step, slot)]), wide(q[slot == SLOTS]).reshape(-1, HEADS, 96)
        expected[slot == SLOTS] = attend(own, keys, keys[..., :64], 0.1, causal)
    assert_near(out, expected, roundings=4)
    for change in (
        dict(value_cache=cache.copy()),
        dict(query_bias=q),
        dict(cache_quant_type_str="x"),
    ):
        with pytest.raises(ValueError, match="does not take"):
            call("multi_head_latent_attention", step, given, change)
