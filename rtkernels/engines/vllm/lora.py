"""The adapters of a linear layer. vLLM still loads them, and says which one each token has."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.takeover import first
from rtkernels.engines.vllm.steps import Step

# Those that add their adapters to the result of their base layer, and do no more.
LAYERS = {
    f"{name}LinearWithLoRA"
    for name in (
        *("ColumnParallel", "MergedColumnParallel", "QKVParallel", "MergedQKVParallel"),
        *("RowParallel", "Replicated"),
    )
}


def why_not(layer: Any, dtype: torch.dtype) -> str | None:
    kind, stored = type(layer).__name__, layer.lora_config.lora_dtype
    return first(
        (kind not in LAYERS, f"no kernel for {kind}"),
        (stored != dtype, f"they are in {stored}"),
        (getattr(layer.base_layer, "out_dtype", None) not in (None, dtype), "it is in float32"),
        (layer._enable_aux_cuda_stream, "they have a stream of their own"),
    )


class Layer:
    """Overrides for a layer's wrapper."""

    def prepare(self: Any) -> None:
        """One call serves all of a fused projection's parts, so vLLM's tensors become views."""
        self.widths = tuple(part.shape[2] for part in self.lora_b_stacked)
        a, b = torch.cat(self.lora_a_stacked, 2), torch.cat(self.lora_b_stacked, 2)
        self.lora_a_stacked, self.lora_b_stacked = (
            a.chunk(len(self.widths), 2),
            b.split(self.widths, 2),
        )
        self.joined = a[:, 0], b[:, 0]
        self.add_adapters = Step(self._add_if_any, a.device, 0)

    def add(self: Any, y: Tensor, x: Tensor) -> None:
        adapter_ids = self.punica_wrapper._token_lora_indices[: len(x)]
        a, b = self.joined
        rk.add_lora(y, x, a, b, adapter_ids, parts=self.widths)

    def _add_if_any(self: Any, y: Tensor, x: Tensor, _: None) -> None:
        """vLLM has other graphs for the batches without adapters."""
        if not self.punica_wrapper.token_mapping_meta.no_lora_flag_cpu.item():
            self.add(y, x)

    def _apply_lora_to_output(self: Any, x: Tensor, output: Tensor) -> Tensor:
        rows = output.flatten(0, -2)
        self.add_adapters(x.flatten(0, -2), stream=rows)
        return rows.view(output.shape)

    def rehearse(self: Any, plan: rehearsal.Rehearsal, most: int) -> None:
        a, b = self.joined

        def run(tokens: int) -> None:
            self.add(*(a.new_empty(tokens, width) for width in (b.shape[1], a.shape[2])))

        plan.add_by_tokens(run, most, self.joined, self.widths)
