"""Hopper's instructions against NumPy. On the simulator that tests their host twins."""

import enum
import math
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.common import wgmma
from rtkernels.runtime import TensorMap
from tests.kernels.probe import declare, on_hopper
from tests.support import device, fetch

pytestmark = pytest.mark.hopper

FOLDER = Path(__file__).parent
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def as_bytes(values):
    return device(np.ascontiguousarray(values).view(np.uint8))


class WarpgroupProduct(rk.Op):
    a: rk.Spec
    b: rk.Spec
    a_dtype: rk.DType
    b_dtype: rk.DType
    a_in_registers: bool
    transposed_b: bool

    def check(self):
        columns = self.b.size // self.a.shape[1]
        return rk.Spec((64, columns), "int32" if "int" in self.a_dtype else "float32")

    def plan(self, out, device):
        kernel = rk.Kernel(
            FOLDER / "warpgroup_product.cu",
            THREADS=wgmma.WARPGROUP_SIZE,
            headers=wgmma.headers(wgmma.Form(out.shape[1], self.a_dtype, self.b_dtype)),
            A=self.a_dtype,
            B=self.b_dtype,
            Sum=out.dtype,
            N=out.shape[1],
            SWIZZLE=self.a.shape[1],
            A_IN_REGISTERS=self.a_in_registers,
            TRANSPOSED_B=self.transposed_b,
        )
        yield rk.Launch(kernel, grid=1, params=dict(a=self.a, b=self.b, out=out))


