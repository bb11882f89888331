"""The penalties, the draw and the logprobs of vLLM's sampler. Its other processors stay."""

from typing import Any

import torch
from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu.sample import logprob, prompt_logprob
from vllm.v1.worker.gpu.sample import sampler as stock

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.layers import GREEDY
from rtkernels.engines.takeover import first, layer_over
from rtkernels.engines.vllm import scope

# vLLM keeps the histories in host memory. Its own kernel moves 12 bytes of GPU memory for each word
# of the vocabulary, which take as long as the 4 bytes of a token over PCIe for every 32 words.
WORDS_PER_TOKEN = 32


def why_not(sampler: Any, config: Any) -> str | None:
    return scope.why_nothing(config) or first(
        (type(sampler) is not stock.Sampler, f"it is a {type(sampler).__name__}"),
        (getattr(sampler, "use_fp64_gumbel", False), "float64 noise was asked for"),
    )


def take_over(runner: Any) -> None:
    layer_over(runner.sampler, Sampler)
    layer_over(runner.sampler.penalties_state, Penalties)
    _skip_stock_filters(runner)


def choose_logprobs(are_ours: bool) -> None:
    """It holds for the process, in which an earlier engine may have chosen otherwise."""
    compute = top_logprobs if are_ours else logprob.compute_topk_scores
    stock.compute_topk_scores = prompt_logprob.compute_topk_scores = compute


def _skip_stock_filters(runner: Any) -> None:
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


def top_logprobs(logits: Tensor, count: int, tokens: Tensor, *args: Any, **options: Any) -> Any:
    """vLLM's function still ranks the chosen token, and serves raw logits and listed tokens."""
    if options.get("max_per_req_token_ids") or options.get("logits_mode"):
        return logprob.compute_topk_scores(logits, count, tokens, *args, **options)
    chosen, top, ids = rk.token_logprobs(logits, tokens, top_k=count)
    ranked = logprob.compute_topk_scores(
        logits, 0, tokens, *args, **options | dict(logits_mode=True)
    )
    return ranked._replace(
        logprob_token_ids=torch.cat([tokens[:, None], ids], 1),
        logprobs=torch.cat([chosen[:, None], top], 1),
    )


class Penalties:
    """Overrides for the penalties' processor. Drafts are not in the histories yet."""

    def apply(self: Any, logits: Tensor, step: Any) -> Tensor:
        is_penalized = self.use_penalty[step.idx_mapping_np]
        longest = step.seq_lens_upper_bound_np[: len(is_penalized)].max()
        has_drafts = len(logits) > len(is_penalized)
        if not is_penalized.any() or has_drafts or longest * WORDS_PER_TOKEN > logits.shape[1]:
            return super().apply(logits, step)  # type: ignore[misc]
        return rk.apply_penalties(
            logits,
            self.req_states.all_token_ids.gpu,
            lengths=step.pos + 1,
            requests=step.expanded_idx_mapping,
            prompt_lens=self.req_states.prompt_len.gpu,
            repetition=self.repetition_penalty.gpu,
            frequency=self.frequency_penalty.gpu,
            presence=self.presence_penalty.gpu,
        )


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
            rk.apply_penalties(logits, longs[:, None])

        plan.add_by_tokens(run, config.scheduler_config.max_num_seqs)
        rows = min(prompt_logprob.CHUNK_SIZE, config.scheduler_config.max_num_batched_tokens)
        for dtype in model.head_dtype, torch.float32:
            most = max(rows, config.scheduler_config.max_num_seqs)
            plan.add_logprobs(most, model.get_vocab_size(), dtype)
