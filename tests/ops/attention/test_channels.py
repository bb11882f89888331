"""int4 codes, scales per channel and zero points."""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import MIXED, Batch, Operand
from tests.support import device, fetch, host, normal, ones

# The last word is the dtype of the zero points.
INT4_ZEROS, INT8_ZEROS = ("int4", "channel", "int8"), ("int8", "channel", "int8")
INT4_FRACTIONS = ("int4", "channel", "float32")
DECODE = [(1, 500), (1, 0), (1, 17)]


def batch_of(rng, lengths, k_quant, v_quant, *, heads=(4, 2), dims=(128, 128), dtype, **options):
    batch = Batch(rng, lengths, heads=heads, dims=dims, dtype=dtype, quant=k_quant, **options)
    batch.v = Operand(rng, batch.key_counts, heads[1], dims[1], dtype, v_quant)
    return batch


@pytest.mark.parametrize(
    ("dtype", "dims", "k_quant", "v_quant", "layout"),
    [
        ("bfloat16", (128, 128), INT4_ZEROS, INT4_ZEROS, "HND"),
        ("bfloat16", (128, 128), INT4_FRACTIONS, INT4_FRACTIONS, "NHD"),
        ("float16", (24, 80), ("int4", "token"), ("int4", "head", "int8"), "NHD"),
        ("float16", (24, 80), ("int4", "token"), ("int4", "head", "float32"), "HND"),
        ("float16", (64, 64), INT8_ZEROS, ("int8", "token"), "NHD"),
    ],
)
def test_mixed_batch(rng, dtype, dims, k_quant, v_quant, layout):
    batch = batch_of(rng, MIXED, k_quant, v_quant, dims=dims, dtype=dtype)
    batch.check(batch.paged(layout=layout, layer=1), sinks=normal(rng, 4, "float32", 3))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [DECODE, [(1, 4500)] + [(1, 9)] * 70, [(150, 400)]], ids=len)
@pytest.mark.parametrize(
    ("dtype", "dims", "k_quant", "v_quant"),
    [
        ("bfloat16", (128, 128), INT4_FRACTIONS, INT4_ZEROS),
        ("float16", (256, 256), ("int4", "token"), ("int4", "token")),
        ("bfloat16", (128, 128), ("e4m3", "channel"), ("e4m3", "head")),
    ],
)
def test_long_requests(rng, lengths, dtype, dims, k_quant, v_quant):
    batch = batch_of(rng, lengths, k_quant, v_quant, dims=dims, dtype=dtype)
    batch.check(batch.paged())


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("dims", "k_quant", "v_quant"),
    [
        ((128, 128), ("int4", "token"), ("int4", "token")),
        ((160, 96), ("int4", "head", "int8"), INT4_FRACTIONS),
    ],
)
def test_prefill_with_split_keys_and_growing_scores(rng, dims, k_quant, v_quant):
    lengths = [(1, 3000), (70, 2100), (5, 0), (130, 100)]
    batch = batch_of(rng, lengths, k_quant, v_quant, dims=dims, dtype="bfloat16")
    batch.check(batch.paged(), scale=0.5, sinks=normal(rng, 4, "float32", 3))


def test_quantized_queries_without_pages_and_with_a_soft_cap(rng):
    quant = ("e5m2", "channel")
    batch = batch_of(
        rng, [(5, 70)], quant, quant, dims=(32, 32), dtype="float16", q_quant=("e5m2", "token")
    )
    batch.check(batch.ragged(), softcap=3.0, out_dtype="float16")


def test_wide_heads_at_any_alignment(rng):
    batch = batch_of(rng, [(2, 40)], INT4_ZEROS, INT4_ZEROS, dims=(264, 512), dtype="float16")
    arguments = batch.ragged()
    k = arguments["k"]
    shifted = device(np.pad(fetch(k.values), [(0, 0), (0, 0), (1, 0)]))[..., 1:]
    batch.check(arguments | dict(k=rk.Quantized(shifted, k.scales, k.format, zeros=k.zeros)))


def test_a_row_that_sees_only_its_sink_gives_zeros(rng):
    batch = batch_of(rng, MIXED, INT4_ZEROS, INT4_ZEROS, dtype="bfloat16")
    out = rk.paged_attention(**batch.paged(), sinks=ones(4, dtype="float32"))
    assert not host(out)[sum(batch.query_counts[:5])].any()


def keys(element="int8", block=(-1, 1, 1), scales=(2, 64), zeros=False):
    values = ones(5, 2, 32, dtype="uint8") if element == "int4" else ones(5, 2, 64, dtype="int8")
    zeros = ones(*scales, dtype="int8") if zeros else None
    return rk.Quantized(
        values, ones(*scales, dtype="float32"), rk.Format(element, block), zeros=zeros
    )


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: dict(k=keys(block=(1, -1, 1), scales=(5, 64))), ValueError, "k has blocks of"),
        (lambda: dict(v=keys(block=(1, -1), scales=(5, 2), zeros=True)), ValueError, "v has zeros"),
        (lambda: dict(v=keys("int4")), TypeError, "v has dtype uint8; expected int8"),
        (lambda: dict(q=keys()), ValueError, "q has blocks of"),
        (
            lambda: dict(q=keys(block=-1, scales=(1,)), k=keys("int4"), v=keys("int4")),
            TypeError,
            "q is Quantized; with int4 codes in k",
        ),
        (lambda: dict(rope_inv_freq=ones(32, dtype="float32")), ValueError, "with rope_inv_freq"),
    ],
)
def test_wrong_arguments_are_named(wrong, error, message):
    with pytest.raises(error, match=message):
        rk.attention(**dict(q=ones(5, 2, 64), k=keys(), v=keys()) | wrong())
