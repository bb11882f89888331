"""Faults of synchronisation and layout, planted in the real kernels, fail on the simulator."""

import re

import pytest

import rtkernels as rk
from rtkernels.backends.simulator import programs
from rtkernels.ops.linear import choice
from rtkernels.ops.linear.sm90 import Tiles
from tests.ops.attention.batch import Batch
from tests.ops.linear.test_linear import assert_is_product, operands
from tests.ops.mla.test_mla import LatentBatch
from tests.ops.recurrent.support import check, random_call
from tests.reference.sampling import distribution
from tests.support import ON_GPU, assert_close, host, normal

pytestmark = [pytest.mark.hopper, pytest.mark.skipif(ON_GPU, reason="a GPU might hang")]


def attention_sm90(rng):
    batch = Batch(rng, [(130, 700)], heads=(8, 8))
    batch.check(batch.ragged())


def mla_sm90(rng):
    batch = LatentBatch(rng, [(1, 400)] * 8)
    batch.check(batch.decode(64))


def linear_sm90(rng):
    x, weight = operands(rng, 1024, 1024, 512)
    assert_is_product(rk.linear(x, weight), x, weight)


def delta_chunked_sm90(rng):
    check(random_call(rng, [70], dims=(32, 64)))


def softmax_sm90(rng):
    x = normal(rng, (2, 8000), "float32")
    assert_close(rk.softmax(x), [distribution(row) for row in host(x)], rtol=1e-4)


# A kernel, a pattern in its text, and what takes the place of the first match.
FAULTS = {
    "no wait for keys": (
        attention_sm90,
        r"shared\.k_pipeline\.wait_filled\(k_slot\);(?=\s+const)",
        "",
    ),
    "no wait for a product": (delta_chunked_sm90, r"await\(mixed\);", ""),
    "no wait for a store": (linear_sm90, r"tma_store_wait<\(SPARE_PANELS > 0\)>\(\);", ""),
    "no wait for the cluster's start": (softmax_sm90, r"cluster_wait\(\);(?=  // until)", ""),
    "no wait for the cluster's stores": (softmax_sm90, r"\n  cluster_sync\(\);", "\n"),
    "no wait for a peer's releases": (linear_sm90, r"producer\.outlast_peers\(\);", ""),
    "values released early": (
        attention_sm90,
        r"(wgmma_wait<0>\(\);)(\s+release_values\(\);)",
        r"\2\1",
    ),
    "a stage released early": (
        linear_sm90,
        r"wgmma_wait<1>(?=\(\);\s+consumer\.move_on)",
        "wgmma_wait<2>",
    ),
    "latents released early": (
        mla_sm90,
        r"(wgmma_wait<0>\(\);\s+pin_registers\(values\);)(\s+release_keys\(key_slot\);)",
        r"\2\1",
    ),
    "a producer's wrong phase": (attention_sm90, r"wait\(slot\.parity \^ 1\)", "wait(slot.parity)"),
    "a consumer's wrong phase": (linear_sm90, r"wait\(slot\.parity\)", "wait(0)"),
    "too few bytes expected": (
        mla_sm90,
        r"arrive_expecting\(PANELS ",
        "arrive_expecting((PANELS - 1) ",
    ),
    "a descriptor's wrong swizzle": (linear_sm90, r"WIDTH == 128 \? 1", "WIDTH == 128 ? 2"),
    "a wrong swizzle of stores": (attention_sm90, r"% \(WIDTH / CHUNK_BYTES\)", "% 4"),
    "too many registers": (attention_sm90, r"grow_registers<(\w+)>", r"grow_registers<\1 + 8>"),
}


@pytest.fixture(autouse=True)
def _one_choice_of_tiles(monkeypatch, simulate):
    simulate("sm_90")
    monkeypatch.setattr(choice, "configs", lambda problem, device: [Tiles(128, 256, peers=2)])


@pytest.mark.parametrize("use", {use: None for use, _, _ in FAULTS.values()})
def test_without_a_fault_each_passes(rng, use):
    use(rng)


@pytest.mark.parametrize(("use", "pattern", "replacement"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_fails(rng, monkeypatch, use, pattern, replacement):
    sound_code, planted = programs.kernel_code, []

    def faulty_code(kernel, device):
        code = sound_code(kernel, device)
        if kernel.name == use.__name__:
            code, count = re.subn(pattern, replacement, code, count=1)
            planted.append(count)
        return code

    monkeypatch.setattr(programs, "kernel_code", faulty_code)
    with pytest.raises((AssertionError, rk.DeviceError)) as failure:
        use(rng)
    print(failure.value)
    assert planted == [1], "the kernel no longer has the text that this fault replaces"
