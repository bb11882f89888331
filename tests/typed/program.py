"""A user's program. It is never run: test_types.py has mypy check it.

mypy reports a `type: ignore` that is not needed, so each of those marks a mistake that it finds.
"""

from typing import Any, assert_type

import jax
import numpy as np
from torch import Tensor
from torch.nn.parameter import Parameter

import rtkernels as rk
from rtkernels import Quantized, serving

Pair = tuple[Tensor, Tensor]
FP8 = rk.FP8_TENSOR


def plain_results(x: Tensor, weight: Parameter, q: Quantized[Tensor]) -> None:
    assert_type(rk.linear(x, weight), Tensor)
    assert_type(rk.linear(q, q), Tensor)
    assert_type(rk.gather_rows(weight, x), Tensor)
    assert_type(rk.prepare_weight(rk.quantize(x, FP8)).scales, Tensor)
    assert_type(rk.dequantize(Quantized(x, weight, FP8), dtype="float32"), Tensor)
    assert_type(rk.merge_states([x, x], [x, x]), Pair)
    assert_type(rk.moe_sort(x, num_experts=8).offsets, Tensor)
    weights, expert_ids = rk.moe_route(x, top_k=2)
    assert_type(rk.fused_moe(x, q, q, weights, expert_ids), Tensor)


def options_that_change_the_result(x: Tensor, flag: bool, quant: rk.Format | None) -> None:
    assert_type(rk.rmsnorm(x, eps=1e-5), Tensor)
    assert_type(rk.rmsnorm(x, quant=FP8), Quantized[Tensor])
    assert_type(rk.rmsnorm(x, quant=quant), Tensor | Quantized[Tensor])
    assert_type(rk.rmsnorm(x, return_rstd=True), Pair)
    assert_type(rk.add_rmsnorm(x, x, quant=FP8), tuple[Quantized[Tensor], Tensor])
    assert_type(rk.linear(rk.gated_activation(x, quant=quant), x), Tensor)
    assert_type(rk.attention(x, x, x, causal=True), Tensor)
    assert_type(rk.attention(x, x, x, return_lse=flag), Any)
    assert_type(rk.paged_attention(x, x, x, x, x, return_lse=True), Pair)
    assert_type(rk.paged_attention(x, x, x, x, x, quant=FP8), Quantized[Tensor])
    assert_type(rk.mla_attention(x, x, x, x, x, scale=0.1, return_lse=True), Pair)
    assert_type(rk.pack_bits(x, indptr=x), Pair)


def state_comes_back_as_it_was(x: Tensor, cache: Quantized[Tensor]) -> None:
    assert_type(rk.write_kv_cache(x, x, x, x, x), Pair)
    assert_type(rk.write_kv_cache(x, x, cache, cache, x)[1], Quantized[Tensor])
    assert_type(rk.write_mla_cache(x, None, cache, x), Quantized[Tensor])
    assert_type(rk.qk_norm_rope(x, x, cache, cache, x)[1], Quantized[Tensor])
    assert_type(rk.qk_norm_rope((x, x, x), x), tuple[Tensor, Tensor, Tensor])
    assert_type(rk.rope(x, x, x), Pair)
    assert_type(rk.rope(x, None, x), tuple[Tensor, None])
    assert_type(rk.causal_conv1d(x, x, x), Pair)
    assert_type(rk.causal_conv1d(x, x), tuple[Tensor, None])


def an_engine(x: Tensor, comm: rk.comm.Communicator) -> None:
    batch = serving.new_batch(x, slots=4, max_len=32, page_size=4)
    batch, step = serving.schedule_step(batch, max_tokens=8)
    assert_type((batch.block_table, step.tokens), Pair)
    sent = comm.dispatch(x, x, x, num_experts=8)
    y = rk.fused_moe(sent.x, x, x, sent.weights, sent.expert_ids)
    assert_type(comm.combine(y, sent), Tensor)


def other_frameworks(x: jax.Array, host: np.ndarray, untyped: Any, bare: Quantized) -> None:
    assert_type(rk.sample(x, seed=0, offset=0), jax.Array)
    assert_type(rk.layernorm(x, quant=FP8), Quantized[jax.Array])
    assert_type(rk.top_k(host, 2), tuple[np.ndarray, np.ndarray])
    assert_type(rk.softmax(rk.Spec((1, 8), "float32")), rk.Spec)
    assert_type(rk.linear(untyped, bare), Any)
    assert_type(bare.values, Any)


def mistakes(x: Tensor, jax_array: jax.Array, host: np.ndarray) -> None:
    rk.softmax(x).astype("float16")  # type: ignore[attr-defined]
    rk.softmax(jax_array).half()  # type: ignore[attr-defined]
    rk.softmax(host).half()  # type: ignore[attr-defined]
    rk.softmax([1.0, 2.0])  # type: ignore[type-var]
    rk.rmsnorm(x, epsilon=1e-5)  # type: ignore[call-overload]
    rk.attention(x, x, x, window=128)  # type: ignore[call-overload]
    rk.rmsnorm(x, quant=FP8).sum()  # type: ignore[attr-defined]
