import numpy as np
import scipy.linalg


def hadamard_transform(x, *, size, scale):
    """Sylvester's matrix is the Kronecker product of two smaller ones."""
    inner = min(size, 256)
    runs = x.reshape(-1, size // inner, inner)
    y = scipy.linalg.hadamard(size // inner) @ runs @ scipy.linalg.hadamard(inner, np.float64)
    return scale * y.reshape(x.shape)
