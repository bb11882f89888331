"""Speculative decoding: which of a draft's tokens the target model accepts."""

from rtkernels.ops.speculative.chain import verify_draft, verify_draft_candidates
from rtkernels.ops.speculative.tree import build_draft_tree, verify_draft_tree

__all__ = ["build_draft_tree", "verify_draft", "verify_draft_candidates", "verify_draft_tree"]
