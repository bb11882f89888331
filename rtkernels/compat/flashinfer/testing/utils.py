"""Helpers for benchmarks and tests. Times are in milliseconds."""

import math
import random
from collections.abc import Callable
from time import sleep
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rtkernels as rk


def set_seed(random_seed: int) -> None:
    """Of Python, NumPy and torch."""
    random.seed(random_seed)
    np.random.seed(random_seed)
    torch.manual_seed(random_seed)


def sleep_after_kernel_run(execution_time: float) -> None:
    """Five times as long and at most a second, so that the GPU cools."""
    sleep(0.01 if math.isinf(execution_time) else min(execution_time / 200, 1))


def attention_flops(
    batch_size: int,
    qo_seqlen: Any,
    kv_seqlen: Any,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    causal: bool,
) -> Any:
    """Of both products. A causal mask spares half of the last square."""
    scores = batch_size * num_qo_heads * qo_seqlen * (2 * kv_seqlen - causal * qo_seqlen)
    return scores * (head_dim_qk + head_dim_vo)


def attention_flops_with_actual_seq_lens(
    actual_seq_lens_q: Tensor,
    actual_seq_lens_kv: Tensor,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    causal: bool,
) -> Tensor:
    lengths = actual_seq_lens_q.float(), actual_seq_lens_kv.float()
    return attention_flops(1, *lengths, head_dim_qk, head_dim_vo, num_qo_heads, causal).sum()


def attention_tflops_per_sec(
    batch_size: int,
    qo_seqlen: int,
    kv_seqlen: int,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    causal: bool,
    time: float,
) -> float:
    sizes = batch_size, qo_seqlen, kv_seqlen, head_dim_qk, head_dim_vo, num_qo_heads
    return _tera_rate(attention_flops(*sizes, causal), time)


def attention_tflops_per_sec_with_actual_seq_lens(
    actual_seq_lens_q: Tensor,
    actual_seq_lens_kv: Tensor,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    causal: bool,
    time: float,
) -> float:
    sizes = actual_seq_lens_q, actual_seq_lens_kv, head_dim_qk, head_dim_vo, num_qo_heads
    return _tera_rate(attention_flops_with_actual_seq_lens(*sizes, causal), time)


def attention_tb_per_sec(
    batch_size: int,
    qo_seqlen: int,
    kv_seqlen: int,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    num_kv_heads: int,
    time: float,
    q_dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype = torch.bfloat16,
    o_dtype: torch.dtype = torch.bfloat16,
) -> float:
    """If each operand is read once, and the result written."""
    per_query = num_qo_heads * (head_dim_qk * q_dtype.itemsize + head_dim_vo * o_dtype.itemsize)
    per_key = num_kv_heads * (head_dim_qk + head_dim_vo) * kv_dtype.itemsize
    return _tera_rate(batch_size * (qo_seqlen * per_query + kv_seqlen * per_key), time)


def attention_tb_per_sec_with_actual_seq_lens(
    actual_seq_lens_q: Tensor, actual_seq_lens_kv: Tensor, *sizes: Any, **options: Any
) -> float:
    lengths = int(actual_seq_lens_q.sum()), int(actual_seq_lens_kv.sum())
    return attention_tb_per_sec(1, *lengths, *sizes, **options)


def _tera_rate(amount: Any, time: float) -> float:
    return 0.0 if math.isnan(time) else float(amount) / time / 1e9


def bench_gpu_time(
    fn: Callable[[], object],
    dry_run_iters: int | None = None,
    repeat_iters: int | None = None,
    dry_run_time_ms: float = 25,
    repeat_time_ms: float = 100,
    l2_flush: bool = True,
    l2_flush_size_mb: int = 256,
    l2_flush_device: str = "cuda",
    sleep_after_run: bool = False,
) -> list[float]:
    """The time between two events round each call. Counts that are None follow from the times."""
    flushed = torch.empty(
        l2_flush * l2_flush_size_mb << 20, dtype=torch.uint8, device=l2_flush_device
    )

    def times(count: int, pause: float | None = None) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            flushed.zero_()
            start.record()
            fn()
            end.record()
            if pause is not None:
                sleep_after_kernel_run(pause)
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in events]

    estimate = max(min(times(5)), 1e-2)
    times(dry_run_iters or math.ceil(dry_run_time_ms / estimate))
    return times(
        repeat_iters or math.ceil(repeat_time_ms / estimate), estimate if sleep_after_run else None
    )


def bench_gpu_time_with_cudagraph(
    fn: Callable[[], object],
    dry_run_iters: int | None = None,
    repeat_iters: int | None = None,
    dry_run_time_ms: float = 25,
    repeat_time_ms: float = 100,
    num_iters_within_graph: int = 10,
    l2_flush: bool = True,
    l2_flush_size_mb: int = 256,
    l2_flush_device: str = "cuda",
    sleep_after_run: bool = False,
) -> list[float]:
    """`bench_gpu_time` of a graph of several calls, per call."""
    fn()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(num_iters_within_graph):
            fn()
    counts = dry_run_iters, repeat_iters, dry_run_time_ms, repeat_time_ms
    rest = l2_flush, l2_flush_size_mb, l2_flush_device, sleep_after_run
    return [time / num_iters_within_graph for time in bench_gpu_time(graph.replay, *counts, *rest)]


def quantize_fp8(
    x: Tensor, scale_shape: tuple[int, ...], tile_shape: tuple[int, ...], scale_major_mode: str
) -> tuple[Tensor, Tensor]:
    """e4m3 codes, and a float32 power of two for each tile; transposed for the mode "MN"."""
    q = rk.quantize(x, rk.Format("e4m3", tuple(tile_shape), "e8m0"), min_abs=1e-4)
    scales = q.scales.view(torch.float8_e8m0fnu).float()
    return q.values, (scales if scale_major_mode == "K" else scales.mT.contiguous()).view(
        scale_shape
    )


def dequantize_fp8(x: Tensor, x_scale: Tensor, scale_major_mode: str) -> Tensor:
    """`quantize_fp8` undone, to float32."""
    scales = x_scale if scale_major_mode == "K" else x_scale.mT
    block = tuple(size // count for size, count in zip(x.shape, scales.shape, strict=True))
    return rk.dequantize(rk.Quantized(x, scales, rk.Format("e4m3", block)), dtype=torch.float32)
