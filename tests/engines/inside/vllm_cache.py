"""vLLM's cache that grows after the warm-up, on the host's virtual memory.

Graphs are captured on views of the whole reservation, and only its first half is ever mapped. So a
kernel that touches a page which no request owns may fault, as it would on a GPU.
"""

import ctypes
import mmap
from unittest import mock

import torch
from vllm.utils import extensible_tensor

RESERVED = 2  # times what is mapped in the end

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


def _protect(address, size, access):
    assert _mprotect(address, size, access) == 0


class Driver(mock.Mock):
    """The calls that are not spelled out do nothing."""

    reservations = []

    def granularity(self, device):
        return mmap.PAGESIZE

    def reserve(self, size):
        self.reservations.append(mmap.mmap(-1, size))
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.reservations[-1]))
        self.unmap(address, size)
        return address

    def set_access(self, address, size, device):
        _protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def unmap(self, address, size):
        _protect(address, size, 0)

    def uint8_tensor(self, address, size, device):
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def install():
    from vllm.v1.worker import extensible_kv_cache, gpu_worker

    def on_the_host(size, device, **options):
        return extensible_tensor.ExtensibleTensor(size, "cuda:0", **options)

    extensible_tensor.get_vmm_driver, extensible_tensor._MIN_GRANULARITY = Driver, 0
    extensible_kv_cache.ExtensibleTensor = on_the_host
    extensible_kv_cache.device_memory_info = lambda device: (2**40, 2**40)
    gpu_worker.vmm_unavailable_reason = lambda handle_types: None
    torch.accelerator.current_device_index = lambda: 0
