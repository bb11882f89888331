"""Norms, activations, rope, cache writes and bit packing."""

import numpy as np
import pytest
import torch

import rtkernels as rk
from rtkernels.compat import flashinfer
from tests.compat.flashinfer.requests import PAGE_SIZE, Requests, offsets
from tests.compat.support import assert_close, host, ints, normal, tensor
from tests.reference import activation, norm, rope


@pytest.mark.parametrize(("prefix", "offset"), [("", 0), ("gemma_", 1)])
def test_norms(rng, prefix, offset):
    x, residual, weight = normal(rng, 3, 64), normal(rng, 3, 64), normal(rng, 64)
    out = torch.empty_like(x)
    assert getattr(flashinfer, f"{prefix}rmsnorm")(x, weight, 0.5, out) is out
    assert_close(out, norm.rmsnorm(host(x), host(weight), eps=0.5, weight_offset=offset))
    total = host(x) + host(residual)
    assert getattr(flashinfer, f"{prefix}fused_add_rmsnorm")(x, residual, weight) is None
    assert_close(residual, total)
    assert_close(x, norm.rmsnorm(total, host(weight), weight_offset=offset), rtol=2**-7)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_activations(rng, name):
    x = normal(rng, 2, 3, 64, dtype=torch.float16, scale=2)
    y = getattr(flashinfer, f"{name}_and_mul")(x)
    assert_close(y, activation.gated_activation(host(x), activation=name), atol=1e-5)


def llama31_frequencies(rotary_dim, scale=8, theta=5e5, low=1, high=4, context=8192):
    base = theta ** -np.arange(0, 1, 2 / rotary_dim)
    smooth = np.clip((context * base / (2 * np.pi) - low) / (high - low), 0, 1)
    return smooth * base + (1 - smooth) * base / scale


@pytest.mark.parametrize("suffix", ["", "_inplace", "_pos_ids", "_pos_ids_inplace"])
@pytest.mark.parametrize(
    ("name", "options", "inv_freq"),
    [
        ("apply_rope", (), 1e4 ** -np.arange(0, 1, 2 / 32)),
        ("apply_rope", (16, True, 3, 100), 100 ** -np.arange(0, 1, 2 / 16) / 3),
        ("apply_llama31_rope", (), llama31_frequencies(32)),
        (
            "apply_llama31_rope",
            (16, True, 4, 1e4, 2, 8, 512),
            llama31_frequencies(16, 4, 1e4, 2, 8, 512),
        ),
    ],
)
def test_ropes(rng, name, options, inv_freq, suffix):
    q, k = normal(rng, 6, 3, 32).split([2, 1], dim=1)
    positions = [7, 8, 100000, 100001, 100002, 0]  # the last row is in no request
    table = rope.cos_sin_table(positions, inv_freq)
    expected = [rope.rope(host(x), table, interleaved=bool(options)) for x in (q, k)]
    where = [ints(positions)] if "pos_ids" in suffix else [offsets([2, 0, 3]), ints([7, 9, 100000])]
    results = getattr(flashinfer, name + suffix)(q, k, *where, *options)
    assert (results is None) == ("inplace" in suffix)
    for result, wanted in zip(results or (q, k), expected, strict=True):
        assert_close(result, wanted, atol=1e-5)


@pytest.mark.parametrize(("suffix", "is_neox"), [("", True), ("_inplace", False)])
def test_rope_by_table(rng, suffix, is_neox):
    q, k = normal(rng, 3, 96).split([64, 32], dim=1)
    table, positions = normal(rng, 9, 16, dtype=torch.float32), [8, 0, 3]
    heads = (host(x).reshape(3, -1, 32) for x in (q, k))
    expected = [rope.rope(x, host(table)[positions], interleaved=not is_neox) for x in heads]
    function = getattr(flashinfer, f"apply_rope_with_cos_sin_cache{suffix}")
    results = function(tensor(positions), q, k, 32, table, is_neox)
    for result, wanted in zip(results or (q, k), expected, strict=True):
        assert_close(result, wanted.reshape(3, -1), atol=1e-5)


def all_tokens(requests):
    seq_lens = flashinfer.get_seq_lens(requests.table[0], requests.table[2], PAGE_SIZE)
    assert seq_lens.tolist() == requests.keys
    return flashinfer.get_batch_indices_positions(requests.kv_indptr, seq_lens, len(requests.k))


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


@pytest.mark.parametrize("form", ["NHD", "HND", "pair", "fp8"])
def test_append(rng, form):
    requests = Requests(rng, [(0, 9), (0, 0), (0, 4)])
    indptr, indices, last = requests.table
    k, v, full = requests.k, requests.v, requests.cache
    cache = torch.full_like(full, np.nan)
    if form == "fp8":  # the same bytes as twice as many codes, of every kind
        k, v, full, cache = (x.view(torch.float8_e4m3fn) for x in (k, v, full, cache))
    given = {"HND": cache.transpose(2, 3), "pair": tuple(cache.unbind(1))}.get(form, cache)
    layout = "HND" if form == "HND" else "NHD"
    flashinfer.append_paged_kv_cache(
        k, v, *all_tokens(requests), given, indices, indptr, last, layout
    )
    assert same_bits(cache, full)


def test_append_latents(rng):
    requests = Requests(rng, [(0, 9), (0, 4)], heads=(1, 1))
    indptr, indices, last = requests.table
    cache = torch.full_like(requests.cache, np.nan)
    rows, caches = (requests.k[:, 0], requests.v[:, 0]), cache[:, :, :, 0].unbind(1)
    flashinfer.append_paged_mla_kv_cache(
        *rows, *all_tokens(requests), *caches, indices, indptr, last
    )
    assert same_bits(cache, requests.cache)


def test_appended_tokens_take_the_last_positions():
    found = flashinfer.get_batch_indices_positions(offsets([2, 0, 1]), ints([5, 3, 9]), 3)
    assert [x.tolist() for x in found] == [[0, 0, 2], [3, 4, 8]]


@pytest.mark.parametrize("options", [{}, {"bitorder": "little"}])
def test_packing_bits(rng, options):
    bits, lengths = rng.random(30) < 0.5, [3, 0, 16, 11]
    assert flashinfer.packbits(tensor(bits), **options).tolist() == list(
        np.packbits(bits, **options)
    )
    packed, starts = flashinfer.segment_packbits(tensor(bits), offsets(lengths), **options)
    segments = np.split(bits, np.cumsum(lengths))
    assert packed.tolist() == [byte for own in segments for byte in np.packbits(own, **options)]
    assert starts.tolist() == [0, 1, 1, 3, 5]


def test_next_positive_power_of_2():
    sizes = [-3, 0, 1, 2, 3, 64, 65]
    assert list(map(flashinfer.next_positive_power_of_2, sizes)) == [1, 1, 1, 2, 4, 64, 128]


def test_kernels_can_be_built_ahead(rng):
    assert flashinfer.jit.precompile(flashinfer.rmsnorm, normal(rng, 3, 64), normal(rng, 64)) == 1


def test_tuning_nests(monkeypatch):
    events = []

    class Block:
        def __enter__(self):
            events.append("on")

        def __exit__(self, *_):
            events.append("off")

    monkeypatch.setattr(rk, "autotune", Block)
    with flashinfer.autotune(False), flashinfer.autotune(), flashinfer.autotune(True):
        assert events == ["on"]
        with flashinfer.autotune(False):
            assert events == ["on", "off"]
        assert events == ["on", "off", "on"]
    assert events == ["on", "off", "on", "off"]
