"""Latent attention without a rotary part, at other widths, on FP8 and on compressed rows."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.mla.sm90 import decode as mla_sm90
from rtkernels.ops.mla.sm90.decode import Division
from tests.ops.attention.batch import rounded, spoil_pages
from tests.ops.mla.test_mla import MIXED, SCALE, LatentBatch
from tests.support import assert_same_bits, device, fetch, host, normal

E4M3 = "float8_e4m3fn"


@pytest.mark.parametrize(
    ("dims", "quant"),
    [
        ((512, 0), None),
        ((256, 64), None),
        ((256, 0), ("e4m3", "token")),
        ((40, 0), ("int8", "channel")),
    ],
    ids=str,
)
def test_widths_with_sinks(rng, dims, quant):
    batch = LatentBatch(rng, MIXED, heads=5, dims=dims, quant=quant)
    batch.check(batch.paged(), sinks=normal(rng, 5, "float32"))


@pytest.mark.parametrize(
    ("division", "page_size", "dims"),
    [
        (Division(row_peers=2, workers=30), 16, (512, 64)),
        pytest.param(Division(key_peers=2), 1, (256, 0), marks=pytest.mark.hopper),
    ],
    ids=str,
)
def test_fp8_queries(rng, monkeypatch, division, page_size, dims):
    """Hopper's FP8 products cut a sum to 14 bits at each of 18 steps, and scores here reach 16."""
    monkeypatch.setattr(mla_sm90, "choose_division", lambda *_: division)
    types = dict(quant=("e4m3", "tensor"), q_quant=("e4m3", "token"))
    batch = LatentBatch(rng, [(1, 700), *MIXED], heads=20, dims=dims, **types)
    arguments = batch.paged(page_size)
    options = dict(modify=spoil_pages(rng, arguments), sinks=normal(rng, 20, "float32"))
    batch.check(arguments, score_error=18 * 2**-14 * 16, **options)


def packed(codes, scales, pe):
    parts = codes.astype(E4M3), scales.astype("float32"), pe.astype("bfloat16")
    return np.concatenate([np.ascontiguousarray(part).view("uint8") for part in parts], axis=-1)


class PackedBatch(LatentBatch):
    """Its scales are powers of two, so that bfloat16 holds the latents exactly."""

    def __init__(self, rng, lengths, **sizes):
        super().__init__(rng, lengths, **sizes)
        for keys in self.k.values:
            steps = 2.0 ** rng.integers(-2, 1, (len(keys), 1, 4)).repeat(128, -1)
            keys[..., :512] = rounded(keys[..., :512], E4M3) * steps

    def function(self, q, k_cache, v_cache, layout, **options):
        latent, pe = np.split(host(k_cache)[..., 0, :], [512], axis=-1)
        groups = latent.reshape(*latent.shape[:-1], 4, 128)
        scales = 2 ** np.ceil(np.log2(np.abs(groups).max(-1) / 448))
        rows = packed((groups / scales[..., None]).reshape(latent.shape), scales, pe)
        return rk.mla_attention(*self.parts(q), device(rows), **options)


@pytest.mark.parametrize(("page_size", "pe_dim"), [(64, 64), (1, 0)])
def test_packed_rows(rng, page_size, pe_dim):
    batch = PackedBatch(rng, [(1, 300), (1, 20), *MIXED], heads=5, dims=(512, pe_dim))
    arguments = batch.paged(page_size)
    batch.check(arguments, modify=spoil_pages(rng, arguments))


@pytest.mark.parametrize("pe_dim", [64, 0])
def test_packed_rows_get_the_codes_of_quantize(rng, pe_dim):
    rows, slots = normal(rng, (3, 512 + pe_dim), "bfloat16"), [5, -1, 2]
    latent, pe = rows[:, :512], rows[:, 512:]
    cache = device(np.full((2, 2, 4, 528 + 2 * pe_dim), 7), "uint8")
    result = rk.write_mla_cache(latent, pe if pe_dim else None, cache, device(slots), layer=1)
    assert result is cache
    groups = rk.quantize(latent, rk.FP8_GROUP)
    expected = np.full((2, 8, cache.shape[-1]), 7, "uint8")
    expected[1, [5, 2]] = packed(fetch(groups.values).view(E4M3), host(groups.scales), host(pe))[
        ::2
    ]
    np.testing.assert_array_equal(fetch(cache).reshape(expected.shape), expected)


def test_compressed_rows_are_seen_from_their_last_token_on(rng, monkeypatch):
    ratio, tokens = 4, [(1, 603), (9, 9), (2, 3), (0, 9), (7, 262), (1, 67)]
    batch = LatentBatch(rng, [(q, n // ratio) for q, n in tokens], heads=5, dims=(512, 0))
    arguments = batch.paged(spare=0) | dict(seq_lens=device([n for _, n in tokens], "int32"))

    def hide_unfinished(request, scores, _, keys):
        queries, length = tokens[request]
        seen = np.arange(length - queries, length)[:, None] + 1
        return np.where(keys < seen // ratio, scores, -np.inf)

    expected = batch.expected
    batch.expected = lambda **options: expected(**options | dict(causal=False))
    monkeypatch.setenv("RTKERNELS_CHECK", "1")
    batch.check(arguments, modify=hide_unfinished, compress_ratio=ratio)


def test_an_unfinished_row_needs_no_page(rng):
    q, cache = normal(rng, (1, 5, 512), "bfloat16"), normal(rng, (1, 16, 512), "bfloat16")
    options = dict(scale=SCALE, compress_ratio=4)
    results = [
        rk.mla_attention(q, None, cache, device([[0]], "int32"), device([n], "int32"), **options)
        for n in (64, 67, 9999)
    ]
    assert_same_bits(results[0], results[1])
    assert_same_bits(results[0], results[2])


def test_wrong_arguments(rng):
    q, cache = normal(rng, (1, 5, 576), "bfloat16"), normal(rng, (2, 16, 576), "bfloat16")
    lists = dict(block_table=device([[0]], "int32"), seq_lens=device([3], "int32"))
    call = dict(q_nope=q[..., :512], q_pe=q[..., 512:], cache=cache, scale=SCALE, **lists)
    rows, codes = device(np.zeros((2, 16, 672)), "uint8"), rk.quantize(q[..., :512], rk.FP8_ROW)
    for change, message in [
        (dict(q_pe=None), r"cache has shape .*512\]"),
        (dict(q_pe=None, pe_cache=cache), "q_pe is None"),
        (dict(q_nope=codes), "q_pe has dtype bfloat16"),
        (dict(q_nope=codes, q_pe=None), "q_nope is Quantized, but cache is not"),
        (dict(cache=rows), r"cache has shape .*656\]"),
        (dict(cache=rows[..., 8:664]), "aligned to 16 bytes"),
        (dict(cache=rows[..., :656], pe_cache=cache), "the rows hold both parts"),
        (dict(cache=rows, q_nope=q[..., :256]), r"for 256 \+ 64 channels"),
        (dict(compress_ratio=0), "compress_ratio is 0"),
        (dict(compress_ratio=4, window=(5, 0)), "compress_ratio is 4; with window"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rk.mla_attention(**call | change)
