"""FlashAttention's conventions, which flash-attn, sgl-kernel and cuDNN's calls share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import FP8_FORMATS, copyable, counting, with_scales

ALIBI = "return score - slopes(request, head) * fabsf(float(query - key));"
AFTER_PADDING = "key >= padding(request)"
SAME_CHUNK = "(key - padding(request)) / int(chunk) == (query - padding(request)) / int(chunk)"


@dataclasses.dataclass(frozen=True)
class Keys:
    """Keys and values, each `[rows, keys, heads, dim]`, or ragged and `[keys, heads, dim]`.

    Attributes:
        table: `[batch, width]`: each request's rows, which are then pages. None gives it its own.
        starts: `[batch + 1]`, where each request's ragged keys start.
        lengths: `[batch]`: how many are used, left padding included. None is all.
        padding: `[batch]`: how many are left padding.
    """

    k: Tensor
    v: Tensor
    table: Tensor | None = None
    starts: Tensor | None = None
    lengths: Tensor | None = None
    padding: Tensor | None = None

    @staticmethod
    def cached(
        k: Tensor,
        v: Tensor,
        batch: int,
        lengths: Tensor | int | None,
        table: Tensor | None,
        rows: Tensor | None,
        padding: Tensor | None,
    ) -> "Keys":
        """`rows` picks each request's row of the table, or without one of the caches."""
        if table is None:
            table = (counting(batch, k.device) if rows is None else rows)[:, None]
        elif rows is not None:
            table = rk.gather_rows(table, rows)
        if not isinstance(lengths, Tensor):
            count = table.shape[1] * k.shape[1] if lengths is None else lengths
            lengths = table.new_full((batch,), count)
        return Keys(k, v, table, None, lengths, padding)

    def paged(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        """The caches, table, lengths and `page_indptr` of `rk.paged_attention`."""
        k, v, lengths = self.k, self.v, self.lengths
        if self.table is None and self.starts is not None:
            lengths = self.starts.diff() if lengths is None else lengths
            return k[:, None], v[:, None], counting(k.shape[0], k.device), lengths, self.starts
        if self.table is None:
            return Keys.cached(k, v, k.shape[0], lengths, None, None, None).paged()
        if lengths is None:
            assert self.starts is not None
            lengths = self.starts.diff()
        return k, v, self.table, lengths, None


def refuse_gradients(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        refuse("flash_attn.*", "tensors that need a gradient", "call it under torch.no_grad()")


def score_options(
    scale: float | None,
    causal: bool,
    window_size: Sequence[int | None],
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> dict[str, Any]:
    left, right = (None if size is None or size < 0 else int(size) for size in window_size)
    window = None if left is None and right is None else (left, right)
    cap = softcap if softcap > 0 else None
    options: dict[str, Any] = dict(scale=scale, causal=causal, window=window, softcap=cap)
    if alibi_slopes is not None and alibi_slopes.ndim == 2:
        options.update(score_hook=rk.Hook(ALIBI, slopes=alibi_slopes))
    elif alibi_slopes is not None:
        options.update(alibi_slopes=alibi_slopes)
    return options


def hints(max_seqlen_q: Any, max_seqlen_k: Any = None) -> dict[str, Any]:
    """One that comes as a tensor is dropped, which spares a wait for the GPU."""
    given = dict(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    return {name: None if isinstance(x, Tensor) else x for name, x in given.items()}


def check_new_keys(k: Any, v: Any, lengths: Any, cos: Any, sin: Any) -> None:
    if (k is None) != (v is None) or (cos is None) != (sin is None):
        raise ValueError("k goes with v, and rotary_cos with rotary_sin; only one is given")
    if k is not None and lengths is None:
        raise ValueError("k is given, but not the cache_seqlens to append it at")
    if cos is not None and k is None:
        raise ValueError("rotary_cos is given, but no k to rotate")


def attend(
    q: Tensor,
    keys: Keys,
    options: dict[str, Any],
    *,
    starts: Tensor | None = None,
    used: Tensor | None = None,
    qv: Tensor | None = None,
    descales: Sequence[Tensor | None] = (None, None, None),
    chunk: int | None = None,
) -> Any:
    """What `rk.attention` gives with these options.

    Args:
        starts: `[batch + 1]`, where each request's queries start in a `q` of three axes.
        used: `[batch]`: how many of them are queries. The other rows give zeros.
        qv: More channels of `q`, which meet the values.
        descales: The scales of FP8 `q`, keys and values, each `[batch, kv_heads]`.
        chunk: A query sees only the keys in its own run of so many.
    """
    q, keys = _dense(q), dataclasses.replace(keys, k=_dense(keys.k), v=_dense(keys.v))
    q_scale, k_scale, v_scale = (_per_head(scale, keys.k) for scale in descales)
    if q_scale is not None and q.dtype in FP8_FORMATS:
        k_scale = q_scale if k_scale is None else q_scale * k_scale
    if used is not None and starts is not None:
        starts, keys = _with_idle_requests(starts, used, keys)
    options = dict(options, cu_seqlens_q=starts, **_hidden_keys(keys.padding, chunk, q.device))
    if qv is not None:
        return _latent_attention(q, qv, keys, options)
    if keys.table is None:
        operands = with_scales(q), with_scales(keys.k, k_scale), with_scales(keys.v, v_scale)
        return rk.attention(*operands, cu_seqlens_k=keys.starts, kv_end=keys.lengths, **options)
    k, v, table, lengths, _ = keys.paged()
    operands = with_scales(q), with_scales(k, k_scale), with_scales(v, v_scale)
    return rk.paged_attention(*operands, table, lengths, **options)


def heads_first(lse: Tensor) -> Tensor:
    return lse.mT.contiguous()


def append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Keys,
    options: dict[str, Any],
    *,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    q_starts: Tensor | None = None,
    k_starts: Tensor | None = None,
    rotary_starts: Tensor | None = None,
) -> tuple[Tensor, Keys]:
    """Write `k` and `v` after each request's keys. With `cos`, rotate `k` first, and `q` too.

    Queries count on from the first new key, unless all see the same keys: then all stand at it.
    """
    k_cache, v_cache, table, old_lengths, _ = keys.paged()
    requests, positions, lengths = token_places(k, k_starts, old_lengths)
    slots = rk.kv_slots(table, requests, positions, page_size=k_cache.shape[1])
    keys = dataclasses.replace(keys, lengths=lengths)
    q_rows, k_rows, v_rows = (_dense(x).flatten(0, -3) for x in (q, k, v))
    if cos is not None and sin is not None:
        first = old_lengths if rotary_starts is None else rotary_starts
        if rotary_starts is not None:
            _, positions, _ = token_places(k, k_starts, first)
        counts_on = options["causal"] or options["window"] is not None
        is_aligned = q_starts is k_starts and q.shape[:-2] == k.shape[:-2]
        is_aligned = is_aligned and (counts_on or (q.ndim == 4 and q.shape[1] == 1))
        k_angles = angles_at(positions, cos, sin, interleaved)
        if is_aligned:
            caches: dict[str, Any] = dict(k_cache=k_cache, v_cache=v_cache, slots=slots)
            q_rows, _, _ = rk.qk_norm_rope((q_rows, k_rows, v_rows), **caches, **k_angles)
            return q_rows.view(q.shape), keys
        q_requests, q_positions, _ = token_places(q, q_starts, first)
        if not counts_on:
            q_positions = rk.gather_rows(first[:, None], q_requests)[:, 0]
        q = rk.rope(q_rows, None, **angles_at(q_positions, cos, sin, interleaved))[0].view(q.shape)
        k_rows, _ = rk.rope(k_rows, None, **k_angles)
    k_rows, v_rows, k_cache, v_cache = map(copyable, (k_rows, v_rows, k_cache, v_cache))
    rk.write_kv_cache(k_rows, v_rows, k_cache, v_cache, slots)
    return q, keys


def token_places(x: Tensor, starts: Tensor | None, first: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's request and position, counting from `first`, and where each request ends."""
    if starts is not None:
        ends, tokens = first + starts.diff(), x.shape[0]
    elif x.shape[1] == 1:
        return counting(x.shape[0], x.device), first, first + 1
    else:
        ends, tokens = first + x.shape[1], x.shape[0] * x.shape[1]
        starts = counting(x.shape[0] + 1, x.device) * x.shape[1]
    return *rk.token_positions(ends, cu_seqlens_q=starts, num_tokens=tokens), ends


def angles_at(positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> dict[str, Any]:
    """Arguments of `rk.rope`, whose one table holds both: here it has a row for each token."""
    table = cos.new_empty(positions.shape[0], 2 * cos.shape[1])
    rk.gather_rows(_dense(cos), positions, out=table[:, : cos.shape[1]])
    rk.gather_rows(_dense(sin), positions, out=table[:, cos.shape[1] :])
    rows = counting(positions.shape[0], positions.device)
    return dict(positions=rows, cos_sin=table, interleaved=interleaved)


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _per_head(descale: Tensor | None, k: Tensor) -> Tensor | None:
    if descale is None or k.dtype not in FP8_FORMATS:
        return None
    if descale.ndim == 2 and descale.shape[0] > 1 and descale.stride(0):
        refuse(
            "sgl_kernel.flash_attn.*",
            "FP8 descales that are stored for each request",
            "expand one row of them",
        )
    return descale[0] if descale.ndim == 2 else descale


def _hidden_keys(padding: Tensor | None, chunk: int | None, device: torch.device) -> dict[str, Any]:
    if padding is None and not chunk:
        return {}
    padding = counting(1, device) if padding is None else padding  # a hook clamps its indices
    if not chunk:
        return dict(mask_hook=rk.Hook(f"return {AFTER_PADDING};", padding=padding))
    source = f"return {AFTER_PADDING} && {SAME_CHUNK};"
    return dict(mask_hook=rk.Hook(source, padding=padding, chunk=chunk))


def _with_idle_requests(starts: Tensor, used: Tensor, keys: Keys) -> tuple[Tensor, Keys]:
    """After each request comes one without keys, which takes its unused rows."""

    def twice(x: Tensor | None) -> Any:
        return None if x is None else x.repeat_interleave(2, 0)

    ends = starts[:-1] + used
    starts = torch.cat([torch.stack([starts[:-1], ends], 1).flatten(), starts[-1:]])
    lengths = keys.paged()[3]
    lengths = torch.stack([lengths, torch.zeros_like(lengths)], 1).flatten()
    k_starts = None if keys.starts is None else twice(keys.starts)[1:]
    return starts, Keys(keys.k, keys.v, twice(keys.table), k_starts, lengths, twice(keys.padding))


def _latent_attention(q: Tensor, qv: Tensor, keys: Keys, options: dict[str, Any]) -> Any:
    """`rk.mla_attention` for each KV head."""
    if "mask_hook" in options or keys.k.dtype in FP8_FORMATS:
        refuse(
            "sgl_kernel.flash_attn.*",
            "qv with FP8, cache_leftpad or attention_chunk",
            "use rk.mla_attention",
        )
    k, v, table, lengths, page_indptr = keys.paged()
    if options["scale"] is None:
        options.update(scale=(q.shape[-1] + qv.shape[-1]) ** -0.5)
    out, sinks = options.pop("out", None), options.pop("sinks", None)
    out = qv.new_empty(qv.shape) if out is None else out
    group, has_pe, lses = q.shape[-2] // k.shape[2], q.shape[-1] > 0, []
    for head in range(k.shape[2]):
        own = slice(head * group, (head + 1) * group)
        result = rk.mla_attention(
            *(qv[..., own, :], q[..., own, :] if has_pe else None, v[:, :, head], table, lengths),
            pe_cache=k[:, :, head] if has_pe else None,
            page_indptr=page_indptr,
            sinks=None if sinks is None else sinks[own],
            out=out[..., own, :],
            **options,
        )
        lses += [result[1]] if options["return_lse"] else []
    return (out, torch.cat(lses, -1)) if lses else out
