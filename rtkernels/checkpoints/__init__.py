"""Reads quantized checkpoints: from a `quantization_config` and tensors' names to `rk.Quantized`.

It knows torch, and no model or engine. A module counts as quantized if its codes and scales are
there, which is how every format's list of skipped modules shows in its files.

    scheme = read_config(config["quantization_config"])  # refuses what it does not know
    for name, stored in find_weights(scheme, names_in_the_files).items():
        weight = stored.read(tensor_by_name)
"""

from rtkernels.checkpoints.combining import (
    arrays_of,
    concatenate,
    gates_then_ups,
    stack,
    take_rows,
    transpose,
)
from rtkernels.checkpoints.reading import Fetch, StoredWeight, find_weights, read_config

__all__ = [
    "Fetch",
    "StoredWeight",
    "arrays_of",
    "concatenate",
    "find_weights",
    "gates_then_ups",
    "read_config",
    "stack",
    "take_rows",
    "transpose",
]
