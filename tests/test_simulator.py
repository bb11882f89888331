"""The simulator catches the faults that it promises to, and agrees with the GPU."""

import numpy as np
import pytest

import rtkernels as rk
from tests.support import HALVES, device, fetch

KERNEL = """#include "common/ptx/approximate.cuh"
#include "common/ptx/async_copy.cuh"
#include "common/ptx/convert.cuh"
#include "common/ptx/mma.cuh"
#include "common/ptx/read_ahead.cuh"
#include "common/ptx/sync.cuh"
struct Params {{ const uint32_t* in; uint32_t* out; }};
struct Shared {{ uint32_t words[256]; }};
extern "C" __global__ void probe(Params p) {{
  uint32_t* shared = shared_memory<Shared>().words;
  const int t = threadIdx.x, i = blockIdx.x * THREADS + t;
  {body}
}}
"""
BODY_LINE = 12


@pytest.fixture(autouse=True)
def _simulate_host_arrays(monkeypatch):
    monkeypatch.setenv("RTKERNELS_SIMULATE", "1")


@pytest.fixture
def probe(tmp_path):
    """Runs a few lines of CUDA from `p.in` to `p.out`, which both have `size` words."""

    def declare(body, threads=64, blocks=2, dtype="bfloat16"):
        file = tmp_path / "probe.cu"
        file.write_text(KERNEL.format(body=body))

        class Probe(rk.Op):
            words: rk.Spec

            def check(self):
                return rk.Spec(self.words.shape, "uint32")

            def plan(self, out, device):
                kernel = rk.Kernel(file, THREADS=threads, T=rk.DType(dtype))
                yield rk.Launch(kernel, grid=blocks, params={"in": self.words, "out": out})

        return Probe.call

    return declare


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
