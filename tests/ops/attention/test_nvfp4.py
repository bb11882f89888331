import dataclasses

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import MIXED, Batch, on_every_kernel, spoil_pages
from tests.reference import quant
from tests.support import device, normal, ones


class Groups:
    """Each request's k or v, as an `Operand`."""

    def __init__(self, rng, counts, heads, dim, global_scale):
        self.global_scale = global_scale
        draws = [rng.standard_normal((n, heads, dim)) * 2 for n in counts]
        self.codes = [quant.decode(quant.encode(x, "e2m1"), "e2m1") for x in draws]
        draws = [2 ** rng.uniform(-3, 0, (n, heads, dim // 16)) for n in counts]
        unit = np.float32(1 if global_scale is None else global_scale)
        self.scales = [(x / unit).astype("float8_e4m3fn").astype("float32") for x in draws]
        pairs = zip(self.codes, self.scales, strict=True)
        self.values = [codes * scales.repeat(16, -1) * np.float64(unit) for codes, scales in pairs]

    def stored(self, arrange, head_axis=-2):
        """Scales that no request has are NaN."""
        codes = device(quant.encode(np.nan_to_num(arrange(self.codes), nan=6), "e2m1"))
        scales = device(arrange(self.scales), "float8_e4m3fn").view("uint8")
        scale = self.global_scale
        scale = device(scale) if isinstance(scale, np.ndarray) else scale
        return rk.Quantized(codes, scales, rk.NVFP4, global_scale=scale)

    def is_by_channel(self):
        return False


def batch_of(rng, lengths, dims=(128, 128), dtype="bfloat16", global_scales=(None, None)):
    batch = Batch(rng, lengths, dims=dims, dtype=dtype)
    sides = zip(dims, global_scales, strict=True)
    batch.k, batch.v = (Groups(rng, batch.key_counts, 2, *side) for side in sides)
    return batch


@on_every_kernel
def test_paged(rng, lengths):
    batch = batch_of(rng, lengths, global_scales=(np.array([1 / 400], "float32"), 0.01))
    batch.check(batch.paged(layout="HND", layer=1), sinks=normal(rng, 4, "float32"))


def test_bad_pages(rng):
    batch = batch_of(rng, MIXED)
    arguments = batch.paged()
    batch.check(arguments, modify=spoil_pages(rng, arguments))


@pytest.mark.parametrize("dims", [(48, 16), (192, 320)], ids=str)
def test_other_heads_without_pages(rng, dims):
    batch = batch_of(rng, [(2, 70), (5, 5)], dims, "float16")
    batch.check(batch.ragged(), causal=True)


@pytest.mark.hopper
def test_prefill_with_scales_that_are_copied_singly(rng):
    batch = batch_of(rng, [(70, 300), (3, 20)], (96, 32), "float16")
    batch.check(batch.ragged(), causal=True)


def keys(width=64, format=rk.NVFP4):
    scales = ones(5, 2, -(-width // format.block[1]), dtype="uint8")
    return rk.Quantized(ones(5, 2, width // 2, dtype="uint8"), scales, format)


def test_wrong_arguments():
    int4 = rk.Quantized(keys().values, ones(dtype="float32"), rk.Format("int4", -1))
    for change, message in [
        (dict(v=int4), "only one of k and v is NVFP4"),
        (dict(v=keys(format=rk.MXFP4)), "for e2m1 codes, expected rk.NVFP4"),
        (dict(v=keys(24)), "v has heads of 24; NVFP4 needs a multiple of 16"),
        (dict(k=dataclasses.replace(keys(), global_scale=ones(5, dtype="float32"))), "one value"),
        (dict(q=rk.quantize(ones(5, 2, 64), rk.FP8_ROW)), "with e2m1 codes in k"),
        (dict(rope_inv_freq=ones(32, dtype="float32")), "with rope_inv_freq"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rk.attention(**dict(q=ones(5, 2, 64), k=keys(), v=keys()) | change)
