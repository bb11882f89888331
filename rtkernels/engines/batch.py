"""What attention needs to know of a step's requests."""

import dataclasses

from torch import Tensor

from rtkernels.engines import rehearsal


@dataclasses.dataclass
class Batch:
    """Its tensors are on the device, where the engine's graphs can refill them."""

    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None  # None if each request has one token
    tokens: int
    query_hint: int
    causal: bool | Tensor = True

    @classmethod
    def of(
        cls, table: Tensor, seq_lens: Tensor, starts: Tensor, tokens: int, longest: int
    ) -> "Batch":
        is_decode = longest == 1 and tokens == len(seq_lens)
        hint = rehearsal.query_hint(longest)
        return cls(table, seq_lens, None if is_decode else starts, tokens, hint)

    @classmethod
    def stand_in(cls, table: Tensor, requests: int, tokens: int, longest: int) -> "Batch":
        starts = table.new_empty(requests + 1)
        return cls.of(table[:requests], starts[:requests], starts, tokens, longest)
