"""A few lines of CUDA as an op."""

import rtkernels as rk
from rtkernels.backends.cuda.nvrtc import compile_offline
from rtkernels.ops.common import wgmma
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.recording import record

PORTABLE = ["approximate", "async_copy", "mma", "narrow", "read_ahead", "sync"]
HOPPER = [*PORTABLE, "tma", "wgmma"]

KERNEL = """#include "wrappers"
struct Params {{ const uint32_t* in; uint32_t* out; }};
struct alignas(1024) Shared {{ uint32_t words[{shared_words}]; Mbarrier barrier; }};
extern "C" __global__ void __launch_bounds__(THREADS, 1) probe(Params p) {{
  uint32_t* shared = shared_memory<Shared>().words;
  Mbarrier& barrier = shared_memory<Shared>().barrier;
  const int t = threadIdx.x, i = blockIdx.x * THREADS + t;
  {body}
}}
"""
BODY_LINE = 8


def declare(
    folder,
    body,
    *,
    threads=64,
    blocks=2,
    cluster=1,
    dtype="bfloat16",
    shared_words=512,
    hopper=False,
):
    """An op from `p.in` to `p.out`, which both have as many words as its argument."""
    file = folder / "probe.cu"
    file.write_text(KERNEL.format(body=body, shared_words=shared_words))
    includes = "".join(f'#include "common/ptx/{n}.cuh"\n' for n in (HOPPER if hopper else PORTABLE))
    headers = {"wrappers": includes if hopper else includes + "struct Mbarrier {};"}
    headers |= wgmma.headers(wgmma.Form(8, rk.DType.bfloat16, rk.DType.bfloat16))

    class Probe(rk.Op):
        words: rk.Spec

        def check(self):
            return rk.Spec(self.words.shape, "uint32")

        def plan(self, out, device):
            kernel = rk.Kernel(file, THREADS=threads, headers=headers, T=rk.DType(dtype))
            params = {"in": self.words, "out": out}
            yield rk.Launch(kernel, grid=blocks, cluster=cluster, params=params)

    return Probe.call


def on_hopper(op, *arguments):
    """Calls it, and has NVRTC build it too: what the simulator runs must suit an H100 as well."""
    h100 = TYPICAL_DEVICES["sm_90"]
    for _, kernel in record(op, arguments, device=h100):
        compile_offline(kernel, h100)
    return op(*arguments)
