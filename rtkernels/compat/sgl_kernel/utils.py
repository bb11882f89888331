"""What callers ask about the GPU."""

from rtkernels.compat.flashinfer.utils import device_support_pdl


def is_arch_support_pdl() -> bool:
    return device_support_pdl()