def multiply(a, b, a_in_registers=False, transposed_b=False):
    operands = as_bytes(a), as_bytes(b.T if transposed_b else b), a.dtype.name, b.dtype.name
    return fetch(on_hopper(WarpgroupProduct.call, *operands, a_in_registers, transposed_b))


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "columns", "swizzle", "a_in_registers", "transposed_b"),
    [
        ("bfloat16", "bfloat16", 256, 128, False, False),
        ("float16", "float16", 24, 64, False, False),
        ("bfloat16", "bfloat16", 8, 32, True, False),
        ("float16", "float16", 192, 128, True, True),
        ("bfloat16", "bfloat16", 64, 64, False, True),
        ("bfloat16", "bfloat16", 48, 32, True, True),
        (E4M3, E5M2, 136, 128, True, False),
        (E5M2, E4M3, 16, 64, False, False),
        ("int8", "int8", 32, 128, False, False),
        ("uint8", "int8", 16, 128, True, False),
    ],
)
def test_wgmma(rng, a_dtype, b_dtype, columns, swizzle, a_in_registers, transposed_b):
    def operand(rows, dtype):
        reach = 256 if "int" in dtype else 5  # so that every sum is exact
        return rng.integers(-reach, reach, (rows, swizzle // np.dtype(dtype).itemsize)).astype(
            dtype
        )

    a, b = operand(64, a_dtype), operand(columns, b_dtype)
    expected = a.astype(np.float64) @ b.astype(np.float64).T
    np.testing.assert_array_equal(multiply(a, b, a_in_registers, transposed_b), expected)


@pytest.mark.parametrize("dtype", ["float16", E4M3, E5M2])
def test_wgmma_reads_every_size_of_number(rng, dtype):
    a, b = (rng.integers(256, size=(rows, 128), dtype=np.uint8).view(dtype) for rows in (64, 256))
    for operand in (a, b):  # one product for each result, which is exact
        operand[:, 1:] = 0
        operand[~np.isfinite(operand)] = operand[0, 0] = ml_dtypes.finfo(dtype).smallest_subnormal
    expected = np.outer(a[:, 0].astype(np.float64), b[:, 0].astype(np.float64))
    np.testing.assert_array_equal(multiply(a, b), expected)


def test_sums_of_fp8_keep_14_bits():
    """That is why kernels add them up in float32 after each step."""
    a, b = np.zeros((64, 128), E4M3), np.ones((128, 128), E4M3)
    a[:, 0], a[0, 32], a[1, 32] = 256, 2.0**-4, 2.0**-7
    assert multiply(a, b)[:2, 0].tolist() == [256 + 2.0**-4, 256]


class MoveBox(rk.Op):
    source: rk.Spec
    target: rk.Spec
    box: tuple[int, ...]
    start: tuple[int, ...]
    end: tuple[int, ...]
    swizzle: int
    adds: bool

    def check(self):
        return rk.Spec((math.prod(self.box) * self.source.dtype.itemsize,), "uint8"), self.target

    def plan(self, results, device):
        image, target = results
        constants = dict(AXES=len(self.box), BOX_BYTES=image.size, ADDS=self.adds)
        params = {
            "source": TensorMap(self.source, self.box, self.swizzle),
            "target": TensorMap(target, self.box, self.swizzle),
            "from": (*self.start, 0, 0, 0)[:5],
            "to": (*self.end, 0, 0, 0)[:5],
            "image": image,
        }
        kernel = rk.Kernel(FOLDER / "move_box.cu", THREADS=32, **constants)
        yield rk.Launch(kernel, grid=1, params=params)


def window(start, box):
    """Where a box lies in an array that is padded by a box on each side."""
    return tuple(slice(size + at, 2 * size + at) for at, size in zip(start, box, strict=True))


def swizzled(box, swizzle):
    """Line i of 128 bytes has its chunks of 16 in the order of their number xor i."""
    lines = np.ascontiguousarray(box).view(np.uint8).reshape(-1, 8, 16)
    numbers = np.arange(len(lines))[:, None]
    return lines[numbers, np.arange(8) ^ numbers % max(swizzle // 16, 1)].ravel()


@pytest.mark.parametrize(
    ("dtype", "shape", "box", "start", "end", "swizzle", "adds"),
    [
        ("bfloat16", (40, 136), (24, 64), (20, 96), (3, 8), 128, False),
        ("uint8", (3, 20, 96), (2, 8, 64), (1, -3, -16), (2, 15, 48), 64, False),
        ("float32", (2, 3, 9, 24), (1, 2, 8, 8), (1, 2, 0, 20), (0, 0, 1, 4), 32, False),
        (
            "float16",
            (2, 3, 4, 5, 32),
            (2, 1, 2, 4, 24),
            (0, 2, 3, 1, 8),
            (1, 0, 1, 3, 16),
            0,
            False,
        ),
        ("bfloat16", (2, 20, 72), (1, 16, 64), (0, 8, 0), (1, 6, 16), 128, True),
        ("float16", (2, 20, 72), (1, 16, 32), (1, 0, 48), (0, 2, 8), 64, True),
    ],
)
def test_boxes_across_an_arrays_edges(rng, dtype, shape, box, start, end, swizzle, adds):
    source, target = rng.uniform(1, 250, (2, *shape)).astype(dtype)
    padding = [(size, size) for size in box]
    loaded = np.pad(source, padding)[window(start, box)]
    expected = np.pad(target, padding)
    expected[window(end, box)] = expected[window(end, box)] + loaded if adds else loaded

    arguments = device(source), device(target), box, start, end, swizzle, adds
    image, stored = map(fetch, on_hopper(MoveBox.call, *arguments))
    np.testing.assert_array_equal(image, swizzled(loaded, swizzle))
    np.testing.assert_array_equal(stored, expected[tuple(slice(size, -size) for size in box)])


Way = enum.Enum(
    "Way", "rank read read_variable stored sent sent_vector delivered multicast bulk counted held"
)


class PassAround(rk.Op):
    x: rk.Spec
    cluster: int

    def check(self):
        return rk.Spec((len(Way), *self.x.shape[1:]), "float32")

    def plan(self, out, device):
        _, blocks, threads = self.x.shape
        constants = dict(THREADS=threads, CLUSTER=self.cluster, FIRST_WAY=Way.rank)
        params = dict(map=TensorMap(self.x, (1, 1, threads), 0), x=self.x, out=out)
        kernel = rk.Kernel(FOLDER / "pass_around.cu", **constants)
        yield rk.Launch(kernel, grid=blocks, cluster=self.cluster, params=params)


@pytest.mark.parametrize("cluster", [2, 8])
def test_blocks_of_a_cluster_reach_each_other(rng, cluster):
    x = rng.standard_normal((2, cluster, 64), np.float32)
    threads, blocks = np.arange(64), np.arange(2 * cluster).reshape(2, cluster, 1)
    expected = dict(
        dict.fromkeys(["read", "read_variable"], np.roll(x, -1, axis=1)),
        **dict.fromkeys(["stored", "sent", "sent_vector"], np.roll(x, 1, axis=1)),
        **dict.fromkeys(["counted", "held"], x[..., ::-1]),
        rank=blocks % cluster,
        delivered=np.roll(blocks, 1, axis=1),
        multicast=x[:, None, threads % cluster, threads],
        bulk=x,
    )
    out = fetch(on_hopper(PassAround.call, device(x.reshape(1, -1, 64)), cluster))
    for way, plane in zip(Way, out.reshape(-1, *x.shape), strict=True):
        np.testing.assert_array_equal(plane, np.broadcast_to(expected[way.name], x.shape), way.name)


def run(folder, body, words, **options):
    return fetch(on_hopper(declare(folder, body, hopper=True, **options), device(words)))


@pytest.mark.parametrize("transposed", [False, True])
def test_stmatrix(tmp_path, rng, transposed):
    body = f"""const uint32_t held[] = {{p.in[t], p.in[32 + t], p.in[64 + t], p.in[96 + t]}};
               stmatrix<{transposed:d}>(shared + 4 * (t ^ 5), held);
               __syncwarp();
               for (int j = t; j < 128; j += 32) p.out[j] = shared[j];"""
    matrices = rng.integers(2**16, size=(4, 8, 8), dtype=np.uint16)
    out = run(tmp_path, body, matrices.ravel().view(np.uint32), threads=32, blocks=1)
    rows = (matrices.swapaxes(1, 2) if transposed else matrices).reshape(32, 8)
    np.testing.assert_array_equal(out.view(np.uint16).reshape(32, 8)[np.arange(32) ^ 5], rows)


def test_roles_of_warps(tmp_path, rng):
    """One warpgroup gives its registers to the others, and they meet from two places."""
    body = """const uint32_t role = warpgroup_index() << 8 | warp_index();
              const uint32_t elected = __popc(__ballot_sync(FULL_WARP, elect_one()));
              shared[t] = __reduce_min_sync(FULL_WARP, p.in[t]) << 16 | elected << 12 | role;
              if (warpgroup_index() == 0) {
                shrink_registers<40>();
                barrier_sync_apart(1, THREADS);
                p.out[t] = shared[THREADS - 1 - t];
              } else {
                grow_registers<232>();
                barrier_sync_apart(1, THREADS);
                p.out[t] = shared[THREADS - 1 - t];
              }"""
    words, warps = rng.integers(2**16, size=384, dtype=np.uint32), np.arange(12)
    expected = words.reshape(12, 32).min(1) << 16 | 1 << 12 | warps // 4 << 8 | warps
    out = run(tmp_path, body, words, threads=384, blocks=1)
    np.testing.assert_array_equal(out, expected.repeat(32)[::-1])


FLOATS_BODY = """const auto at = [&](int j) {{ return __uint_as_float(p.in[i ^ j]); }};
                 p.out[i] = {};"""


def test_rounding_to_four_bytes(tmp_path, rng):
    x = np.float32(rng.integers(-40, 1100, 128) / 4)
    x[:3] = np.inf, -np.inf, 3e9
    body = FLOATS_BODY.format("cvt_uint8_quad(at(0), at(1), at(2), at(3))")
    out = run(tmp_path, body, x.view(np.uint32))
    np.testing.assert_array_equal(out[::4].copy().view(np.uint8), np.rint(x.clip(0, 255)))


def test_a_multiply_add_that_rounds_down(tmp_path, rng):
    x = np.float32(rng.standard_normal(128) * 2.0 ** rng.integers(-40, 40, 128))
    body = FLOATS_BODY.format("__float_as_uint(__fmaf_rd(at(0), at(1), at(2)))")
    for i, result in enumerate(run(tmp_path, body, x.view(np.uint32)).view(np.float32)):
        a, b, c = (Fraction(float(x[i ^ j])) for j in range(3))
        above = np.nextafter(result, np.float32(np.inf))
        assert float(result) <= a * b + c < float(above)
