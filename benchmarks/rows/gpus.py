"""Other cards' kernels against peers with the same instructions, on that card or a stand-in.

Each prefix needs its own process, as in `RTKERNELS_TARGET=sm_86 python -m benchmarks sm86/`.
"""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend

import rtkernels as rk
from benchmarks.harness import Case, Row, randn
from benchmarks.rows import mla, moe
from benchmarks.rows.attention import prefill
from benchmarks.rows.linear import few_rows
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.implementations import assuming_trials_won

GROUP = 128


def linear(target: str) -> Case:
    from benchmarks.triton_product import product

    baseline = product(TYPICAL_DEVICES[target].shared_bytes)
    return dataclasses.replace(few_rows.linear(4096, 4096, 4096), baselines=[baseline])


def int4_against_marlin(tokens: int, features: int, depth: int) -> Case:
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    def make_inputs() -> tuple[Any, ...]:
        """From one symmetric GPTQ checkpoint."""
        words = torch.randint(-(2**31), 2**31, (depth // 8, features), device="cuda").int()
        scales = randn(depth // GROUP, features) / (8 * depth**0.5)
        return (
            randn(tokens, depth),
            rk.prepare_weight(rk.import_weight(words, scales, source="gptq")),
            _custom_ops.gptq_marlin_repack(words, depth, features, 4),
            marlin_utils.marlin_permute_scales(scales, depth, features, GROUP),
        )

    no_zeros = torch.empty(0, dtype=torch.int32, device="cuda")
    rest = no_zeros, marlin_utils.marlin_make_workspace_new(no_zeros.device), scalar_types.uint4b8

    def marlin(x: torch.Tensor, _: object, *weight: torch.Tensor) -> torch.Tensor:
        return marlin_utils.apply_gptq_marlin_linear(x, *weight, *rest, features, depth)

    case = few_rows.four_bit(rk.INT4_GROUP, tokens, features, depth)
    changes = dict(baselines=[marlin], reference=None, flops=2 * tokens * features * depth)
    return dataclasses.replace(case, make_inputs=make_inputs, **changes)


def experts_against_vllm(tokens: int) -> Case:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    return dataclasses.replace(moe.fused_moe(moe.QWEN3_30B, tokens), baselines=[fused_experts])


def on_card(target: str, build: Callable[[], Case]) -> Case:
    """Ours runs as if it had won its trials, for which the row's own check stands."""
    if rk.device_info().capability != TYPICAL_DEVICES[target].capability:
        raise RuntimeError(f"this row needs that card, or RTKERNELS_TARGET={target}")
    os.environ["DISABLE_MMA_V3"] = "1"  # or Triton would use a stand-in's wgmma
    case = build()

    def ours(*inputs: Any) -> Any:
        with assuming_trials_won():
            return case.ours(*inputs)

    return dataclasses.replace(case, ours=ours)


def row(target: str, name: str, min_speedup: float, build: Callable[..., Case], *sizes: Any) -> Row:
    case = partial(on_card, target, partial(build, *sizes))
    return Row(f"{target.replace('_', '')}/{name}", min_speedup, case)


flash_attention_2 = partial(prefill.dense_against_torch, backend=SDPBackend.FLASH_ATTENTION)

ROWS = [
    row("sm_80", "prefill-b1-s16384", 1.1, flash_attention_2, 1, 16384),
    row("sm_80", "prefill-b16-s1024", 1.1, flash_attention_2, 16, 1024),
    row("sm_80", "paged-prefill-b4-s4096", 1.1, partial(prefill.paged, backend="fa2"), 4, 4096),
    row("sm_80", "mla-h128", 1.2, partial(mla.mla, backend="fa2"), 128),
    row("sm_80", "linear-4096", 1.1, linear, "sm_90"),  # the peer may use all of a stand-in
    row("sm_80", "linear-int4-256", 1.05, int4_against_marlin, 256, 28672, 4096),
    row("sm_80", "fused_moe-4096", 1.2, experts_against_vllm, 4096),
    row("sm_86", "prefill-b1-s16384", 1.0, flash_attention_2, 1, 16384),
    row("sm_86", "linear-4096", 1.1, linear, "sm_86"),
    row("sm_120", "prefill-b1-s16384", 1.15, flash_attention_2, 1, 16384),
    row("sm_120", "linear-4096", 1.2, linear, "sm_120"),
]
