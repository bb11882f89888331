"""One checked attention call in the form that every attention kernel takes (problem.cuh)."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rtkernels.ops.attention import hooks
from rtkernels.ops.attention.operands import (
    Operand,
    element_of,
    four_bit_element,
    is_by_channel,
    scaled_axes,
    scales_of,
)
from rtkernels.ops.attention.options import MAX_LENGTH, Options, Results
from rtkernels.ops.common.cache_groups import Groups, has_groups
from rtkernels.ops.common.cache_layout import zero_points
from rtkernels.ops.common.offsets import offsets
from rtkernels.ops.common.quantized_argument import scale_grid, values_of, zero_grid
from rtkernels.ops.common.tiling import ceil_div, divisor, vector_size
from rtkernels.ops.common.views import broadcast_to, elements_as_rows, with_trailing_axes
from rtkernels.runtime import DType, Spec

UNBOUNDED = 2 * MAX_LENGTH
ALL_REQUESTS = range(MAX_LENGTH + 1)


class Spans(NamedTuple):
    """Each request's first index and the one past its last, as arrays or one number for all."""

    begins: Spec | int
    ends: Spec | int


@dataclasses.dataclass(frozen=True)
class Keys:
    """Where the keys and values lie.

    Attributes:
        as_rows: Views an array shaped like `k` as `[layers, pages, page_size, kv_heads, width]`.
        max_entries: The length of a row of the table, or without one of `k`.
        starts: Where each request's part of those entries starts; None if it has them all.
        used: Which keys of its storage it attends to.
        run_starts: `[requests, runs]`, for a table with an entry per run of pages (problem.cuh).
        key_tokens: How many tokens a key stands for. `used` counts tokens.
        has_packed_rows: `v` starts at the codes of packed_rows.cuh's rows.
    """

    k: Operand
    v: Operand
    as_rows: Callable[[Spec], Spec]
    max_entries: int
    used: Spans
    starts: Spec | None = None
    table: Spec | None = None
    layer: Spec | int | None = None
    run_starts: Spec | None = None
    key_tokens: int = 1
    has_packed_rows: bool = False


def mask_columns(mask: Spec) -> int:
    return mask.shape[-1] * (8 if mask.dtype == DType.uint8 else 1)


