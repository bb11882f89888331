"""Every portable kernel fits the 99 KB of sm_86, sm_89 and sm_120, whatever it is compiled for."""

import itertools

import pytest

import rtkernels as rk
from rtkernels.backends.cuda.nvrtc import compile_offline
from rtkernels.ops.attention import portable
from rtkernels.ops.attention.tiles import input_bytes
from rtkernels.runtime.device import PORTABLE_SHARED_BYTES, TYPICAL_DEVICES
from rtkernels.runtime.recording import record

DEVICE = TYPICAL_DEVICES["sm_89"]

# As a function that nothing calls, a kernel is parsed but not compiled.
DECLARATIONS = """
#undef __global__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#include "{file}"
#undef __global__
#undef __launch_bounds__
#define __global__ __attribute__((global))
#define __launch_bounds__(threads) __attribute__((launch_bounds(threads)))
"""


@pytest.fixture
def shared_bytes(tmp_path):
    def measure(kernel, device=DEVICE):
        path = tmp_path / f"declarations_of_{kernel.name}.cu"
        path.write_text(DECLARATIONS.format(file=kernel.file))
        declarations = rk.Kernel(path, headers=dict(kernel.headers), **kernel.constants)
        size = compile_offline(declarations, device).shared_bytes
        assert size > 0
        return size

    return measure


def first_kernel(function, *arguments, device=DEVICE, **options):
    return record(function, arguments, options, device=device)[0][1]


def cache(shape, kind):
    if kind is None:
        return rk.Spec(shape, "bfloat16")
    element, per = kind
    leading = len(shape) - 1
    block = {"token": (1, -1), "channel": (*[-1] * leading, 1), "tensor": -1}[per]
    scales = {"token": shape[:-1], "channel": shape[-1:], "tensor": ()}[per]
    width, dtype = (shape[-1] // 2, "uint8") if element == "int4" else (shape[-1], "int8")
    codes = rk.Spec((*shape[:-1], width), dtype)
    return rk.Quantized(codes, rk.Spec(scales, "float32"), rk.Format(element, block))


def attention_calls():
    """Heads that just fill a tile, and those just past one."""
    kinds = [None, *itertools.product(["int8", "int4"], ["token", "channel"])]
    lists = rk.Spec((1, 999), "int32"), rk.Spec((1,), "int32")
    for rows, head_dim, value_dim, kind in itertools.product(
        [1, 32, 64], [64, 128, 256, 258, 384, 512], [64, 128, 256, 258, 512], kinds
    ):
        q, latent_q = (rk.Spec((1, rows, 1, dim), "bfloat16") for dim in (head_dim, value_dim))
        caches = [cache((9, 16, 1, dim), kind) for dim in (head_dim, value_dim)]
        can_rotate = kind in (None, ("int8", "token"))
        options = dict(rope_inv_freq=rk.Spec((head_dim // 2,), "float32")) if can_rotate else {}
        yield rk.paged_attention, (q, *caches, *lists), options
        if head_dim <= 128 and (kind is None or kind[0] == "int8"):
            latents = cache((9, 16, head_dim + value_dim), kind)
            yield rk.mla_attention, (latent_q, q, latents, *lists), dict(options, scale=1.0)


def test_attention(shared_bytes, monkeypatch):
    """The chooser's bound is swept, and held to the compiler where it is nearest the limit."""
    bounds, make_kernel = {}, portable.kernel

    def note_bound(file, problem, tiles, **constants):
        kernel = make_kernel(file, problem, tiles, **constants)
        bounds[kernel] = input_bytes(problem, tiles)
        return kernel

    monkeypatch.setattr(portable, "kernel", note_bound)
    for function, arguments, options in attention_calls():
        first_kernel(function, *arguments, **options)
    assert max(bounds.values()) <= PORTABLE_SHARED_BYTES
    by_size = {bound: kernel for kernel, bound in bounds.items()}
    for bound in sorted(by_size)[-12:]:
        assert shared_bytes(by_size[bound]) <= -(-bound // 256) * 256, by_size[bound]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("dims", [(16, 16), (48, 32), (112, 64), (128, 128), (128, 256)])
def test_chunked_delta_rule(shared_bytes, dims, per_channel):
    q, v = (rk.Spec((9000, 64, dim), "bfloat16") for dim in dims)
    beta = rk.Spec((9000, 64), "float32")
    arguments = q, q, v, q if per_channel else beta, beta, rk.Spec((8, 64, *dims), "float32")
    options = dict(cu_seqlens=rk.Spec((9,), "int32"))
    _, chunked = record(rk.gated_delta_rule, arguments, options, device=DEVICE)[-1]
    assert shared_bytes(chunked) <= PORTABLE_SHARED_BYTES


@pytest.mark.parametrize(("heads", "head_dim"), [(128, 128), (32, 256)])
def test_the_largest_indexer(shared_bytes, heads, head_dim):
    q, weights = rk.Spec((1, heads, head_dim), "bfloat16"), rk.Spec((1, heads), "float32")
    lists = cache((9, 16, head_dim), None), rk.Spec((1, 999), "int32"), rk.Spec((1,), "int32")
    kernel = first_kernel(rk.indexer_select, q, weights, *lists, top_k=8)
    assert shared_bytes(kernel) <= PORTABLE_SHARED_BYTES
