"""What the plan/run wrappers share. A plan only keeps index arrays and options for `run`."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import as_dtype, offsets_of, with_scales
from rtkernels.compat.flashinfer._caches import (
    PagedCache,
    check_layout,
    refuse_swizzled_scales,
    scaled_caches,
)
from rtkernels.compat.flashinfer._scores import Scores, left_window, packed_mask
from rtkernels.compat.flashinfer.jit.attention.variants import ATTENTION_SINK
from rtkernels.compat.flashinfer.jit.core import refuse_own_source

HINT_STEP = 256  # keys; a hint that changed at every step would make a new plan in the op each time
VARIABLE_LENGTH = ("kv_indices", "mask")
MASK_ARRAYS = ("mask", "mask_indptr", "qo_indptr", "seq_lens")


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

    _backend = "auto"

    def __init__(
        self,
        device: torch.device,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        jit_args: Any = None,
        **buffers: Tensor | None,
    ) -> None:
        self._has_sink_variant = jit_args is not None
        if jit_args is not None and ATTENTION_SINK not in jit_args[-1:]:
            refuse_own_source()
        self.device = device
        self._kv_layout = check_layout(kv_layout)
        self._use_cuda_graph = use_cuda_graph
        self._buffers = buffers
        self._arrays: dict[str, Tensor] = {}
        self._planned_options: dict[str, Any] = {}
        self._scores = Scores()
        self._page_size = 0
        self._dtype: torch.dtype | None = None

    # Engines read these, private as they are.
    is_cuda_graph_enabled = property(lambda self: self._use_cuda_graph)
    _paged_kv_indices_buf = property(lambda self: self._buffers.get("kv_indices"))
    _custom_mask_buf = property(lambda self: self._buffers.get("mask"))
    _window_left = property(lambda self: self._scores.window_left)
    _logits_soft_cap = property(lambda self: self._scores.cap or 0.0)
    _sm_scale = property(lambda self: self._scores.scale)
    _causal = property(lambda self: self._scores.causal)

    def run_return_lse(self: Any, *args: Any, **options: Any) -> Any:
        """`run`, which also gives the log-sum-exps."""
        return self.run(*args, **options, return_lse=True)

    def forward_return_lse(self: Any, *args: Any, **options: Any) -> Any:
        """`forward`, which also gives the log-sum-exps."""
        return self.forward(*args, **options, return_lse=True)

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
        dtype: str | torch.dtype | None = None,
        batch_invariant: bool = False,
        **arrays: Tensor,
    ) -> None:
        """Make a plan of these arrays. The lengths are read on the host, for hints."""
        arrays.update(seq_lens=seq_lens.flatten().int())
        if "kv_indptr" in arrays and len(arrays["kv_indptr"]) > seq_lens.numel() + 1:
            arrays.update(kv_indptr=arrays["kv_indptr"][: seq_lens.numel() + 1])
        options: dict[str, Any] = dict(batch_invariant=batch_invariant)
        if self._use_cuda_graph:  # the lengths at capture say nothing of those at replay
            plan = self._fill_buffers(arrays, non_blocking)
        else:
            plan = {
                name: x.to(self.device, non_blocking=non_blocking) for name, x in arrays.items()
            }
            options.update(max_seqlen_k=-(-_greatest(arrays["seq_lens"]) // HINT_STEP) * HINT_STEP)
        if "qo_indptr" in arrays:
            longest = _greatest(arrays["qo_indptr"].cpu().diff())
            options.update(cu_seqlens_q=plan["qo_indptr"], max_seqlen_q=longest)
        if "mask" in arrays:
            options |= packed_mask(*(plan[name] for name in MASK_ARRAYS))
        self._arrays, self._planned_options = plan, options
        self._scores, self._page_size, self._dtype = scores, page_size, as_dtype(dtype)

    @torch.inference_mode()  # in which any tensor may be written, wherever it was made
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
            if x is not buffers[name]:
                buffers[name][: len(x)].copy_(x, non_blocking=non_blocking)
        self._buffers.update(buffers)
        return buffers

    def _options(
        self,
        q: Tensor,
        *factors: float | None,
        window_left: int | None = None,
        starts: Tensor | None = None,
        sinks: Tensor | None = None,
        variant: tuple[Any, ...] = (),
    ) -> dict[str, Any]:
        """All that the plan has for an attention op, except where its keys lie."""
        starts = self._plan.get("qo_indptr", starts)
        options = self._scores.options(q, *factors, starts=starts)
        options |= self._planned_options
        if window_left is not None:
            options["window"] = left_window(window_left)
        if self._has_sink_variant:
            sinks, scale = variant
            options["scale"] = Scores(sm_scale=scale).options(q, *factors)["scale"]
        if sinks is not None:
            options["sinks"] = sinks
        return options

    def _table(self, page_size: int, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The table and lengths for a paged op, which `options` learns how to read."""
        plan = self._plan
        if page_size != self._page_size:
            raise ValueError(f"the cache has pages of {page_size}; plan() had {self._page_size}")
        if "block_tables" in plan:
            return plan["block_tables"], plan["seq_lens"]
        options["page_indptr"] = plan["kv_indptr"]
        return plan["kv_indices"], plan["seq_lens"]

    def _operands(
        self, q: Tensor, cache: PagedCache, options: dict[str, Any], scales: Any = None
    ) -> tuple[Any, ...]:
        """Those of `rk.paged_attention`."""
        if self._backend == "trtllm-gen":
            refuse_swizzled_scales(scales)
        k, v = scaled_caches(cache, scales, self._kv_layout)
        return with_scales(q), k, v, *self._table(k.shape[1], options)


def _greatest(lengths: Tensor) -> int:
    return int(lengths.max()) if lengths.numel() else 0


def paged_lengths(indptr: Tensor, last_page_len: Tensor, page_size: int) -> Tensor:
    """A request without pages has no keys, whatever its `last_page_len`."""
    last_page_len = last_page_len.to(indptr.device)
    indptr = indptr[: len(last_page_len) + 1]
    if indptr.is_cuda:
        return rk.paged_seq_lens(indptr, last_page_len, page_size=page_size)
    pages = indptr.diff()
    return ((pages - 1) * page_size + last_page_len) * (pages > 0)


def asks_for_invariance(fixed_split_size: int | None, disable_split_kv: bool) -> bool:
    """Callers give either so that a request's bits do not depend on its batch."""
    return disable_split_kv or (fixed_split_size or 0) > 0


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
    """A plan's arrays for a table that takes the flat one's place, as it does in two backends."""
    is_used = block_tables is not None and backend in ("trtllm-gen", "cudnn")
    return dict(block_tables=block_tables) if is_used else {}


def refuse_profiler(use_profiler: bool) -> None:
    if use_profiler:
        refuse("flashinfer.*.plan", "use_profiler", "profile with Nsight Compute")
