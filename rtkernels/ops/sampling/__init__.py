"""From logits to tokens: constraints, filters, draws and log-probabilities."""

from rtkernels.ops.sampling.constraints import apply_penalties, apply_token_bitmask
from rtkernels.ops.sampling.drawing import sample
from rtkernels.ops.sampling.filtering import filter_logits, filter_probs, softmax
from rtkernels.ops.sampling.selection import token_logprobs, top_k

__all__ = [
    "apply_penalties",
    "apply_token_bitmask",
    "filter_logits",
    "filter_probs",
    "sample",
    "softmax",
    "token_logprobs",
    "top_k",
]
