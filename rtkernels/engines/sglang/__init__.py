"""The plug-in for SGLang.

While SGLang resolves its arguments, our attention becomes the default. Once a model and its cache
are loaded, and before any graph is captured, we take over the other layers.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import caller_supplied, declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from rtkernels.engines.sglang import scope

logger = logging.getLogger("sglang.rtkernels")

PAGE_SIZE = 16  # the smallest that goes through Hopper's TMA; SGLang's default is 1


def install() -> None:
    register_resolution_hook("handle_attention_backend_compatibility")(_choose_attention)
    runner = "sglang.srt.model_executor.model_runner.ModelRunner"
    HookRegistry.register(f"{runner}.init_attention_backends", _take_over, HookType.AROUND)


def _choose_attention(arguments: Any, resolve_rest: Callable[[Any], None]) -> None:
    if scope.why_not_attention(arguments) is None:
        declare_resolution(arguments, "rtkernels", attention_backend=scope.BACKEND)
        if not caller_supplied(arguments, "page_size"):
            declare_resolution(arguments, "rtkernels", page_size=PAGE_SIZE)
    resolve_rest(arguments)


def _take_over(init_attention_backends: Callable[[Any], None], runner: Any) -> None:
    """Its imports wait until here, since only a process that holds a model needs them."""
    from rtkernels.engines.sglang.adoption import Adoption

    init_attention_backends(runner)
    adoption = Adoption(runner)
    adoption.adopt()
    runner.rtkernels_report = adoption.report
    logger.info("%s", adoption.report)
    adoption.plan.run(logger, "the model")
