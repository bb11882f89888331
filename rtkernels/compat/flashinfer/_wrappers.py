"""What the plan/run wrappers share. A plan only keeps index arrays and options for `run`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat.flashinfer._scores import Scores, attend, packed_mask
from rtkernels.compat.flashinfer._tensors import (
    PagedCache,
    check_layout,
    offsets_of,
    split_cache,
    with_scales,
)

HINT_STEP = 256  # keys; a hint that changed at every step would make a new plan in the op each time
VARIABLE_LENGTH = ("kv_indices", "mask")


class Workspaces:
    """Ops take scratch from torch's allocator, so the caller's workspaces are never touched."""

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        """Does nothing."""

    def end_forward(self) -> None:
        """Does nothing."""


class Wrapper(Workspaces):
    """In CUDA-graph mode, plans go into `buffers`, or into arrays that the first plan makes."""

    def __init__(
        self,
        device: torch.device,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        jit_args: Any = None,
        **buffers: Tensor | None,
    ) -> None:
        if jit_args is not None:
            refuse("flashinfer.*Wrapper", "jit_args", "write the variant as an rk.Hook")
        self.device = device
        self._kv_layout = check_layout(kv_layout)
        self._use_cuda_graph = use_cuda_graph
        self._buffers = buffers
        self._arrays: dict[str, Tensor] = {}
        self._hints: dict[str, int] = {}
        self._scores = Scores()
        self._page_size = 0

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._use_cuda_graph

    @property
    def _plan(self) -> dict[str, Tensor]:
        if not self._arrays:
            raise RuntimeError(f"{type(self).__name__} has no plan; call plan() first")
        return self._arrays

    def _keep(
        self,
        scores: Scores,
        seq_lens: Tensor,
        *,
        page_size: int = 0,
        non_blocking: bool = True,
        **arrays: Tensor,
    ) -> None:
        """Make a plan of these arrays. The lengths are read on the host, for hints."""
        arrays.update(seq_lens=seq_lens.flatten().int())
        if self._use_cuda_graph:
            self._arrays = self._fill_buffers(arrays, non_blocking)
            self._hints = {}  # the lengths at capture say nothing of those at replay
        else:
            self._arrays = {
                name: x.to(self.device, non_blocking=non_blocking) for name, x in arrays.items()
            }
            self._hints = dict(
                max_seqlen_k=-(-_greatest(arrays["seq_lens"]) // HINT_STEP) * HINT_STEP
            )
        if "qo_indptr" in arrays:
            self._hints.update(max_seqlen_q=_greatest(arrays["qo_indptr"].cpu().diff()))
        self._scores, self._page_size = scores, page_size

    def _fill_buffers(self, arrays: dict[str, Tensor], non_blocking: bool) -> dict[str, Tensor]:
        buffers: dict[str, Tensor] = {}
        for name, x in arrays.items():
            is_given = name in self._buffers
            buffer = self._buffers[name] if is_given else torch.empty_like(x, device=self.device)
            if buffer is None:
                raise ValueError(f"use_cuda_graph is True, but there is no buffer for {name}")
            if len(x) > len(buffer) if name in VARIABLE_LENGTH else x.shape != buffer.shape:
                raise ValueError(
                    f"{name} has shape {list(x.shape)}; its CUDA-graph buffer has"
                    f" {list(buffer.shape)}"
                )
            buffers[name] = buffer
        for name, x in arrays.items():
            buffers[name][: len(x)].copy_(x, non_blocking=non_blocking)
        self._buffers.update(buffers)
        return buffers

    def _options(
        self,
        q: Tensor,
        *factors: float | None,
        window_left: int | None = None,
        starts: Tensor | None = None,
    ) -> dict[str, Any]:
        """All that the plan has for an attention op, except where its keys lie."""
        plan, scores = self._plan, self._scores
        starts = plan.get("qo_indptr", starts)
        if window_left is not None:
            scores = dataclasses.replace(scores, window_left=window_left)
        options = scores.options(q, *factors, starts=starts) | self._hints
        if "mask" in plan:
            options |= packed_mask(plan["mask"], plan["mask_indptr"], starts, plan["seq_lens"])
        return dict(options, cu_seqlens_q=starts)

    def _run_paged(self, function: Any, *arrays: Any, page_size: int, **options: Any) -> Any:
        """Call an op that takes the plan's table and lengths after these arrays."""
        plan = self._plan
        if page_size != self._page_size:
            raise ValueError(f"the cache has pages of {page_size}; plan() had {self._page_size}")
        table = plan.get("block_tables")
        if table is None:
            table, options["page_indptr"] = plan["kv_indices"], plan["kv_indptr"]
        return attend(function, *arrays, table, plan["seq_lens"], **options)

    def _run_on_cache(self, q: Tensor, cache: PagedCache, **options: Any) -> Any:
        k, v = split_cache(cache, self._kv_layout)
        operands = map(with_scales, (q, k, v))
        return self._run_paged(rk.paged_attention, *operands, page_size=k.shape[1], **options)


def _greatest(lengths: Tensor) -> int:
    return int(lengths.max()) if lengths.numel() else 0


def planned_mask(
    mask: Tensor | None,
    packed: Tensor | None,
    qo_indptr: Tensor,
    seq_lens: Tensor,
    device: torch.device,
) -> dict[str, Tensor]:
    """A plan's arrays for the requests' flattened masks, each packed from a fresh byte."""
    if mask is None and packed is None:
        return {}
    bits = qo_indptr.cpu().diff().long() * seq_lens.cpu().flatten()
    starts = offsets_of((bits + 7) // 8)
    name, given, expected = (
        ("custom_mask", mask, bits.sum())
        if packed is None
        else ("packed_custom_mask", packed, starts[-1])
    )
    assert given is not None
    if given.numel() < expected:
        raise ValueError(f"{name} has {given.numel()} entries; the requests need {int(expected)}")
    if packed is None:
        given, _ = rk.pack_bits(given.to(device).flatten(), indptr=offsets_of(bits).to(device))
    return dict(mask=given[: int(starts[-1])], mask_indptr=starts) if starts[-1] else {}


def dense_table(block_tables: Tensor | None, backend: str) -> dict[str, Tensor]:
    """A plan's arrays for a table that takes the flat one's place, as it does in one backend."""
    is_used = block_tables is not None and backend == "trtllm-gen"
    return dict(block_tables=block_tables) if is_used else {}


def refuse_profiler(use_profiler: bool) -> None:
    if use_profiler:
        refuse("flashinfer.*.plan", "use_profiler", "profile with Nsight Compute")
