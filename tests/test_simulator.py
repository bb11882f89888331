"""The simulator catches the faults that it promises to, and agrees with the GPU."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.backends.simulator import programs, tensor_map
from rtkernels.runtime import TensorMap, source
from tests.kernels.probe import BODY_LINE, declare
from tests.support import HALVES, device, fetch


@pytest.fixture(autouse=True)
def _simulate_host_arrays(monkeypatch):
    monkeypatch.setenv("RTKERNELS_SIMULATE", "1")


@pytest.fixture
def probe(tmp_path):
    return functools.partial(declare, tmp_path)


WORDS = np.arange(128, dtype=np.uint32)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("p.out[i] = load_word<uint32_t>(p.in + i + 1);", "address outside every array"),
        ("p.out[i] = load_word<uint4>(p.in + 1).x;", "misaligned address"),
        ("if (t < 32) barrier_sync(1, 64);", "deadlock"),
        ("if (t < 32) __syncthreads();\nif (t >= 32) __syncthreads();", "different barriers"),
    ],
)
def test_faults_are_reported_with_their_line(probe, body, message):
    line = f"({BODY_LINE}|{BODY_LINE + 1})"
    with pytest.raises(rk.DeviceError, match=rf"probe\.cu\({line}\): .*{message}"):
        probe(body)(WORDS)
    np.testing.assert_allclose(rk.rmsnorm(np.ones(64, np.float32)), 1.0, rtol=1e-5)


@pytest.mark.parametrize("writer", [0, 63])
def test_a_missing_barrier_shows_in_one_order_or_the_other(probe, writer):
    out = probe(f"if (t == {writer}) shared[0] = 7; p.out[i] = shared[0];")(WORDS)
    assert set(out.tolist()) == {7, 0xFFFFFFFF}


def test_an_asynchronous_copy_arrives_only_when_waited_for(probe):
    body = """cp_async<4>(shared + t, p.in + i);
              cp_async_commit();
              if (t % 2) cp_async_wait<0>();
              p.out[i] = shared[t];"""
    np.testing.assert_array_equal(probe(body)(WORDS), np.where(WORDS % 2, WORDS, 0xFFFFFFFF))


INIT = "if (t == 0) barrier.init(1); cluster_sync();"
START = """using Tile = SharedTile<bfloat16, WGMMA_M, FRAGMENT>; Accumulator<8> sums = {{}}; \
           const TileOperand rows(*reinterpret_cast<Tile*>(shared)); \
           wgmma<bfloat16, bfloat16, false>(sums, rows[0], rows[0] + {offset}, true);"""
PRODUCT = f"""for (int j = t; j < 512; j += THREADS) shared[j] = 0x3F803F80;  // ones
             __syncthreads();
             {START.format(offset=0)}
             wgmma_commit();"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("barrier.arrive();", "used before its init"),
        (INIT + "barrier.arrive_expecting(16);", "too many arrivals"),
        (INIT + "barrier.wait(0);", "deadlock"),
        (INIT + "if (t == 0) tma_load(shared, p.in, 16, barrier);", "block that has ended"),
        (INIT + "tma_load(shared + 1, p.in, 16, barrier);", "misaligned"),
        ("store_cluster(cluster_address(shared, 1), {});", "may not have started"),
        ("cluster_pointer(shared, 2);", "no block of this rank"),
        ("cluster_wait();", "without an arrival"),
        ("cp_async(p.out, p.in);", "outside shared memory"),
        (START.format(offset=65536), "outside shared"),
        (START.format(offset=0), "without waiting"),
    ],
)
def test_hoppers_faults_are_reported_with_their_line(probe, simulate, body, message):
    simulate("sm_90")
    with pytest.raises(rk.DeviceError, match=rf"probe\.cu\({BODY_LINE}\): .*{message}"):
        probe(body, cluster=2, hopper=True)(WORDS)


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("wgmma_wait<0>(); p.out[i] = __float_as_uint(sums[0]);", 16),
        ("wgmma_wait<1>(); p.out[i] = __float_as_uint(sums[0]); wgmma_wait<0>();", 0),
        ("shared[t] = 0; wgmma_wait<0>(); p.out[i] = __float_as_uint(sums[0]);", np.nan),
    ],
)
def test_a_wgmma_runs_from_its_start_to_its_wait(probe, simulate, rest, expected):
    simulate("sm_90")
    out = probe(PRODUCT + rest, threads=128, blocks=1, hopper=True)(WORDS)
    np.testing.assert_array_equal(out.view(np.float32)[0], expected)


def test_shared_variables_start_as_poison_in_every_block(probe):
    body = "__shared__ uint32_t kept[THREADS]; p.out[i] = kept[t]; kept[t] = 7;"
    assert set(probe(body)(WORDS).tolist()) == {0xFFFFFFFF}


@pytest.mark.parametrize(
    ("target", "arch", "shared_kib"),
    [("sm_80", 800, 163), ("sm_89", 890, 99), ("sm_90a", 900, 227), ("sm_120", 1200, 99)],
)
def test_it_is_the_requested_card(tmp_path, simulate, target, arch, shared_kib):
    def run(name, body, kib):
        (tmp_path / name).mkdir()
        return declare(tmp_path / name, body, shared_words=256 * (kib - 1))(WORDS)

    simulate(target)
    assert set(run("fits", "p.out[i] = __CUDA_ARCH__;", shared_kib).tolist()) == {arch}
    with pytest.raises(rk.DeviceError, match=f"shared memory; .* has {1024 * shared_kib}"):
        run("larger", "", shared_kib + 1)
    with pytest.raises(rk.DeviceError, match="more shared memory than this GPU has"):
        run("with variables", "__shared__ uint32_t v[64]; store_word(v + t, 0);", shared_kib)


