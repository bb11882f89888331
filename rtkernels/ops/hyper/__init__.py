"""Hyper-connections: several residual streams, which are mixed round each block of a layer."""

from rtkernels.ops.hyper.connection import hyper_connection, hyper_head
from rtkernels.ops.hyper.gate import hyper_gate
from rtkernels.ops.hyper.mix import hyper_mix, hyper_mix_rmsnorm

__all__ = ["hyper_connection", "hyper_gate", "hyper_head", "hyper_mix", "hyper_mix_rmsnorm"]
