import copy
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import rtkernels as rk
from tests.support import ROOT, device, fetch


def test_spellings_of_one_format_are_equal():
    spelled_out = rk.Format(ml_dtypes.float8_e4m3fn, [1, 32], np.dtype(ml_dtypes.float8_e8m0fnu))
    assert {spelled_out, rk.Format("float8_e4m3fn", (1, 32), "e8m0"), copy.copy(rk.MXFP8)} == {
        rk.MXFP8
    }


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"element": "int3"}, ValueError, "element is 'int3'; expected 'e4m3', 'e5m2'"),
        ({"block": 128}, TypeError, "block is 128; expected a tuple of ints, or -1"),
        ({"block": (1, 0)}, ValueError, r"block is \(1, 0\)"),
        ({"block": ()}, ValueError, r"block is \(\)"),
        ({"scale_dtype": "float64"}, ValueError, "scale_dtype is 'float64'"),
        ({"zero_point": True}, ValueError, "zero_point needs integer codes"),
        ({"zero_point": 8}, TypeError, "zero_point is 8"),
        ({"scale_layout": "tiled"}, ValueError, "scale_layout is 'tiled'"),
        ({"scale_layout": "swizzled_128x4"}, ValueError, "needs e4m3 or e8m0 scales"),
        ({"scale_layout": "transposed", "block": -1}, ValueError, "expected 'plain'"),
    ],
)
def test_wrong_formats_are_named(wrong, error, message):
    with pytest.raises(error, match=message):
        rk.Format(**{"element": "e4m3", **wrong})


def test_quantized_needs_a_format():
    with pytest.raises(TypeError, match="format is 'e4m3'; expected a Format"):
        rk.Quantized(np.zeros(4), np.zeros(1), "e4m3")


PYTREE_SCRIPT = """
import sys
import {first}
assert {first!r} != "rtkernels" or not {{"torch", "jax"}} & set(sys.modules)
import numpy as np, rtkernels as rk, jax, torch
q = rk.Quantized(np.ones((2, 64), "uint8"), np.ones((2, 1)), rk.INT4_GROUP, global_scale=np.ones(1))
for tree in (jax.tree_util, torch.utils._pytree):
    doubled = tree.tree_map(lambda array: 2 * array, q)
    assert len(tree.tree_leaves(q)) == 3 and doubled.scales[0, 0] == 2 and doubled.zeros is None
    assert doubled.format == rk.INT4_GROUP and doubled.shape == (2, 128)
"""


@pytest.mark.parametrize("first", ["rtkernels", "jax, torch"])
def test_quantized_is_a_pytree_whichever_is_imported_first(first):
    subprocess.run([sys.executable, "-c", PYTREE_SCRIPT.format(first=first)], check=True, cwd=ROOT)


def round_trip(x):
    format = rk.Format("int4", (1, 32), "float16", zero_point=True)
    q = rk.rmsnorm(x, quant=format)
    return q, rk.dequantize(q, dtype=x.dtype)


def test_formats_are_made_and_results_returned_under_tracing(rng):
    import jax
    import torch

    from tests.torch_support import from_torch, to_torch

    x = rng.standard_normal((3, 64), "float32")
    expected, y = round_trip(device(x))
    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    for (q, traced_y), to_numpy in [
        (compiled(to_torch(x)), from_torch),
        (jax.jit(round_trip)(x), np.asarray),
    ]:
        assert (q.format, q.shape) == (expected.format, x.shape)
        np.testing.assert_array_equal(to_numpy(q.zeros), fetch(expected.zeros))
        np.testing.assert_array_equal(to_numpy(traced_y), fetch(y))
