"""What an engine keeps between steps, and what passes between the host and the GPU."""

from rtkernels.serving.drafts import advance_draft, begin_draft, ngram_draft
from rtkernels.serving.mailbox import TokenReader, Update, publish_tokens
from rtkernels.serving.modality import modality_rows
from rtkernels.serving.partitions import PartitionStream, partition_streams
from rtkernels.serving.pinned import pinned_empty, upload_small
from rtkernels.serving.requests import add_requests, new_batch
from rtkernels.serving.signals import LayerSignal
from rtkernels.serving.state import Batch, Status, Step
from rtkernels.serving.steps import advance_batch, schedule_step
from rtkernels.serving.transfer import transfer_kv, transfer_kv_by_address

__all__ = [
    "Batch",
    "LayerSignal",
    "PartitionStream",
    "Status",
    "Step",
    "TokenReader",
    "Update",
    "add_requests",
    "advance_batch",
    "advance_draft",
    "begin_draft",
    "modality_rows",
    "new_batch",
    "ngram_draft",
    "partition_streams",
    "pinned_empty",
    "publish_tokens",
    "schedule_step",
    "transfer_kv",
    "transfer_kv_by_address",
    "upload_small",
]
