"""Collectives between GPUs, and the exchange of tokens between ranks that hold experts."""

from rtkernels.comm.communicator import Communicator, unique_id
from rtkernels.comm.experts import Dispatched
from rtkernels.comm.group import CommError, workspace_bytes

__all__ = ["CommError", "Communicator", "Dispatched", "unique_id", "workspace_bytes"]
