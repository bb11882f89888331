"""SGLang's sampler and penalties. Its pipeline still applies grammars and other processors."""

from typing import Any

import torch
from sglang.srt.layers import sampler as stock
from sglang.srt.layers.logprob_processor import LogprobResult
from sglang.srt.sampling.penalties import async_h2d_tensor
from torch import Tensor

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.layers import GREEDY


class Sampler:
    """Overrides for the sampler. Temperature, filters and the draw are one op."""

    def forward(
        self: Any,
        output: Any,
        info: Any,
        return_logprob: bool,
        top_counts: Any,
        token_ids: Any,
        positions: Tensor,
        *,
        logprob_logits: Tensor | None = None,
    ) -> Tensor:
        if info.sampling_mask_batch_indices is not None or logprob_logits is not None:
            arguments = output, info, return_logprob, top_counts, token_ids, positions
            return super().forward(*arguments, logprob_logits=logprob_logits)  # type: ignore[misc]
        logits, is_greedy = output.next_token_logits, info.facts.all_greedy
        tokens = rk.sample(logits, **(GREEDY if is_greedy else _draw_options(info, positions)))
        if return_logprob:
            if not (is_greedy or stock.SGLANG_RETURN_ORIGINAL_LOGPROB):
                rk.filter_logits(logits, temperature=info.temperatures.view(-1), out=logits)
            self._logprobs(logits, tokens, top_counts, token_ids).write_output_to(output)
        self._sync_token_ids_across_tp(tokens, info)
        return tokens

    def _logprobs(self: Any, logits: Tensor, tokens: Tensor, counts: Any, token_ids: Any) -> Any:
        if any(ids is not None for ids in token_ids):
            processor = self.output_logprob_processor
            return processor.compute_logprobs(logits.log_softmax(-1), counts, token_ids, tokens)
        chosen, top, ids = rk.token_logprobs(logits, tokens, top_k=max(counts))
        least = torch.finfo(chosen.dtype).min  # JSON has no -inf
        result = LogprobResult(chosen.clamp_(min=least))
        if max(counts):
            result.top_logprobs_val, result.top_logprobs_idx = (
                [row[:count] for row, count in zip(rows, counts, strict=True)]
                for rows in (top.clamp_(min=least), ids)
            )
        return result


def _draw_options(info: Any, positions: Tensor) -> dict[str, Any]:
    """A seeded request's token depends only on its logits, its seed and its position."""
    temperature, seed = info.temperatures.view(-1), info.sampling_seeds
    if info.facts.any_greedy:  # which SGLang says with a top-k of 1, where we would keep ties
        temperature = temperature * (info.top_ks > 1)
    if seed is None:  # torch's generator is the one that SGLang seeds alike on every rank
        seed = torch.randint(2**62, positions.shape, device=positions.device)
    options = dict(temperature=temperature, seed=seed, offset=positions)
    if info.facts.truncates:
        options.update(top_k=info.top_ks, top_p=info.top_ps, min_p=info.min_ps, joint=True)
    return options


class PenaltyPool:
    """Overrides for the penalties' state. It keeps each request's tokens, not a count of each."""

    def prepare(self: Any, longest: int) -> None:
        """The overlap scheduler may draw a token past a request's last."""
        self.history = torch.zeros(0, longest + 1, dtype=torch.int32, device=self.device)

    def _write_pending(self: Any) -> None:
        replays = {index: tokens for index, tokens in self.pending_init.items() if tokens}
        super()._write_pending()  # type: ignore[misc]
        if (more := len(self.tables.lens) - len(self.history)) > 0:
            self.history = torch.nn.functional.pad(self.history, (0, 0, 0, more))
        for index, tokens in replays.items():  # of a request that was preempted
            row = async_h2d_tensor(torch.tensor(tokens, dtype=torch.int32), self.device)
            self.history[index, : len(row)] = row

    def accumulate(self: Any, rows: Tensor, indices: Tensor, tokens: Tensor, _: None) -> None:
        if tables := self.live_tables():
            lengths = tables.lens[indices]
            self.history[indices, lengths] = tokens[rows, 0].int()
            tables.lens[indices] = lengths + 1

    def penalize(self: Any, logits: Tensor, rows: Tensor, indices: Tensor) -> None:
        if tables := self.live_tables():
            requests = indices.new_full((len(logits),), -1).index_copy_(0, rows, indices)
            history = self.history[: len(tables.lens)]
            _penalize(logits, history, tables.lens[requests], requests, tables)


def _penalize(logits: Tensor, history: Tensor, lengths: Tensor, requests: Tensor, by: Any) -> None:
    """SGLang subtracts before it scales."""
    rows = dict(lengths=lengths, requests=requests)
    stops = dict(min_tokens=by.min_new_tokens, stop_tokens=by.stop_token_ids)
    rk.apply_penalties(
        logits, history, frequency=by.frequency, presence=by.presence, **stops, **rows
    )
    rk.apply_penalties(logits, history, repetition=by.repetition, **rows)


def rehearse(plan: rehearsal.Rehearsal, most: int, vocabulary: int) -> None:
    def run(rows: int) -> None:
        logits = plan.empty(rows, vocabulary, dtype=torch.float32)
        floats, ints, longs = (
            plan.empty(rows, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int64)
        )
        noise = dict(temperature=floats, seed=longs, offset=longs)
        filters = dict(top_k=ints, top_p=floats, min_p=floats, joint=True)
        for options in GREEDY, noise, noise | filters:
            rk.sample(logits, **options)
        rk.filter_logits(logits, temperature=floats, out=logits)
        rk.apply_penalties(logits, ints[:, None])

    plan.add_by_tokens(run, most)
    plan.add_logprobs(most, vocabulary, torch.float32)
