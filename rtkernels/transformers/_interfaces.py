"""Importing this enters "rtkernels" in transformers' interfaces."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from rtkernels.transformers._attention import NAME, attend
from rtkernels.transformers._experts import run_experts
from rtkernels.transformers._masks import make_mask

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
ExpertsInterface.register(NAME, run_experts)
