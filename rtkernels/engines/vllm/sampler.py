"""The draw at the end of vLLM's sampler, which has applied its logits processors by then."""

from typing import Any

import torch
from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu.sample.sampler import Sampler as StockSampler

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.takeover import first
from rtkernels.engines.vllm import scope


def why_not(sampler: Any, config: Any) -> str | None:
    return scope.why_nothing(config) or first(
        (type(sampler) is not StockSampler, f"it is a {type(sampler).__name__}"),
        (getattr(sampler, "use_fp64_gumbel", False), "float64 noise was asked for"),
    )


def skip_stock_filters(runner: Any) -> None:
    """Only drafts still need vLLM's top-k and top-p, which Triton takes 40 s to compile."""
    if runner.speculative_config is None:
        for kernel in topk_topp_triton._levels_warmup, topk_topp_triton._filter_warmup:
            runner.jit_warmup_registry._registrations.pop(kernel, None)


def draw(
    logits: Tensor, keeps_filtered: bool, filters: dict[str, Tensor], **noise: Any
) -> tuple[Tensor, Tensor]:
    """The tokens, and the logits: after the filters if the caller wants them so."""
    if keeps_filtered and filters:
        logits, filters = rk.filter_logits(logits, **filters), {}
    return rk.sample(logits, **filters, **noise).long(), logits


GREEDY = dict(temperature=0.0, seed=0, offset=0)


class Sampler:
    """Overrides for vLLM's sampler."""

    @property
    def keeps_filtered(self: Any) -> bool:
        return self.return_sampling_mask or self.logprobs_mode in PROCESSED_LOGPROBS_MODES

    def _sample_random(
        self: Any,
        processed_logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping_np: Any,
        pos: Tensor,
        top_k: Tensor | None,
        top_p: Tensor | None,
        use_fused_sampler: bool,
    ) -> tuple[Tensor, Tensor]:
        """A request's token depends only on its logits, its seed and its position."""
        states, noise = self.sampling_states, GREEDY
        if states.temperature.np[idx_mapping_np].any():
            # The logits are divided already, so only a temperature of 0 still counts.
            temperature = states.temperature.gpu[expanded_idx_mapping].sign()
            seeds = states.seeds.gpu[expanded_idx_mapping]
            noise = dict(temperature=temperature, seed=seeds, offset=pos)
        filters = {name: x for name, x in dict(top_k=top_k, top_p=top_p).items() if x is not None}
        return draw(processed_logits, self.keeps_filtered, filters, **noise)

    def rehearse(self: Any, plan: rehearsal.Rehearsal, config: Any) -> None:
        model = config.model_config

        def run(rows: int) -> None:
            floats, longs = (plan.empty(rows, dtype=d) for d in (torch.float32, torch.int64))
            top_k = dict(top_k=plan.empty(rows, dtype=torch.int32))
            top_p = dict(top_p=floats)
            for noise in GREEDY, dict(temperature=floats, seed=longs, offset=longs):
                unprocessed = plan.empty(rows, model.get_vocab_size(), dtype=model.head_dtype)
                draw(unprocessed, False, {}, **noise)
                for filters in {}, top_k, top_p, top_k | top_p:
                    logits = plan.empty(*unprocessed.shape, dtype=torch.float32)
                    draw(logits, self.keeps_filtered, filters, **noise)

        plan.add_by_tokens(run, config.scheduler_config.max_num_seqs)
