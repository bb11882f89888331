"""Another path to one of this package's names."""

from rtkernels.compat.flashinfer.jit.attention import gen_pod_module

__all__ = ["gen_pod_module"]
