"""What the drop-ins cost: against the native calls on prepared weights, or against FlashInfer."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Result, Row, randn
from benchmarks.rows.attention.decode import HEAD_DIM, LLAMA, PAGE_SIZE, Pages, workspace
from benchmarks.rows.host import HostCase
from rtkernels.compat import flash_attn, flashinfer, sgl_kernel
from rtkernels.compat.sgl_kernel.scalar_type import scalar_types

TOKENS, FEATURES, COLUMNS, GROUP = 16, 14336, 4096, 128  # Llama-8B's up projection
EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768  # Qwen3-30B
LAYERS, BATCH, KEYS = 32, 64, 4096
FP8 = torch.float8_e4m3fn

Calls = tuple[Callable[[], Any], Callable[[], Any], int]  # the drop-in, the native call, bytes read


def gptq(*shape: int) -> tuple[Tensor, Tensor, rk.Quantized]:
    """A symmetric int4 checkpoint's codes and scales, and its prepared weight."""
    *stack, features, columns = shape
    words = torch.randint(-(2**31), 2**31, (*stack, columns // 8, features), device="cuda").int()
    scales = randn(*stack, columns // GROUP, features, dtype=torch.half) / (8 * columns**0.5)
    return words, scales, rk.prepare_weight(rk.import_weight(words, scales, source="gptq"))


def marlin(*shape: int) -> tuple[Tensor, Tensor, rk.Quantized]:
    words, scales, weight = gptq(*shape)
    tiles = sgl_kernel.gptq_marlin_repack(words, torch.empty(0), shape[-1], shape[-2], 4)
    return tiles, scales.unflatten(-1, (-1, 8, 8)).mT.flatten(-3), weight


def routed(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, int]:
    """Tokens, their choices' weights and ids, and how many weights the chosen experts have."""
    weights, ids = rk.moe_route(randn(TOKENS, EXPERTS, dtype=torch.float32), top_k=TOP_K)
    return randn(TOKENS, HIDDEN, dtype=dtype), weights, ids, 3 * HIDDEN * INNER * len(ids.unique())


def gptq_gemm() -> Calls:
    x, (words, scales, _) = randn(TOKENS, COLUMNS, dtype=torch.half), gptq(FEATURES, COLUMNS)
    zeros = words[: len(scales), ::8].contiguous()
    weight = rk.prepare_weight(rk.import_weight(words, scales, source="gptq", zeros=zeros))
    sgl_kernel.gptq_shuffle(words, none := torch.empty(0), 4)
    drop_in = partial(sgl_kernel.gptq_gemm, x, words, zeros, scales, none, True, 4)
    return drop_in, partial(rk.linear, x, weight), words.nbytes


def gptq_marlin_gemm() -> Calls:
    x, (tiles, scales, weight) = randn(TOKENS, COLUMNS, dtype=torch.half), marlin(FEATURES, COLUMNS)
    arguments = x, None, tiles, scales, None, None, None, None, x[:0], scalar_types.uint4b8
    drop_in = partial(sgl_kernel.gptq_marlin_gemm, *arguments, TOKENS, FEATURES, COLUMNS)
    return drop_in, partial(rk.linear, x, weight), tiles.nbytes


def fp8_scaled_mm() -> Calls:
    x, w = (rk.quantize(randn(rows, COLUMNS), rk.FP8_ROW) for rows in (TOKENS, FEATURES))
    operands = x.values.view(FP8), w.values.view(FP8).T, x.scales, w.scales
    drop_in = partial(sgl_kernel.fp8_scaled_mm, *operands, torch.bfloat16)
    return drop_in, partial(rk.linear, x, w, out_dtype=torch.bfloat16), w.values.nbytes


def mm_fp4() -> Calls:
    x, w = (rk.quantize(randn(rows, COLUMNS), rk.NVFP4, scale=1.0) for rows in (TOKENS, FEATURES))
    x_tiles, w_tiles = (rk.swizzle_scales(q, "swizzled_128x4").scales for q in (x, w))
    operands = x.values, w.values.T, x_tiles, w_tiles.T, torch.ones(1, device="cuda")
    native = partial(rk.linear, x, rk.prepare_weight(w), out_dtype=torch.bfloat16)
    return partial(flashinfer.mm_fp4, *operands, torch.bfloat16), native, w.values.nbytes


def qserve_w4a8_per_chn_gemm() -> Calls:
    x = rk.quantize(randn(TOKENS, COLUMNS), rk.INT8_ROW)
    codes = torch.randint(-128, 128, (FEATURES, COLUMNS // 2), dtype=torch.int8, device="cuda")
    scales = torch.full((FEATURES,), 2**-8, dtype=torch.half, device="cuda")
    weight = rk.prepare_weight(rk.import_weight(codes, scales, source="qserve", zeros=8 * scales))
    x = rk.Quantized(x.values, x.scales.half().float(), x.format)
    sums = (x.values * x.scales).sum(1).half()
    operands = x.values, codes, scales, x.scales.half(), 8 * scales, sums
    drop_in = partial(sgl_kernel.qserve_w4a8_per_chn_gemm, *operands)
    return drop_in, partial(rk.linear, x, weight, out_dtype=torch.half), codes.nbytes


def fused_marlin_moe() -> Calls:
    x, weights, ids, count = routed(torch.half)
    both = marlin(EXPERTS, 2 * INNER, HIDDEN), marlin(EXPERTS, HIDDEN, INNER)
    tiles, scales, prepared = zip(*both, strict=True)
    arguments = x, *tiles, *scales, weights, weights, ids
    drop_in = partial(sgl_kernel.fused_marlin_moe, *arguments, num_bits=4)
    return drop_in, partial(rk.fused_moe, x, *prepared, weights, ids), count // 2


def cutlass_fused_moe() -> Calls:
    """In NVFP4."""
    x, weights, ids, count = routed(torch.bfloat16)
    shapes = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    both = [rk.quantize(randn(*shape) / 16, rk.NVFP4, scale=1.0) for shape in shapes]
    ones = torch.ones(EXPERTS, device="cuda")
    tiles = [rk.swizzle_scales(w, "swizzled_128x4").scales for w in both]
    scales = [ones[0], tiles[0], ones, ones[0], tiles[1], ones]
    codes = [w.values.view(torch.int64) for w in both]
    drop_in = partial(flashinfer.cutlass_fused_moe, x, ids, weights, *codes, x.dtype, scales)
    native = partial(rk.fused_moe, x, *map(rk.prepare_weight, both), weights, ids, up_first=True)
    return drop_in, native, count // 2


def product(make_calls: Callable[[], Calls]) -> Case:
    def make_inputs() -> Sequence[Any]:
        drop_in, native, _ = make_calls()
        drop_in()  # which converts the weight
        return drop_in, native

    return Case(
        make_inputs=make_inputs,
        ours=lambda drop_in, _: drop_in(),
        baselines=[lambda _, native: native()],
        read_bytes=make_calls()[2],
    )


@dataclasses.dataclass(frozen=True)
class WorstProduct:
    products: Sequence[Callable[[], Calls]] = (
        gptq_gemm,
        gptq_marlin_gemm,
        fp8_scaled_mm,
        mm_fp4,
        qserve_w4a8_per_chn_gemm,
        fused_marlin_moe,
        cutlass_fused_moe,
    )

    def verify(self) -> None:
        for make_calls in self.products:
            product(make_calls).verify()

    def measure(self) -> Result:
        results = {each.__name__: product(each).measure() for each in self.products}
        for name, result in results.items():
            print(f"{name}: {result.us:.2f} us, native {result.baseline_us:.2f} us")
        return min(results.values(), key=lambda result: result.baseline_us / result.us)


def decode_step() -> HostCase:
    """As in vLLM, the plan gets its lengths on the host."""
    pages = Pages([64] * BATCH)  # so short that the GPU waits for the host
    q, caches = LLAMA.random_q(BATCH), (pages.random_cache(), pages.random_cache())
    lists = pages.indptr.cpu(), pages.indices, pages.last_page_len.cpu()

    def step_of(library: ModuleType) -> Callable[[], Tensor]:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace(), use_tensor_cores=True)

        def step() -> Tensor:
            pages.plan(wrapper, *lists)
            return [wrapper.run(q, caches) for _ in range(LAYERS)][-1]

        return step

    return HostCase(step_of(flashinfer), step_of(peers.flashinfer()), calls_per_round=4)


def flash_attn_kvcache() -> Case:
    """The baseline neither rotates nor works out its slots."""
    pages = Pages([KEYS] * BATCH)
    positions, table = pages.seq_lens - 1, (pages.table, pages.seq_lens)
    slots = pages.table[:, -1] * PAGE_SIZE + positions % PAGE_SIZE
    angles = randn(KEYS, HEAD_DIM // 2)
    cos, sin = angles.cos(), angles.sin()

    def make_inputs() -> Sequence[Tensor]:
        k, v = LLAMA.random_kv(2, BATCH, 1)
        return LLAMA.random_q(BATCH, 1), pages.random_cache(), pages.random_cache(), k, v

    def native(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor) -> Tensor:
        caches = rk.write_kv_cache(k[:, 0], v[:, 0], k_cache, v_cache, slots)
        return rk.paged_attention(q[:, 0], *caches, *table)

    def reference(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cos_sin = torch.cat([cos, sin], 1)
        q, k = rk.rope(q[:, 0], k[:, 0], positions, cos_sin=cos_sin, interleaved=True)
        return native(q[:, None], k_cache, v_cache, k[:, None], v)

    return Case(
        make_inputs=make_inputs,
        ours=lambda *tensors: flash_attn.flash_attn_with_kvcache(
            *tensors, cos, sin, positions, block_table=pages.table
        ),
        baselines=[native],
        reference=reference,
        read_bytes=2 * 2 * BATCH * KEYS * LLAMA.kv * HEAD_DIM,
    )


ROWS = [
    Row("compat/worst-product", 0.95, WorstProduct),
    Row("compat/decode-host", 1.2, decode_step),
    Row("compat/flash_attn-kvcache", 0.98, flash_attn_kvcache),
]
