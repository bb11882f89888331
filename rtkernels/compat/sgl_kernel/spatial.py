"""Dividing a GPU's SMs between streams."""

import torch

import rtkernels as rk


def create_greenctx_stream_by_value(
    SM_a: int,
    SM_b: int,
    device_id: int | None = None,
) -> tuple[torch.cuda.ExternalStream, torch.cuda.ExternalStream]:
    """Two streams on separate sets of about so many SMs. They last as long as the process."""
    first, second = (
        torch.cuda.ExternalStream(stream.handle, device_id)
        for stream in rk.serving.partition_streams([SM_a, SM_b], device=device_id)
    )
    return first, second


def get_sm_available(device_id: int | None = None) -> int:
    """How many SMs the GPU has."""
    return rk.device_info(device_id).multiprocessors
