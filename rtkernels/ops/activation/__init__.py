"""Activations, and the weighted sum of two arrays."""

from rtkernels.ops.activation.nonlinear import (
    Activation,
    activation,
    check_gate,
    check_ungated,
    gated_activation,
)
from rtkernels.ops.activation.weighted_sum import scaled_add

__all__ = [
    "Activation",
    "activation",
    "check_gate",
    "check_ungated",
    "gated_activation",
    "scaled_add",
]
