"""Short decodes on Hopper: small batches in each shape of cluster, and larger ones without."""

import pytest

import rtkernels as rk
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.recording import record
from tests.ops.attention.batch import Batch
from tests.ops.attention.masks import packed_mask
from tests.support import normal


def kernels_for(batch, keys):
    cache = rk.Spec((9999, 16, 8, 128), "bfloat16")
    indices = rk.Spec((batch, keys // 16), "int32"), rk.Spec((batch,), "int32")
    arguments = rk.Spec((batch, 32, 128), "bfloat16"), cache, cache, *indices
    planned = record(rk.paged_attention, arguments, {}, device=TYPICAL_DEVICES["sm_90a"])
    return [kernel for _, kernel in planned]


@pytest.mark.parametrize(
    ("batch", "keys", "clusters"),
    [(1, 1024, [8]), (4, 4096, [4]), (16, 4096, [2]), (1, 131072, []), (17, 1024, [])],
)
def test_choice_of_clusters(batch, keys, clusters):
    kernels = kernels_for(batch, keys)
    assert [k.constants["CLUSTER"] for k in kernels if "CLUSTER" in k.constants] == clusters


@pytest.mark.hopper
@pytest.mark.usefixtures("_all_sms")
@pytest.mark.parametrize("requests", [3, 7, 15, 60])
def test_uneven_requests_with_sinks(rng, requests):
    lengths = [(1, 0), (1, 1), *((1, keys) for keys in rng.integers(1500, size=requests - 2))]
    batch = Batch(rng, lengths, heads=(22, 2), dims=(128, 128))
    batch.check(batch.decode(), sinks=normal(rng, 22, "float32"))


@pytest.mark.hopper
@pytest.mark.usefixtures("_all_sms")
def test_more_queries_than_the_hint_says(rng):
    batch = Batch(rng, [(1, 700), (0, 5), (30, 900), (4, 2)], quant=("e4m3", "token"))
    mask = packed_mask(batch, "uint8", new_keys=True)
    batch.check(batch.paged(), max_seqlen_q=1, window=(500, 0), **mask)


@pytest.mark.parametrize(("batch", "stages"), [(48, 2), (64, 3)])
def test_stages_of_larger_batches_fill_the_last_wave(batch, stages):
    assert [kernel.constants["STAGES"] for kernel in kernels_for(batch, 1024)] == [stages]


@pytest.mark.hopper
@pytest.mark.usefixtures("_all_sms")
def test_a_batch_that_takes_three_stages(rng):
    lengths = [(1, keys) for keys in rng.integers(300, size=256)]
    batch = Batch(rng, lengths, heads=(4, 2), dims=(128, 128))
    batch.check(batch.decode())
