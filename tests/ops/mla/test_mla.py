from pathlib import Path

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.mla.sm90 import decode as mla_sm90
from rtkernels.ops.mla.sm90.decode import Division
from tests.ops.attention.batch import Batch, spoil_pages
from tests.ops.mla.headless import without_heads
from tests.support import (
    HALVES,
    Padded,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    normal,
)

SCALE = 192**-0.5
MIXED = [(1, 150), (3, 70), (0, 9), (4, 2), (1, 0), (1, 5), (1, 1), (2, 64)]


class LatentBatch(Batch):
    """Attention with one KV head, whose values are the first columns of its keys."""

    def __init__(self, rng, lengths, *, heads=16, dims=(512, 64), split=False, **types):
        self.latent_dim, self.split = dims[0], split
        super().__init__(rng, lengths, heads=(heads, 1), dims=(sum(dims), 8), **types)
        self.v = self.k

    def expected(self, **options):
        out, lse, magnitude = super().expected(**options)
        return out[..., : self.latent_dim], lse, magnitude[..., : self.latent_dim]

    def function(self, q, k_cache, v_cache, layout, **options):
        cache = without_heads(k_cache)
        if self.split:
            parts = np.split(fetch(cache), [self.latent_dim], axis=-1)
            cache, options["pe_cache"] = map(device, parts)
        return rk.mla_attention(*self.parts(q), cache, **options)

    def parts(self, q):
        if isinstance(q, rk.Quantized):
            latent, pe = self.parts(q.values)
            return rk.Quantized(latent, q.scales, q.format), pe
        pe = q[..., self.latent_dim :]
        return q[..., : self.latent_dim], pe if pe.size else None

    def check(self, arguments, **options):
        return super().check(arguments, function=self.function, scale=SCALE, **options)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("page_size", [1, 7, 16, 64])
def test_mixed_batch(rng, page_size, split):
    batch = LatentBatch(rng, MIXED, heads=5, split=split)
    batch.check(batch.paged(page_size, csr=split, index_dtype="int64" if split else "int32"))


@pytest.mark.parametrize(
    ("page_size", "heads", "quant"),
    [(1, 5, None), (16, 5, None), (16, 70, None), (16, 5, ("e4m3", "token"))],
)
def test_keys_of_bad_pages_are_not_seen(rng, page_size, heads, quant):
    batch = LatentBatch(rng, [(1, 300), (1, 20), (2, 70)], heads=heads, quant=quant)
    arguments = batch.paged(page_size)
    batch.check(arguments, modify=spoil_pages(rng, arguments))


def test_minus_one_skips_a_selected_token_even_in_check_mode(rng, monkeypatch):
    monkeypatch.setenv("RTKERNELS_CHECK", "1")
    q, cache = normal(rng, (1, 5, 576), "bfloat16"), normal(rng, (11, 1, 576), "bfloat16")

    def attend(*selected):
        lists = device([selected], "int32"), device([len(selected)], "int32")
        return rk.mla_attention(q[..., :512], q[..., 512:], cache, *lists, scale=SCALE)

    np.testing.assert_allclose(host(attend(-1, 3, -1, 7, -1)), host(attend(3, 7)), atol=0.02)
    with pytest.raises(ValueError, match=r"block_table\[0, 1\] is -2; expected at least -1"):
        attend(3, -2)


def test_padding_and_nan_among_codes(rng):
    batch = LatentBatch(rng, [(1, 70), (2, 5)], heads=5, quant=("e4m3", "token"))
    arguments = batch.paged()
    arguments["cu_seqlens_q"][-1] -= 1
    assign(arguments["k_cache"].values[int(host(arguments["block_table"])[0, 1]), 2, 0, 9:10], 0x7F)
    out, lse = map(host, batch.function(**arguments, scale=SCALE, return_lse=True))
    assert np.isnan(out[0]).all()
    assert np.isfinite(out[1]).all()
    assert (out[2] == 0).all()
    assert np.isneginf(lse[2]).all()


@pytest.mark.parametrize(("dims", "quant"), [((100, 6), None), ((27, 1), ("int8", "channel"))])
def test_widths_of_any_size(rng, dims, quant):
    batch = LatentBatch(rng, [(1, 70), (3, 5)], heads=5, dims=dims, quant=quant)
    batch.check(batch.paged())


def test_scales_per_channel(rng):
    batch = LatentBatch(rng, [(1, 70), (3, 5)], heads=5, quant=("int8", "channel"))
    batch.check(batch.paged(64))


@pytest.mark.parametrize("heads", [1, 16, 40, 128])
def test_decode(rng, heads):
    batch = LatentBatch(rng, [(1, 70), (1, 0), (1, 5)], heads=heads)
    batch.check(batch.decode(64))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("heads", "requests"), [(16, 1), (16, 150), (128, 7)])
