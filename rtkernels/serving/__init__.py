"""What an engine keeps between steps, and what passes between the host and the GPU."""

from rtkernels.serving.drafts import advance_draft, begin_draft, ngram_draft
from rtkernels.serving.modality import modality_rows
from rtkernels.serving.requests import add_requests, new_batch
from rtkernels.serving.state import Batch, Status, Step
from rtkernels.serving.steps import advance_batch, schedule_step

__all__ = [
    "Batch",
    "Status",
    "Step",
    "add_requests",
    "advance_batch",
    "advance_draft",
    "begin_draft",
    "modality_rows",
    "new_batch",
    "ngram_draft",
    "schedule_step",
]
