"""The FP8 and FP4 instructions against two models that are not ours.

`mmasim` gives the arithmetic. The layouts are those of CUTLASS's MMA traits for these shapes.
"""

import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import rtkernels as rk
from rtkernels.backends.cuda.nvrtc import compile_offline
from rtkernels.ops.common.formats import Element
from rtkernels.runtime.device import TYPICAL_DEVICES
from tests.support import ON_GPU, device, fetch

# Only float64 needs this module, whose import would build a C++ extension.
sys.modules["mmasim.arithmetic.fma"] = types.ModuleType("fma")
sim = pytest.importorskip("mmasim.nv_ptx.sim")

# For a lane and each of its values, a place in a column-major matrix: sizes, then strides.
A_LAYOUTS = {
    32: ((4, 8, 4, 2, 2), (64, 1, 16, 8, 256)),
    64: ((4, 8, 8, 2, 2), (128, 1, 16, 8, 512)),
}
B_LAYOUTS = {32: ((4, 8, 4, 2), (32, 1, 8, 128)), 64: ((4, 8, 8, 2), (64, 1, 8, 256))}
C_LAYOUT = (4, 8, 2, 2), (32, 1, 16, 8)
A_SCALE_ROWS, B_SCALE_ROWS = ((2, 2, 8), (8, 0, 1)), ((4, 8), (0, 1))

DTYPES = dict(e4m3=torch.float8_e4m3fn, e5m2=torch.float8_e5m2, e2m1=torch.uint8)
SCALES = dict(ue8m0=("float8_e8m0fnu", 120, 134), ue4m3=("float8_e4m3fn", 0, 127))


def places(layout):
    """`[lane, value]`. The first of the sizes varies fastest."""
    sizes, strides = layout
    return (
        np.dot(strides, np.unravel_index(np.arange(np.prod(sizes)), sizes, "F")).reshape(-1, 32).T
    )


def packed(codes, element):
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if element == "e2m1" else codes
    return np.ascontiguousarray(codes)


def kernel_of(a, b, scale, first_byte):
    names = dict(
        A=Element(a), B=Element(b), Scale=rk.DType(SCALES[scale][0] if scale else "float32")
    )
    file = Path(__file__).with_name("narrow_product.cu")
    return rk.Kernel(file, THREADS=32, FIRST_BYTE=first_byte, **names)


class Product(rk.Op):
    registers: rk.Spec
    sums: rk.Spec
    types: tuple[str, ...]
    first_byte: int

    def check(self):
        return self.sums

    def plan(self, sums, device):
        kernel = kernel_of(*self.types, self.first_byte)
        yield rk.Launch(kernel, grid=1, params=dict(registers=self.registers, sums=sums))


@pytest.mark.parametrize(
    ("a", "b", "scale", "form", "first_byte"),
    [
        ("e4m3", "e4m3", "", "m16n8k32", 0),
        ("e5m2", "e4m3", "", "m16n8k32", 0),
        ("e4m3", "e5m2", "ue8m0", "m16n8k32.kind::mxf8f6f4.block32", 3),
        ("e2m1", "e2m1", "ue8m0", "m16n8k64.kind::mxf4nvf4.block32", 2),
        ("e2m1", "e2m1", "ue4m3", "m16n8k64.kind::mxf4nvf4.block16", 0),
    ],
)
def test_an_instruction(rng, a, b, scale, form, first_byte):
    """On a GPU that has it, this holds the card itself to the models."""
    card = TYPICAL_DEVICES["sm_120" if scale else "sm_89"]
    if rk.device_info().capability != card.capability if ON_GPU else rk.device_info().hopper:
        pytest.skip(f"needs {card.target}, or the simulator's first pass")
    assert compile_offline(kernel_of(a, b, scale, first_byte), card).warnings == []
    depth, limit = (64, 16) if a == "e2m1" else (32, 256)
    left, right = (rng.integers(0, limit, (rows, depth), "uint8") for rows in (16, 8))
    for codes in left, right:
        codes[codes & 0x7F >= 0x7C] = 0  # not a number, or infinite
    _, least, end = SCALES.get(scale, ("", 0, 1))
    scales = [rng.integers(least, end, (rows, 4), "uint8") for rows in (16, 8)]
    registers = [
        packed(left.ravel("F")[places(A_LAYOUTS[depth])], a),
        packed(right.ravel("F")[places(B_LAYOUTS[depth])], b),
        scales[0][places(A_SCALE_ROWS)[:, 0]],
        scales[1][places(B_SCALE_ROWS)[:, 0]],
    ]
    start = rng.normal(scale=100, size=(16, 8)).astype("float32")

    def modelled(mask):
        """With the codes' bits, and the sign of the start, under a mask."""
        x, y = (
            torch.from_numpy(packed(codes & mask, element)).view(DTYPES[element])
            for codes, element in ((left, a), (right, b))
        )
        sums, kinds = torch.from_numpy(start if mask == 255 else abs(start)), f"f32.{a}.{b}.f32"
        if not scale:
            return sim.MMA("Ada Lovelace", f"{form}.{kinds}")(x, y.T, sums).numpy()
        used = slice(first_byte, first_byte + depth // int(form[-2:]))
        alpha, beta = (
            torch.from_numpy(each[:, used].copy()).view(getattr(torch, SCALES[scale][0]))
            for each in scales
        )
        model = sim.MMABlockScale("RTX Blackwell", f"{form}.{kinds}.{scale}")
        return model(x, y.T, sums, alpha, beta.T).numpy()

    words, sums = np.hstack(registers).view("uint32"), start.ravel("F")[places(C_LAYOUT)]
    got = fetch(Product.call(device(words), device(sums), (a, b, scale), first_byte))
    expected, sizes = (modelled(m).ravel("F")[places(C_LAYOUT)] for m in (255, limit // 2 - 1))
    assert (abs(got - expected) <= sizes * (2**-21 if scale else 2**-10)).all()
    assert scale or not (got.view("uint32") % 2**10).any()  # 13 bits of fraction