def test_long_requests(rng, heads, requests, dtype):
    lengths = [
        (int(rng.integers(1, 3)), int(n)) for n in rng.integers(0, 6000 // requests + 200, requests)
    ]
    batch = LatentBatch(rng, lengths, heads=heads, dtype=dtype)
    batch.check(batch.paged(32))


@pytest.mark.hopper
@pytest.mark.usefixtures("_all_sms")
def test_requests_of_several_tiles(rng):
    """On Hopper, pairs of blocks take them, and batch invariance holds against single blocks."""
    batch = LatentBatch(rng, [(1, 300), (9, 130), (3, 2), (0, 5), (2, 700)], heads=40)
    call = batch.paged()
    batch.check(call, window=(150, 0))
    paired, _ = batch.check(call, batch_invariant=True)
    single, _ = batch.check(call, batch_invariant=True, max_seqlen_q=1)
    assert_same_bits(paired, single)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("division", "quant"),
    [
        (Division(), ("e4m3", "tensor")),
        (Division(key_peers=2), None),
        (Division(key_peers=8), ("e4m3", "token")),
        (Division(workers=60, tile_parts=5), None),
        (Division(workers=60), ("e5m2", "tensor")),
        (Division(row_peers=2, workers=30), None),
    ],
    ids=str,
)
def test_every_division_of_work(rng, monkeypatch, division, quant):
    monkeypatch.setattr(mla_sm90, "choose_division", lambda *_: division)
    lengths = [(1, 3000), (0, 5), (4, 130), (1, 0), (2, 700), (1, 64)]
    batch = LatentBatch(rng, lengths, heads=40, quant=quant)
    batch.check(batch.paged(), sinks=normal(rng, 40, "float32"))


def test_other_widths_and_prefill(rng):
    batch = LatentBatch(rng, [(40, 90), (1, 33)], heads=3, dims=(72, 24), dtype="float16")
    batch.check(batch.paged(), causal=False)


@pytest.mark.parametrize("quant", [("e4m3", "tensor"), ("e4m3", "token"), ("int8", "token")])
def test_quantized_cache(rng, quant):
    batch = LatentBatch(rng, MIXED, heads=5, quant=quant)
    batch.check(batch.paged())


def test_options(rng):
    batch = LatentBatch(rng, [(3, 200), (3, 2), (3, 70)], heads=5)
    tree = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool)

    def modify(request, scores, positions, keys):
        columns = keys[0] - positions[0]
        return np.where((columns < 0) | tree[:, columns.clip(0)], scores, -np.inf)

    arguments = batch.paged(layer=1) | dict(layer=device(1, "int32"))
    batch.check(
        arguments | dict(mask=device(np.tile(tree, (3, 1))), mask_new_keys=True),
        modify=modify,
        window=(100, 0),
        softcap=2.0,
        sinks=normal(rng, 5, "float32"),
    )


def _decode(rng, requests=3, heads=5):
    return dict(
        q_nope=normal(rng, (requests, heads, 512), "bfloat16"),
        q_pe=normal(rng, (requests, heads, 64), "bfloat16"),
        cache=normal(rng, (8, 32, 576), "bfloat16"),
        block_table=device(rng.integers(0, 8, (requests, 6)), "int32"),
        seq_lens=device([190, *[40] * requests][:requests], "int32"),
        scale=SCALE,
    )


def test_batch_invariance(rng):
    many = _decode(rng)
    alone = {name: x[:1] if name not in ("cache", "scale") else x for name, x in many.items()}
    results = (rk.mla_attention(**call, batch_invariant=True)[0] for call in (many, alone))
    assert_same_bits(*results)


class CopyLate(rk.Op):
    source: rk.Spec
    destination: rk.Spec

    def check(self):
        return self.destination

    def plan(self, result, device):
        kernel = rk.Kernel(Path(__file__).parents[2] / "kernels" / "copy_late.cu", THREADS=32)
        return [rk.Launch(kernel, grid=1, params=dict(vars(self), count=result.size))]


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["seq_lens", "block_table"])
def test_indices_that_the_prior_kernel_still_writes(rng, name):
    """Blocks read them early, to prefetch keys, and must not keep what they saw."""
    call = _decode(rng)
    expected = rk.mla_attention(**call)
    late = device(np.ones(call[name].shape), "int32")
    CopyLate.call(call[name], late)
    assert_same_bits(rk.mla_attention(**call | {name: late}), expected)


@pytest.mark.parametrize("shift", [0, 1])
def test_views(rng, shift):
    call = _decode(rng)
    out = Padded((3, 5, 512), "bfloat16", shift=shift)
    views = {
        name: assign(Padded(call[name].shape, "bfloat16", shift=shift).array, host(call[name]))
        for name in ("q_nope", "q_pe", "cache")
    }
    rk.mla_attention(**call | views, out=out.array)
    np.testing.assert_allclose(host(out.array), host(rk.mla_attention(**call)), atol=0.02)
    out.assert_padding_untouched()


def test_far_pages(rng):
    call, first = _decode(rng), 300_000
    with huge((first + 8, 32, 576), "bfloat16") as cache:
        assign(cache[first:], host(call["cache"]))
        far = dict(cache=cache, block_table=call["block_table"] + first)
        assert_same_bits(rk.mla_attention(**call | far), rk.mla_attention(**call))


def test_no_requests(rng):
    assert rk.mla_attention(**_decode(rng, requests=0)).shape == (0, 5, 512)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("q_nope", (3, 5, 520), "bfloat16", "q_nope has heads of 520"),
        ("q_pe", (3, 5, 136), "bfloat16", "q_pe has heads of 136"),
        ("q_pe", (3, 4, 64), "bfloat16", "q_pe has shape"),
        ("q_pe", (3, 5, 64), "float16", "q_pe has dtype"),
        ("cache", (8, 32, 512), "bfloat16", r"cache has shape .*576\]"),
        ("cache", (8, 32, 576), "float16", "cache has dtype"),
        ("pe_cache", (8, 32, 64), "bfloat16", r"cache has shape .*512\]"),
        ("seq_lens", (2,), "int32", "seq_lens has shape"),
    ],
)
def test_wrong_arguments(rng, name, shape, dtype, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rk.mla_attention(**_decode(rng) | {name: device(np.zeros(shape), dtype)})
