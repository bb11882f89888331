import numpy as np
import pytest

import rtkernels as rk
from tests.migrating.page import assert_holds, assert_near, on_gpu, values
from tests.reference import hadamard, kv_cache, norm, quant, rope
from tests.reference.attention import attention
from tests.support import assert_close, device, host, normal

# A prompt, a chunk after a cached prefix, an idle slot, a decode, and a decode with drafts.
ENCODER, DECODER, THIS_TIME = np.array([[20, 7, 0, 0, 0], [0, 18, 11, 31, 5], [20, 7, 0, 1, 3]])
REQUESTS = np.repeat(np.arange(5), THIS_TIME)
POSITIONS = np.concatenate(
    [np.arange(n) + cached for n, cached in zip(THIS_TIME, DECODER, strict=True)]
)
TABLE = np.random.default_rng(0).permutation(10).reshape(5, 2)
TOKENS, BLOCK, HEADS, KV_HEADS, DIM = len(REQUESTS), 16, 4, 2, 64
SLOTS = TABLE[REQUESTS, POSITIONS // BLOCK] * BLOCK + POSITIONS % BLOCK


def place(page, num_tokens=TOKENS):
    lengths = device(DECODER, "int32"), device(THIS_TIME, "int32")
    return page.place_tokens(*lengths, device(TABLE, "int32"), BLOCK, num_tokens)


def angles(rotary_dim):
    inv_freq = 100.0 ** -np.linspace(0, 1, rotary_dim // 2)
    return rope.cos_sin_table(np.arange(2 * BLOCK), inv_freq).astype("float32")


def by_request(cache):
    """The keys of each request that is not idle, in an HND cache on the host."""
    lengths = (DECODER + THIS_TIME) * (THIS_TIME > 0)
    rows = cache[TABLE].swapaxes(2, 3).reshape(5, 2 * BLOCK, cache.shape[1], -1)
    return [own[:length] for own, length in zip(rows, lengths, strict=True)]


def attend(q, k_cache, v_cache, **options):
    requests = zip(by_request(k_cache), by_request(v_cache), strict=True)
    outs = [
        attention(q[i == REQUESTS], k, v, causal=True, **options)[0]
        for i, (k, v) in enumerate(requests)
    ]
    return np.concatenate(outs)


def random_cache(rng, element):
    """Integer codes get scales and zero points per channel, and FP8 gets scales per head."""
    x = normal(rng, (10, KV_HEADS, BLOCK, DIM), "float16", 1.5)
    if element is None:
        return x
    is_integer = element != "e4m3"
    format = rk.Format(element, (-1, 1, -1, 1 if is_integer else -1), zero_point=is_integer)
    cache = quant.quantize(host(x).astype("float32"), format)
    if element == "int4":  # FastDeploy's zero points are floats
        zeros = cache.zeros + rng.uniform(-0.5, 0.5, cache.zeros.shape).astype("float32")
        cache = rk.Quantized(cache.values, cache.scales, format, zeros=zeros)
    return quant.to_device(cache)


def rotate_and_write(rng, page, element, neox):
    """Gives the arguments, the rotated queries, and the caches that they should leave."""
    qkv = device(rng.uniform(-1.5, 1.5, (TOKENS, HEADS + 2 * KV_HEADS, DIM)), "float16")
    caches = [random_cache(rng, element) for _ in "kv"]
    halves = angles(DIM).reshape(-1, 2, 1, DIM // 2).swapaxes(0, 1)[:, None]
    cos_sin = page.rope_table(device(np.tile(halves, 2 if neox else 1)), DIM)
    q, k, v = np.split(host(qkv), [HEADS, HEADS + KV_HEADS], axis=1)
    q, k = (rope.rope(x, angles(DIM)[POSITIONS], interleaved=not neox) for x in (q, k))
    written = [
        kv_cache.write_cache(x, values(cache), SLOTS, layout="HND")
        for x, cache in zip((k, v), caches, strict=True)
    ]
    return (qkv, *caches, place(page), cos_sin), q, written


@pytest.mark.parametrize(
    ("element", "neox"),
    [
        (None, False),
        on_gpu(None, True),
        on_gpu("e4m3", False),
        on_gpu("int8", False),
        ("int4", True),
    ],
)
def test_append_attention(rng, page, element, neox):
    arguments, q, written = rotate_and_write(rng, page, element, neox)
    out = page.append_attention(*arguments, neox=neox)
    caches = arguments[1:3]
    for cache, expected in zip(caches, written, strict=True):
        assert_holds(cache, expected)
    assert_near(out, attend(q, *map(values, caches)), roundings=4)


@pytest.mark.parametrize("element", [None, on_gpu("int4")])
def test_gqa_rope_write_cache(rng, page, element):
    arguments, expected_q, written = rotate_and_write(rng, page, element, neox=False)
    q, *kv, cu_seqlens_k = page.gqa_rope_write_cache(*arguments, kv_token_num=85)
    assert_near(q, expected_q, roundings=1)
    assert host(cu_seqlens_k).tolist() == [0, 20, 45, 45, 77, 85]
    for x, cache, expected in zip(kv, arguments[1:3], written, strict=True):
        assert_holds(cache, expected)
        assert_close(x, np.concatenate(by_request(values(cache))))


def test_int32_input_and_int8_output(rng, page):
    sums, scales = rng.integers(-9999, 9999, (5, 64), "int32"), rng.random(64, "float32") / 5000
    bias, shifts, smooths = (normal(rng, 64, "float16") for _ in range(3))
    x = page.unpack_qkv(device(sums), device(scales), bias)
    assert_near(x, sums * scales + host(bias), roundings=1)
    codes = page.quantize_attention(x, shifts, smooths, in_scale=0.25).values
    expected = np.clip(127 * 0.25 * (host(x) + host(shifts)) * host(smooths), -128, 127)
    assert np.abs(host(codes) - expected).max() < 0.6


def test_smoothed_output(rng, page):
    arguments, q, written = rotate_and_write(rng, page, None, neox=False)
    out = page.append_attention(*arguments).reshape(TOKENS, -1)
    shifts, smooths = (normal(rng, HEADS * DIM, "float16") for _ in range(2))
    expected = attend(q, *written).reshape(TOKENS, -1)
    smoothed = page.smooth_attention(out, shifts, smooths)
    assert_near(smoothed, (expected + host(shifts)) * host(smooths), roundings=4)


def test_positions_and_prefill_mask(page):
    positions, mask = page.positions_and_prefill_mask(place(page, TOKENS + 1), device(ENCODER))
    assert host(positions).tolist() == [*POSITIONS, -1]
    assert host(mask).tolist() == [1] * 27 + [0] * 5


def test_read_requests_skips_tokens(rng, page):
    cache, lengths, skip = random_cache(rng, "int8"), [3, 0, 0, 20, 1], [15, 2, 0, 12, 0]
    k, _ = page.read_requests(
        cache, cache, device(TABLE), device(lengths), 24, device(skip), dtype="float16"
    )
    parts = zip(by_request(values(cache)), skip, lengths, strict=True)
    assert_close(k, np.concatenate([keys[start : start + n] for keys, start, n in parts]))


def test_split_qkv_rmsnorm_mrope(rng, page):
    x, sections = normal(rng, (5, 2 * (HEADS + KV_HEADS), DIM), "float16"), (6, 5, 5)
    weights = [normal(rng, DIM, "float16") for _ in "qk"]
    gathered = angles(32)[rng.integers(32, size=(5, 3))]
    *results, v, gate = page.split_qkv_rmsnorm_mrope(
        x, HEADS, KV_HEADS, *weights, device(gathered.reshape(5, -1)), sections
    )
    q, expected_gate, k, expected_v = np.split(host(x), [4, 8, 10], axis=1)
    cos_sin = rope.section_table(gathered.swapaxes(0, 1), sections)
    for result, heads, weight in zip(results, (q, k), weights, strict=True):
        assert_near(result, rope.rope(norm.rmsnorm(heads, host(weight)), cos_sin), roundings=1)
    assert_close(v, expected_v)
    assert_close(gate, expected_gate)


def test_latent_attention_leaves_prefills_zero(rng, page):
    query, cache = (
        normal(rng, (TOKENS, 3, 80), "float16"),
        normal(rng, (10, 1, BLOCK, 80), "float16"),
    )
    out = page.latent_attention(query, cache, place(page), device(ENCODER), 64, scale=0.1)
    expected = attend(host(query), host(cache), host(cache)[..., :64], scale=0.1)
    assert_near(out, expected * (ENCODER == 0)[REQUESTS, None, None], roundings=2)


def turned(x, rotary_dim=16):
    return rope.rope(x, angles(rotary_dim)[POSITIONS], interleaved=True)


def rotated(x):
    return hadamard.hadamard_transform(x, size=DIM, scale=DIM**-0.5)


@pytest.mark.parametrize("format", [on_gpu(None), rk.INT8_ROW])
def test_fused_mla_q(rng, page, format):
    q, gamma = normal(rng, (TOKENS, 96), "float16"), normal(rng, 96, "float16")
    weight_b = normal(rng, (3 * 48, 96), "float16", 0.1)
    weight_b = rk.quantize(weight_b, format) if format else weight_b
    weight_c = normal(rng, (3, 64, 32), "float16", 0.2)
    result = page.fused_mla_q(
        q, gamma, weight_b, weight_c, device(POSITIONS), device(angles(16)), format, format
    )
    x = norm.rmsnorm(host(q), host(gamma))
    x = quant.dequantize(quant.quantize(np.float32(np.float16(x)), format)) if format else x
    nope, pe = np.split((x @ values(weight_b).T).reshape(TOKENS, 3, 48), [32], axis=-1)
    absorbed = np.einsum("thn,hrn->thr", nope, host(weight_c))
    assert_holds(result, np.concatenate([absorbed, turned(pe)], axis=-1))


def headless_cache(width, block):
    """Zeros; with a block, int8."""
    if block is None:
        return device(np.zeros((10, BLOCK, width)), "float16")
    shape, format = (10, BLOCK, width), rk.Format("int8", block)
    grid = quant.grid_shape(format, shape)
    scales = np.linspace(0.08, 0.16, np.prod(grid), dtype="float32").reshape(grid)
    return rk.Quantized(device(np.zeros(shape, "int8")), device(scales), format)


def in_slots(rows):
    cache = np.zeros((10 * BLOCK, rows.shape[-1]))
    cache[SLOTS] = rows
    return cache.reshape(10, BLOCK, -1)


@pytest.mark.parametrize("block", [on_gpu(None), on_gpu((1, -1)), (-1, -1, 1)])
def test_fused_mla_kv(rng, page, block):
    kv, gamma = normal(rng, (TOKENS, 80), "float16"), normal(rng, 64, "float16")
    cache = page.fused_mla_kv(
        kv, gamma, device(POSITIONS), device(angles(16)), headless_cache(80, block), device(SLOTS)
    )
    latent, pe = norm.rmsnorm(host(kv)[:, :64], host(gamma)), turned(host(kv)[:, None, 64:])
    assert_holds(cache, in_slots(np.concatenate([latent, pe[:, 0]], axis=-1)))


@pytest.mark.parametrize(("at_front", "format"), [on_gpu(True, None), (False, rk.FP8_ROW)])
def test_fused_indexer_q(rng, page, at_front, format):
    x, w_q = normal(rng, (TOKENS, 96), "float16"), normal(rng, (3, DIM, 96), "float16", 0.1)
    result = page.fused_indexer_q(
        x, w_q, device(POSITIONS), device(angles(16)), rope_at_front=at_front, quant=format
    )
    q, start = np.einsum("ti,hdi->thd", host(x), host(w_q)), 0 if at_front else DIM - 16
    q[..., start:] = turned(q[..., start:])
    assert_holds(result, rotated(q))


@pytest.mark.parametrize("block", [on_gpu(None), (1, -1)])
def test_fused_indexer_k(rng, page, block):
    x = normal(rng, (TOKENS, 96), "float16")
    wk, wproj, gamma, beta = (normal(rng, n, "float16") for n in [(DIM, 96), (8, 96), DIM, DIM])
    where = device(POSITIONS), device(angles(16)), headless_cache(DIM, block), device(SLOTS)
    cache, head_weights = page.fused_indexer_k(x, wk, wproj, gamma, beta, *where)
    k = norm.layernorm(host(x) @ host(wk).T, host(gamma)) + host(beta)
    assert_holds(cache, in_slots(rotated(turned(k[:, None])[:, 0])))
    assert_near(head_weights, host(x) @ host(wproj).T, roundings=1)
