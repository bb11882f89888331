"""peft's LoRA on a linear layer, with the active adapters or one for each row of the batch."""

from typing import Any

import torch
from torch.nn import Module

import rtkernels as rk
from rtkernels.transformers._probe import TOKENS, Tap, normal, same, twin_of
from rtkernels.transformers._replacement import (
    HALVES,
    Context,
    Replacement,
    has_dense_rows,
    is_plain,
    may_skip_calling,
    original_class,
)

MAX_RANK = 4096


def _parts(layer: Module, name: str) -> tuple[Any, Any, Any]:
    return layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]


class Lora(Replacement):
    def _description(self) -> str:
        return "add_lora"

    @classmethod
    def recognise(cls, module: Any, context: Context) -> bool | None:
        if "lora_A" not in module._modules or not module.lora_A:
            return None
        name = next(iter(module.lora_A))
        base, x = Tap(*TOKENS, module.out_features), normal(*TOKENS, module.in_features)
        twin = twin_of(module, base_layer=base).eval()
        vars(twin).update(_active_adapter=[name], _disable_adapters=False, merged_adapters=[])
        a, b, _ = _parts(twin, name)
        expected = base.result + x @ a.weight.T @ b.weight.T * twin.scaling[name]
        return (same(twin(x.clone()), expected) and same(base.given, x)) or None

    def _is_plain(self, name: str, dtype: torch.dtype) -> bool:
        """Whether an adapter is two bare matrices: no DoRA, bias, dropout or hook."""
        a, b, dropout = _parts(self, name)
        return (
            name not in self.lora_variant
            and all(original_class(m) is torch.nn.Linear and m.bias is None for m in (a, b))
            and all(is_plain(m.weight) and m.weight.stride(-1) == 1 for m in (a, b))
            and a.weight.dtype == b.weight.dtype
            and a.weight.dtype in (dtype, torch.float32)
            and len(a.weight) <= MAX_RANK
            and not (dropout.training and isinstance(dropout, torch.nn.Dropout))
            and may_skip_calling(a, b, dropout)
        )

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        by_row = kwargs.get("adapter_names")
        wanted = self.active_adapters if by_row is None else dict.fromkeys(by_row)
        names = [name for name in wanted if name in self.lora_A]
        fits = (
            not (args or kwargs.keys() - {"adapter_names"} or self.disable_adapters or self.merged)
            and has_dense_rows(x, HALVES)
            and may_skip_calling(self.base_layer)
            and all(self._is_plain(name, x.dtype) for name in names)
        )
        if not fits:
            return super().forward(x, *args, **kwargs)
        self._check_forward_args(x, **kwargs)
        y = self.base_layer(x).to(x.dtype).contiguous()
        rows = y.view(-1, y.shape[-1]), x.reshape(-1, x.shape[-1])
        for name in names:
            a, b, _ = _parts(self, name)
            ids = 0 if by_row is None else _ids_of(name, by_row, x)
            rk.add_lora(*rows, a.weight[None], b.weight[None], ids, scales=self.scaling[name])
        return y


def _ids_of(name: str, by_row: list[str], x: torch.Tensor) -> torch.Tensor:
    """0 for the tokens that have this adapter, and -1 for the others."""
    ids = torch.tensor([0 if each == name else -1 for each in by_row], device=x.device)
    return ids.repeat_interleave(x.shape[1:-1].numel())
