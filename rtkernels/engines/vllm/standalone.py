"""Our kernels for single modules, in the layers that are not fused as a whole."""

import copy
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce

import rtkernels as rk
from rtkernels.engines.layers import GatedMlp, Linear, Norm
from rtkernels.engines.takeover import layer_over
from rtkernels.engines.vllm.linear import Dense, Product
from rtkernels.engines.vllm.steps import Step, WatchedStep

# With these a layer would pass its method by, for a kernel of vLLM's.
SHORTCUTS = ("allow_ll_bf16_gemm", "allow_cublas_router_gemm", "_use_min_latency_gemm")


def take_linear(module: Any, product: Product, device: torch.device) -> Linear:
    if isinstance(product, Dense):
        module.quant_method = copy.copy(module.quant_method)
        layer_over(module.quant_method, Dense)
        module.rtkernels_product = product
    for name in SHORTCUTS:
        if hasattr(module, name):
            setattr(module, name, False)
    linear = product.linear(module)
    module.rtkernels_step = Step(
        lambda x, bias: linear(x, bias=bias), device, linear.out_features, linear.dtype
    )
    return linear


class Mlp:
    """Overrides for a gated MLP: its activation is the first product's epilogue."""

    def prepare(self: Any, mlp: GatedMlp, device: torch.device) -> None:
        vars(self).pop("forward", None)  # for transformers' models, vLLM sets it on the object
        self.step = Step(lambda x, _: mlp(x), device, mlp.down.out_features)
        self.reduces = self.down_proj.reduce_results and self.down_proj.tp_size > 1

    def forward(self: Any, x: Tensor) -> Tensor:
        return all_reduce(self.step(x)) if self.reduces else self.step(x)


class NormForward:
    def __init__(self, norm: Norm, device: torch.device) -> None:
        self.alone = WatchedStep(lambda x, _: norm(x), device)
        self.of_sum = WatchedStep(lambda stream, x, _: norm(stream, x), device)
        self.steps, self.traits = (self.alone, self.of_sum), norm
        self.keeps_residual = bool(norm.weight_offset)  # vLLM's Gemma norm leaves it as it was

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return self.alone(x)
        if self.keeps_residual:
            residual = residual.clone()
        return self.of_sum(x, stream=residual), residual


class GatedNormForward:
    def __init__(self, options: dict[str, Any], module: Any) -> None:
        step = WatchedStep(lambda x, z: rk.gated_norm(x, z, **options), options["weight"].device)
        self.steps, self.traits, self.ungated = (step,), options, module.forward_native

    def __call__(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return self.ungated(x) if z is None else self.steps[0](x, z)


class ActivationForward:
    def __init__(self, name: str, device: torch.device) -> None:
        step = WatchedStep(lambda x, _: rk.gated_activation(x, activation=name), device, Step.HALF)
        self.steps, self.traits = (step,), name

    def __call__(self, x: Tensor) -> Tensor:
        return self.steps[0](x)


class RopeForward:
    def __init__(self, options: dict[str, Any], module: Any) -> None:
        def rotate(x: Tensor, positions: Tensor, *, in_place: bool = False) -> Tensor:
            heads = x.view(len(positions), -1, module.head_size)
            out = (heads, None) if in_place else None
            return rk.rope(heads, None, positions, out=out, **options)[0].view(x.shape)

        device = options["cos_sin"].device
        self.copying = WatchedStep(rotate, device)
        self.in_place = WatchedStep(lambda x, _, at: rotate(x, at, in_place=True), device)
        self.steps, self.traits = (self.copying, self.in_place), options

    def __call__(
        self, positions: Tensor, query: Tensor, key: Any = None, offsets: Tensor | None = None
    ) -> tuple[Any, ...]:
        """Like vLLM's rope, it works in place outside the compiler."""
        at = (positions if offsets is None else positions + offsets).flatten()
        if torch.compiler.is_compiling():
            return tuple(x if x is None else self.copying(x, at) for x in (query, key))
        return tuple(x if x is None else self.in_place(None, at, stream=x) for x in (query, key))
