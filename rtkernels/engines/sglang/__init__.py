"""The plug-in for SGLang.

While SGLang resolves its arguments, our attention becomes the default. Quantized weights are
repacked as they are loaded. Once the cache is made, and before any graph is captured, we take over
the layers.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import (
    get_default_attn_backend,
    mamba_extra_buffer_of,
    model_config_of,
    resolving_view,
    use_mla_backend,
)
from sglang.srt.arg_groups.overrides import caller_supplied, declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_server_args

from rtkernels import engines
from rtkernels.engines.sglang import scope
from rtkernels.engines.takeover import layer_over

logger = logging.getLogger("sglang.rtkernels")

PAGE_SIZE = 16  # the smallest that goes through Hopper's TMA; SGLang's default is 1


def install() -> None:
    register_resolution_hook("handle_attention_backend_compatibility")(_choose_defaults)
    runner = "sglang.srt.model_executor.model_runner.ModelRunner"
    penalties = "sglang.srt.sampling.penalties"
    for target, hook in (
        (f"{runner}.load_model", _load),
        (f"{runner}.init_attention_backends", _take_over),
        (f"{penalties}.PenaltyStatePool.__init__", _make_penalty_pool),
        (f"{penalties}.PenaltyRows.apply", _apply_penalties),
    ):
        HookRegistry.register(target, hook, HookType.AROUND)


def _choose_defaults(arguments: Any, resolve_rest: Callable[[Any], None]) -> None:
    values, chosen = resolving_view(arguments), dict[str, Any]()
    if scope.why_not_attention(arguments) is None:
        chosen.update(attention_backend=scope.BACKEND)
        if not (caller_supplied(arguments, "page_size") or scope.is_sparse(arguments)):
            has_no_buffer = values.uses_mamba_radix_cache and not mamba_extra_buffer_of(values)
            needs_single = has_no_buffer or scope.drafts_branch(arguments)
            chosen.update(page_size=1 if needs_single else PAGE_SIZE)
        if values.speculative_algorithm and not values.speculative_draft_attention_backend:
            model = use_mla_backend(arguments), model_config_of(arguments)
            chosen.update(
                speculative_draft_attention_backend=get_default_attn_backend(values, *model)
            )
    if scope.why_nothing(arguments) is None:
        if scope.why_not_experts(arguments) is None:
            chosen.update(disable_shared_experts_fusion=True)  # else its router would append them
        elif scope.is_moe_backend_unasked(arguments):
            chosen.update(moe_runner_backend="auto")
    declare_resolution(arguments, "rtkernels", **chosen)
    resolve_rest(arguments)


# The hooks' imports wait until they run, since only a process that holds a model needs them.


def _load(load_model: Callable[[Any], None], runner: Any) -> None:
    from rtkernels.engines.sglang import quantized

    is_ours = not (runner.is_draft_worker or scope.why_nothing(runner.server_args))
    with quantized.taken_over(runner.server_args) if is_ours else contextlib.nullcontext():
        load_model(runner)
    if is_ours and engines.is_on(engines.LOSSLESS):  # before the cache takes what memory is left
        quantized.shrink(runner.model, runner.server_args)


def _take_over(init_attention_backends: Callable[[Any], None], runner: Any) -> None:
    from rtkernels.engines.sglang.adoption import Adoption

    init_attention_backends(runner)
    adoption = Adoption(runner)
    adoption.adopt()
    runner.rtkernels_report = adoption.report
    logger.info("%s", adoption.report)
    adoption.plan.run(logger, "the model")


def _make_penalty_pool(init: Callable[..., None], pool: Any, *args: Any, **named: Any) -> None:
    from rtkernels.engines.sglang.sampler import PenaltyPool

    init(pool, *args, **named)
    if scope.why_not_penalties(arguments := get_server_args()) is None:
        layer_over(pool, PenaltyPool)
        pool.prepare(model_config_of(arguments).context_len)


def _apply_penalties(apply: Callable[[Any, Any], None], step: Any, logits: Any) -> None:
    if hasattr(step.pool, "penalize"):
        step.pool.penalize(logits, step.rows, step.penalty_indices)
    else:
        apply(step, logits)
