"""Layers whose memory is a state of fixed size: linear attention and short convolutions."""

from rtkernels.ops.recurrent.convolution import causal_conv1d
from rtkernels.ops.recurrent.gates import gated_delta_gates
from rtkernels.ops.recurrent.mamba import mamba2_scan
from rtkernels.ops.recurrent.projection import split_gated_projection
from rtkernels.ops.recurrent.rules import gated_delta_rule, linear_attention

__all__ = [
    "causal_conv1d",
    "gated_delta_gates",
    "gated_delta_rule",
    "linear_attention",
    "mamba2_scan",
    "split_gated_projection",
]
