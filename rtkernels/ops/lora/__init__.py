"""Many low-rank adapters (LoRAs) in one batch."""

from rtkernels.ops.lora.update import add_lora

__all__ = ["add_lora"]
