"""What the verify step of speculation adds to attention: as many drafts for every request."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.speculative.eagle_utils import TreeMaskMode
from torch import Tensor

from rtkernels.engines import rehearsal
from rtkernels.engines.sglang import scope


class Drafts:
    """Its tensors keep their addresses, for the graphs. Without speculation, `count` is 0.

    Attributes:
        mask: Where a draft model writes each request's `[count, count]` tree.
    """

    def __init__(self, arguments: Any, max_requests: int, device: torch.device) -> None:
        values = resolving_view(arguments)
        self.count = values.speculative_num_draft_tokens if values.speculative_algorithm else 0
        self.is_looked_up = values.speculative_algorithm == "NGRAM"
        self.starts = torch.arange(max_requests + 1, dtype=torch.int32, device=device) * self.count
        trees = torch.ones(max_requests * self.count**2, dtype=torch.bool, device=device)
        is_read = scope.drafts_branch(arguments)
        self.mask = VerifyMask(trees, TreeMaskMode.QLEN_ONLY, max_requests, is_read)

    def tree(self, tokens: int) -> Tensor | None:
        """None for chains, which the causal mask serves."""
        return self.mask.buffer.view(-1, self.count)[:tokens] if self.mask.is_read else None

    def stage(self, step: Any) -> None:
        """The n-gram worker makes a mask of its own, where each row has the cached keys first."""
        if self.is_looked_up:
            whole = step.spec_info.custom_mask
            ends = (step.seq_lens + self.count).repeat_interleave(self.count).cumsum(0)
            at = ends[:, None] + torch.arange(-self.count, 0, device=ends.device)
            at.clamp_(max=len(whole) - 1)  # the requests that pad a batch have no rows
            torch.take(whole, at, out=self.tree(len(at)))

    def batches(self) -> Iterator[tuple[int, int, int, Tensor | None]]:
        """Requests, tokens, the longest query and the tree, for every kernel of a verify step."""
        for requests in rehearsal.token_counts(self.mask.max_bs) if self.count else ():
            yield requests, requests * self.count, self.count, self.tree(requests * self.count)
