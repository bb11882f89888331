"""Pools of recurrent states, whose slots may lie apart."""

from torch import Tensor

import rtkernels as rk


def from_pool(pool: Tensor, slots: Tensor) -> Tensor:
    """A copy, in which a slot of -1 gives zeros."""
    return rk.gather_rows(as_rows(pool), slots).view(slots.shape[0], *pool.shape[1:])


def as_rows(states: Tensor) -> Tensor:
    return states.view(states.shape[0], states.shape[1:].numel())
