"""How the ranks of a workspace find each other."""

from typing import Any, Protocol

import torch


class CommBackend(Protocol):
    def allgather(self, data: Any) -> list[Any]:
        """Every rank's `data`, in their order."""


class TorchDistBackend(CommBackend):
    """Over a group of `torch.distributed`, by default the whole world."""

    def __init__(self, group: Any = None) -> None:
        self._group = group

    def allgather(self, data: Any) -> list[Any]:
        gathered = [None] * torch.distributed.get_world_size(self._group)
        torch.distributed.all_gather_object(gathered, data, self._group)
        return gathered