@pytest.mark.parametrize(
    ("target", "body", "cluster", "message"),
    [
        ("sm_89", "", 2, "uses clusters"),
        ("sm_89", "barrier.init(1);", 1, "mbarriers count no bytes"),
        ("sm_100", PRODUCT, 2, "has no wgmma"),
    ],
    ids=["clusters", "tma", "wgmma"],
)
def test_it_refuses_what_its_card_lacks(probe, simulate, target, body, cluster, message):
    simulate(target)
    with pytest.raises(rk.DeviceError, match=message):
        probe(body, cluster=cluster, hopper=True)(WORDS)


@pytest.mark.parametrize(
    ("shape", "box", "address", "message"),
    [
        ((9, 64), (8, 64), 8, "an address"),
        ((9, 68), (8, 64), 0, "strides"),
        ((300, 64), (257, 64), 0, "1 to 256"),
        ((9, 128), (8, 128), 0, "as long as its swizzle"),
    ],
)
def test_it_refuses_the_tensor_maps_that_the_driver_does(shape, box, address, message):
    layout = TensorMap(rk.Spec(shape, "float16"), box).layout()
    with pytest.raises(rk.DeviceError, match=message):
        tensor_map.encode(layout, address)


def test_every_wrapper_has_a_twin():
    twins = Path(programs.__file__).with_name("ptx")
    assert sorted(os.listdir(twins)) == sorted(os.listdir(source.PTX_WRAPPERS))


def edge_floats(rng):
    """Random bit patterns of every size, with many on a tie between two 16-bit values."""
    bits = rng.integers(0, 2**32, 4096, np.uint32)
    bits[:1024] = bits[:1024] & 0xFFFF0000 | 0x8000
    bits[1024:2048] = bits[1024:2048] & 0x8FFFE000 | 0x30001000 | (bits[:1024] & 0x40000000)
    values = bits.view(np.float32)
    values[:6] = 0.0, -0.0, np.inf, 65519.0, 65520.0, 2.0**-25
    is_usable = (np.abs(values) >= 2.0**-126) | (values == 0)  # NaNs and denormals are not exact
    return np.where(is_usable, values, np.float32(1))


@pytest.mark.parametrize("dtype", HALVES)
def test_conversions_match_numpy_on_simulator_and_gpu(probe, rng, dtype):
    body = """const float x = __uint_as_float(p.in[i]);
              const float2 pair = unpack_pair<T>(pack_pair<T>(to_float(from_float<T>(x)), x));
              p.out[i] = __float_as_uint(i % 2 ? pair.x : pair.y);"""
    values, run = edge_floats(rng), probe(body, blocks=64, dtype=dtype)
    with np.errstate(over="ignore"):
        expected = values.astype(dtype).astype(np.float32).view(np.uint32)
    np.testing.assert_array_equal(run(values.view(np.uint32)), expected)
    np.testing.assert_array_equal(fetch(run(device(values.view(np.uint32)))), expected)


STAGE = """for (int part = t; part < 64; part += 32)
             cp_async(shared + 4 * part, p.in + 4 * part, part != 5);
           cp_async_commit(); cp_async_wait<0>(); __syncwarp();
           uint32_t a[4], b[4], c[2], d[2];
           ldmatrix(a, shared + 4 * t); ldmatrix_transposed(b, shared + 128 + 4 * (t ^ 3));
           ldmatrix(c, shared + 4 * t); ldmatrix_transposed(d, shared + 4 * t);
           uint32_t* out = p.out + 8 * t;"""
WARP_BODIES = {
    "ldmatrix": """for (int j = 0; j < 4; ++j) out[j] = a[j] + c[j / 2];
                   for (int j = 0; j < 4; ++j) out[4 + j] = b[j] + d[j / 2];""",
    "mma": """float sums[4] = {1, 2, 3, 4};
              mma_m16n8k16<T>(sums, a, b[0], b[1]);
              for (int j = 0; j < 8; ++j) out[j] = __float_as_uint(sums[j % 4]);""",
    "warp": """out[0] = __shfl_sync(FULL_WARP, a[0], 3 * t, 8);
               out[1] = __shfl_xor_sync(FULL_WARP, a[1], 5);
               out[2] = __shfl_up_sync(FULL_WARP, a[2], 3, 16);
               out[3] = __shfl_down_sync(FULL_WARP, a[3], 2) + load_reading_ahead(p.in + 4 * t).y;
               out[4] = __ballot_sync(FULL_WARP, a[0] >> 15 & 1);
               out[5] = __byte_perm(a[0], b[0], 0x7152) + load_streaming(p.in + 4 * t).z;
               out[6] = rintf(100 * exp2_approx(t / 8.0f));
               out[7] = rintf(100 * log2_approx(t + 1)) + rintf(9973 * rcp_approx(2 * t + 1));""",
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", WARP_BODIES)
def test_host_versions_of_instructions_match_the_gpu(probe, rng, name, dtype):
    words = rng.integers(-8, 9, 512).astype(dtype).view(np.uint32)  # small, so that sums are exact
    run = probe(STAGE + WARP_BODIES[name], threads=32, blocks=1, dtype=dtype)
    np.testing.assert_array_equal(fetch(run(device(words))), run(words), strict=True)
