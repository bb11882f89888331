"""From logits to tokens: constraints, filters, draws and log-probabilities."""

from rtkernels.ops.sampling.chunks import Chunking, Input, check_rows
from rtkernels.ops.sampling.constraints import apply_penalties, apply_token_bitmask
from rtkernels.ops.sampling.drawing import sample
from rtkernels.ops.sampling.filtering import filter_logits, filter_probs, softmax
from rtkernels.ops.sampling.options import check_option, check_seeds, seeds
from rtkernels.ops.sampling.selection import RUN, token_logprobs, top_k

__all__ = [
    "RUN",
    "Chunking",
    "Input",
    "apply_penalties",
    "apply_token_bitmask",
    "check_option",
    "check_rows",
    "check_seeds",
    "filter_logits",
    "filter_probs",
    "sample",
    "seeds",
    "softmax",
    "token_logprobs",
    "top_k",
]
