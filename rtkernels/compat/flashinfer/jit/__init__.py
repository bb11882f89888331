"""Building kernels ahead."""

from rtkernels import precompile
from rtkernels.compat.flashinfer.jit import attention, utils
from rtkernels.compat.flashinfer.jit.core import JitSpec, build_jit_specs, gen_jit_spec

__all__ = ["JitSpec", "attention", "build_jit_specs", "gen_jit_spec", "precompile", "utils"]