class Problem:
    """A call's arrays under fixed axes, with the sizes that choose its kernel.

    Attributes:
        q: `[requests, tokens, heads, head_dim]`, and `out` and `lse` (of width 1) likewise. When
            requests are packed along the tokens, the first axis has size 1 and stride 0. A float32
            `out` is a part for a later merge, and its `lse` has width 2 (`Mass` in merge.cuh).
        k: `[layers, pages, page_size, kv_heads, head_dim]`, and `v` likewise. Without a table, a
            page is a row of the batch.
        latent_q: A second query, shaped like `out`, whose product with `v` adds to the scores.
    """

    def __init__(
        self,
        options: Options,
        keys: Keys,
        num_requests: int,
        results: Results,
        latent_q: Spec | None = None,
        quant_scale: Spec | float | None = None,
    ) -> None:
        self.options, self.keys, self.num_requests = options, keys, num_requests
        self.is_paged = keys.table is not None
        self.has_head_tables = keys.table is not None and keys.table.ndim == 3
        self.is_packed = options.cu_seqlens_q is not None
        out, *others = results if isinstance(results, tuple) else (results,)
        self.quant_scale = quant_scale
        self.out_scale = None if quant_scale is None else others.pop(0)
        lse = next(iter(others), None)
        self.q, self.out = self._query_rows(values_of(options.q)), self._query_rows(out)
        self.latent_q = latent_q and self._query_rows(latent_q)
        self.lse = lse and self._query_rows(with_trailing_axes(lse, out.ndim))
        self.k, self.v = keys.as_rows(values_of(keys.k)), keys.as_rows(values_of(keys.v))
        q_scales, *kv_scales = map(scales_of, (options.q, keys.k, keys.v))
        self.q_scales = q_scales and self._query_rows(q_scales)
        self.k_scales, self.v_scales = (scales and keys.as_rows(scales) for scales in kv_scales)
        self.k_groups, self.v_groups = (Groups.of(x, keys.as_rows) for x in (keys.k, keys.v))
        _, self.max_tokens, self.heads, self.head_dim = self.q.shape
        self.kv_heads, self.value_dim = self.v.shape[-2], keys.v.shape[-1]
        self.group = max(self.heads // self.kv_heads, 1)
        self.page_size = max(self.k.shape[2], 1) if self.is_paged else 1

    def _query_rows(self, array: Spec) -> Spec:
        shape, strides = array.shape, array.strides
        if array.ndim == 4:
            return array
        if self.is_paged and not self.is_packed:
            return array.view((shape[0], 1, *shape[1:]), (strides[0], 0, *strides[1:]))
        return array.view((1, *shape), (0, *strides))

    @property
    def total_tokens(self) -> int:
        return self.q.shape[0] * self.max_tokens

    @property
    def is_empty(self) -> bool:
        """Whether there is at most padding, or a scale, to write."""
        return self.num_requests == 0 or self.out.size == 0

    @property
    def likely_max_queries(self) -> int:
        """Of one request. A guess, fit only for choosing tiles."""
        if not self.is_packed:
            return self.max_tokens
        if_none_is_empty = max(self.max_tokens - self.num_requests + 1, 1)
        return min(self.options.max_seqlen_q or if_none_is_empty, self.max_tokens)

    @property
    def likely_max_keys(self) -> int:
        """That one request's queries see between them. A guess too."""
        capacity = self.keys.max_entries * self.page_size
        in_window = self.window[0] + self.likely_max_queries
        hint = ceil_div(self.options.max_seqlen_k or 0, self.keys.key_tokens)
        return min(hint or capacity, capacity, in_window)

    @property
    def window(self) -> tuple[int, int]:
        sides = self.options.window or (None, None)
        numbers = (None if isinstance(side, Spec) else side for side in sides)
        left, right = (UNBOUNDED if side is None else min(side, UNBOUNDED) for side in numbers)
        return left, 0 if self.options.causal is True else right

    @property
    def has_key_scales(self) -> bool:
        """Whether the scales of k or v may differ between pages or slots."""
        axes = (self.keys.as_rows(scaled_axes(x)) for x in (self.keys.k, self.keys.v))
        return self.k_scales is not None and any(array.shape[1:3] != (1, 1) for array in axes)

    @property
    def by_channel(self) -> tuple[bool, bool]:
        """Of k and of v. The two parts of a latent row go together, even if one has one channel."""
        k, v = is_by_channel(self.keys.k), is_by_channel(self.keys.v)
        return (k or v, k or v) if self.latent_q else (k, v)

    @property
    def needs_portable(self) -> bool:
        """Whether it has a feature that only the kernels on attend.cuh know."""
        return self.options.rope_inv_freq is not None or self.has_head_tables

    @property
    def is_plain(self) -> bool:
        """Whether it has none of those, and no 4-bit codes, scales per channel or zero points."""
        return not (self.needs_portable or four_bit_element(self.keys.k) or any(self.by_channel))

    @property
    def group_vector(self) -> int:
        """How many of NVFP4's scales one load takes."""
        k, v = self.k_groups.scales, self.v_groups.scales
        return vector_size(math.gcd(k.shape[-1], v.shape[-1]), k, v) if k and v else 1

    @property
    def writes_padding(self) -> bool:
        """Whether there may be tokens that no request has, in a result that starts unwritten."""
        is_new = self.options.out is None or self.lse is not None
        return self.is_packed and is_new and self.heads > 0

    @property
    def headers(self) -> dict[str, str]:
        return hooks.headers(self.options.score_hook, self.options.mask_hook)

    def output_constants(self) -> dict[str, Any]:
        """For rows.cuh."""
        return dict(
            T=self.options.result_dtype,
            Out=DType.float8_e4m3fn if self.out_scale else self.out.dtype,
            VALUE_DIM=self.value_dim,
            OUT_VECTOR=vector_size(self.value_dim, self.out),
        )

    def constants(self) -> dict[str, Any]:
        """For problem.cuh, scores.cuh and the headers of the ways in which keys are stored."""
        options, flags = self.options, self._causal_flags
        return dict(
            self.output_constants(),
            Query=element_of(options.q),
            Cached=four_bit_element(self.keys.k) or element_of(self.keys.k),
            MaskElement=options.mask.dtype if options.mask else DType.bool,
            Frequency=options.rope_inv_freq.dtype if options.rope_inv_freq else DType.float32,
            PageNumber=self.keys.table.dtype if self.keys.table else DType.int32,
            CausalFlag=flags.dtype if flags else DType.bool,
            HEAD_DIM=self.head_dim,
            IS_PAGED=self.is_paged,
            HAS_LATENT=self.latent_q is not None,
            KEY_TOKENS=self.keys.key_tokens,
            HAS_PACKED_ROWS=self.keys.has_packed_rows,
            HAS_HEAD_TABLES=self.has_head_tables,
            HAS_RUNS=self.keys.run_starts is not None,
            HAS_DEVICE_WINDOW=any(isinstance(side, Spec) for side in options.window or ()),
            HAS_CAUSAL_FLAGS=flags is not None,
            HAS_SOFTCAP=options.softcap is not None,
            HAS_ALIBI=options.alibi_slopes is not None,
            HAS_MASK=options.mask is not None,
            HAS_KEY_SCALES=self.has_key_scales,
            K_BY_CHANNEL=self.by_channel[0],
            V_BY_CHANNEL=self.by_channel[1],
            HAS_ROPE=options.rope_inv_freq is not None,
            ROPE_INTERLEAVED=options.rope_interleaved,
        )

    def output_params(self) -> dict[str, object]:
        """The fields of `Output`."""
        scales = dict(quant_scale=self.quant_scale, scale=self.out_scale)
        return dict(scales, out=self.out, lse=self.lse, group=divisor(self.group))

    def group_params(self) -> dict[str, object]:
        """The fields of `KeyAndValueGroups`."""
        return dict(k=self.k_groups._asdict(), v=self.v_groups._asdict())

    def params(self, served: range = ALL_REQUESTS) -> dict[str, object]:
        """The fields of `Problem`, for a launch that serves the requests of so many queries."""
        options, keys = self.options, self.keys
        window_left, window_right = self.window
        left, right = (x if isinstance(x, Spec) else -1 for x in options.window or (None, None))
        return dict(
            q=self.q,
            k=self.k,
            v=self.v,
            latent_q=self.latent_q,
            q_scales=self.q_scales,
            k_scales=self.k_scales,
            v_scales=self.v_scales,
            output=self.output_params(),
            tokens=offsets(options.cu_seqlens_q, self.max_tokens),
            storage=offsets(keys.starts, keys.max_entries),
            keys=keys.used._asdict(),
            num_requests=self.num_requests if self.heads else 0,
            num_kv_heads=self.kv_heads,
            max_request_entries=MAX_LENGTH // (self.page_size * keys.key_tokens),
            served=dict(begin=served.start, end=served.stop),
            writes_padding=self.writes_padding and 0 in served,
            keeps_padding=options.out is not None,
            table=keys.table,
            run_starts=keys.run_starts,
            num_runs=keys.run_starts.shape[1] if keys.run_starts else 0,
            num_pages=self.k.shape[1],
            page_size=divisor(self.page_size),
            layer_index=keys.layer,
            num_layers=self.k.shape[0],
            scale=self.head_dim**-0.5 if options.scale is None else options.scale,
            window_left=window_left,
            window_right=window_right,
            device_left=left,
            device_right=right,
            causal=self._causal_flags,
            softcap=options.softcap or 0.0,
            sinks=options.sinks,
            alibi_slopes=options.alibi_slopes,
            mask=options.mask and self._mask_rows(options.mask),
            mask_columns=min(mask_columns(options.mask), UNBOUNDED) if options.mask else 0,
            masks_new_keys=options.mask_new_keys,
            hook_arguments=hooks.params(options.score_hook, options.mask_hook),
            rope_inv_freq=options.rope_inv_freq,
            k_channels=self._channels(keys.k),
            v_channels=self._channels(keys.v),
        )

    @property
    def _causal_flags(self) -> Spec | None:
        causal = self.options.causal
        return elements_as_rows(causal) if isinstance(causal, Spec) else None

    def _channels(self, operand: Operand) -> dict[str, object]:
        if isinstance(operand, Spec) or has_groups(operand):
            return dict(zeros=zero_points(None), step=0)
        zeros, has_many = zero_grid(operand), scale_grid(operand).shape[-1] > 1
        return dict(zeros=zero_points(zeros and self.keys.as_rows(zeros)), step=int(has_many))

    def _mask_rows(self, mask: Spec) -> Spec:
        *batch, tokens, heads, _ = self.options.q.shape
        full = broadcast_to(mask, (*batch, heads, tokens, mask.shape[-1]))
        return self._query_rows(full.permute(*range(len(batch)), -2, -3, -1))
