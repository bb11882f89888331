"""What is particular to the Hopper kernel: its queues, its ways of copying, and FP8 products."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.recording import record
from tests.ops.attention.batch import Batch
from tests.support import assert_close, assert_same_bits, device, host

# More pieces than SMs; tiles that both, one and no consumer has rows in; requests without keys.
UNEVEN = [(700, 700), (1, 900), (0, 40), (5, 0), (33, 260), (130, 100), (2, 1), (257, 1100)]


def planned(*arguments, **options):
    kernels = record(rk.attention, arguments, options, device=TYPICAL_DEVICES["sm_90a"])
    return [kernel.name for _, kernel in kernels]


def specs(queries, keys, head_dim=128):
    shapes = (queries, 32, head_dim), (keys, 8, head_dim), (keys, 8, head_dim)
    return [rk.Spec(shape, "bfloat16") for shape in shapes]


def test_choice_of_kernels():
    assert planned(*specs(4096, 4096)) == ["plan_pieces", "attention_sm90"]
    assert planned(*specs(64, 4096)) == ["plan_pieces", "attention_sm90", "merge_splits"]
    assert planned(*specs(1, 4096), batch_invariant=True) == ["plan_pieces", "attention_sm90"]
    assert "attention_sm90" not in planned(*specs(1, 4096))
    assert "attention_sm90" not in planned(*specs(4096, 4096, head_dim=512))


@pytest.mark.parametrize(
    "format", [rk.Format("int4", (1, -1)), rk.Format("int8", (-1, 1, 1)), rk.NVFP4], ids=str
)
def test_prefill_over_any_codes_takes_it(format):
    def prefill(q, k, v):
        rk.attention(q, rk.quantize(k, format), rk.quantize(v, format))

    kernels = record(prefill, specs(4096, 4096), {}, device=TYPICAL_DEVICES["sm_90a"])
    assert kernels[-1][1].name == "attention_sm90"


@pytest.mark.hopper
@pytest.mark.parametrize("page_size", [1, 8, 16, 96])
def test_pages_by_gather_and_by_box(rng, page_size):
    batch = Batch(rng, UNEVEN, heads=(12, 4), dims=(128, 128))
    batch.check(batch.paged(page_size, layout="HND" if page_size == 8 else "NHD", layer=1))


@pytest.mark.hopper
@pytest.mark.parametrize("dims", [(64, 64), (192, 128), (192, 192), (256, 256), (72, 40)])
def test_every_shape_of_tile(rng, dims):
    batch = Batch(rng, UNEVEN, heads=(4, 4), dims=dims, dtype="float16")
    batch.check(batch.ragged(), causal=True)


@pytest.mark.hopper
def test_split_keys(rng):
    batch = Batch(
        rng, [(1, 30000), (70, 9000), (3, 50), (200, 1100)], heads=(4, 2), dims=(128, 128)
    )
    sinks = device(rng.standard_normal(4) + 8, "float32")
    batch.check(batch.paged(), sinks=sinks)
    batch.check(batch.paged(), window=(5000, 0))


@pytest.mark.hopper
def test_more_requests_than_the_plan_has_threads(rng):
    lengths = zip(rng.integers(0, 4, 600) ** 3, rng.integers(0, 300, 600), strict=True)
    batch = Batch(rng, list(lengths), heads=(4, 1), dims=(128, 128))
    batch.check(batch.paged())


@pytest.mark.hopper
def test_scores_that_keep_growing(rng):
    """The peak moves at some tiles and lags at others."""
    batch = Batch(rng, [(100, 1500)], heads=(4, 4), dims=(64, 64), dtype="float16")
    batch.q.values[0][..., 0] = rng.integers(-8, 9, (100, 4))
    batch.k.values[0][..., 0] = np.arange(1500)[:, None] // 16
    batch.check(batch.ragged(), causal=True)


@pytest.mark.hopper
def test_bits_do_not_depend_on_which_block_draws_a_piece(rng):
    arguments = Batch(rng, UNEVEN * 3, heads=(12, 4), dims=(128, 128)).paged(layer=1)
    first = rk.paged_attention(**arguments)
    for _ in range(10):
        assert_same_bits(rk.paged_attention(**arguments), first)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("quant", "dtype", "dims", "page_size"),
    [
        (("e4m3", "head"), "bfloat16", (128, 128), 16),
        (("int8", "tensor"), "float16", (256, 256), 1),
        (("e5m2", "head"), "bfloat16", (176, 48), 16),
        (("int8", "token"), "bfloat16", (128, 128), 16),
        (("e4m3", "token"), "float16", (256, 256), 32),
    ],
)
def test_codes_that_widen(rng, quant, dtype, dims, page_size):
    batch = Batch(rng, UNEVEN, heads=(8, 2), dims=dims, dtype=dtype, quant=quant)
    batch.check(batch.paged(page_size, layer=1))


@pytest.mark.hopper
@pytest.mark.parametrize(("quant", "dims"), [("e4m3", (128, 128)), ("e5m2", (176, 48))])
def test_bfloat16_queries_of_any_size_meet_codes(rng, quant, dims):
    """They are multiplied as float16, whose range is far smaller."""
    batch = Batch(rng, UNEVEN, heads=(8, 2), dims=dims, quant=(quant, "head"))
    ordinary = batch.q.values
    for size in 2.0**-60, 2.0**60:
        batch.q.values = [
            q * size * 2.0 ** rng.integers(-40, 1, (*q.shape[:2], 1)) for q in ordinary
        ]
        batch.q.values[0][3] = 0
        batch.check(batch.paged(layer=1), scale=0.1 / size)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_scales_for_each_token_without_pages_and_with_split_keys(rng, dtype):
    lengths = [(1, 9000), (70, 5000), (3, 50), (200, 1100)]
    batch = Batch(rng, lengths, dims=(64, 64), dtype=dtype, quant=("e5m2", "token"))
    sinks = device(rng.standard_normal(4) + 8, "float32")
    batch.check(batch.ragged(), causal=True, softcap=5.0, window=(4000, 0), sinks=sinks)


def fp8_errors(batch, arguments, **options):
    """Relative to the results' size. Each weight is rounded to e4m3, by up to a sixteenth."""
    function = rk.paged_attention if "block_table" in arguments else rk.attention
    out, lse = function(**arguments, **options, return_lse=True)
    expected, expected_lse, magnitude = batch.expected(**options)
    assert_close(out, expected, atol=magnitude / 10)
    assert_close(lse, expected_lse, atol=0.05)
    return np.linalg.norm(host(out) - expected) / np.linalg.norm(expected)


@pytest.mark.hopper
@pytest.mark.parametrize(("page_size", "dims"), [(16, (128, 128)), (1, (192, 80))])
def test_fp8(rng, page_size, dims):
    quant = dict(quant=("e4m3", "head"), q_quant=("e4m3", "token"))
    batch = Batch(rng, UNEVEN, heads=(8, 2), dims=dims, **quant)
    assert fp8_errors(batch, batch.paged(page_size), causal=True) < 0.035


@pytest.mark.hopper
def test_fp8_sums_over_many_keys(rng):
    """Tensor cores keep few bits of an FP8 sum, so small terms must not join a large one there."""
    quant = dict(quant=("e4m3", "tensor"), q_quant=("e4m3", "tensor"))
    batch = Batch(rng, [(70, 131072)], heads=(1, 1), dims=(128, 128), **quant)
    for values in batch.v.codes + batch.v.values:
        np.abs(values, out=values)
    assert fp8_errors(batch, batch.ragged(), max_seqlen_k=1) < 0.01  # the hint prevents a split
