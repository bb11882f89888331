"""gpt-oss stores its experts transposed, and its gates and ups take turns along the last axis.

A second copy would not fit in memory, so the parameters themselves are rearranged. Hooks keep the
`state_dict` in the original order.
"""

from typing import Any

import torch

CLAMPED_SWIGLU = 1.702, 7.0  # alpha and limit
INTERLEAVED = "gate_up_proj", "gate_up_proj_bias"


def check(experts: torch.nn.Module) -> None:
    if (experts.alpha, experts.limit) != CLAMPED_SWIGLU:
        found = experts.alpha, experts.limit
        raise ValueError(f"the experts' alpha and limit are {found}; expected {CLAMPED_SWIGLU}")


def rearrange(experts: torch.nn.Module) -> None:
    for name in INTERLEAVED:
        parameter = getattr(experts, name)
        parameter.data = _to_halves(parameter.data)
    for matrices in (experts.gate_up_proj, experts.down_proj):
        matrices.data = matrices.data.mT.contiguous().mT
    experts.register_state_dict_post_hook(_on_save)
    experts.register_load_state_dict_pre_hook(_on_load)


def _to_halves(interleaved: torch.Tensor) -> torch.Tensor:
    return interleaved.unflatten(-1, (-1, 2)).mT.flatten(-2)


def _on_save(_: torch.nn.Module, state: dict[str, torch.Tensor], prefix: str, *rest: Any) -> None:
    for key in (prefix + name for name in INTERLEAVED):
        state[key] = state[key].unflatten(-1, (2, -1)).mT.flatten(-2)


def _on_load(_: torch.nn.Module, state: dict[str, torch.Tensor], prefix: str, *rest: Any) -> None:
    for key in state.keys() & {prefix + name for name in INTERLEAVED}:
        state[key] = _to_halves(state[key])
