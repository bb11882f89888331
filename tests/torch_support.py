"""NumPy arrays to and from torch, on the GPU if there is one."""

import numpy as np
import torch

from tests.support import ON_GPU

DEVICE = "cuda" if ON_GPU else "cpu"


def to_torch(array):
    bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}").copy())
    return bits.view(getattr(torch, array.dtype.name)).to(DEVICE)


def from_torch(tensor):
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return np.array(bits.cpu().numpy()).view(str(tensor.dtype).removeprefix("torch."))
