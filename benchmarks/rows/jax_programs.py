"""Jitted programs, in wall time over calls that are queued together. They need `jax[cuda13]`."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import rtkernels as rk
from benchmarks.harness import Result, Row, randn
from benchmarks.models import EPS
from benchmarks.rows.attention.decode import HEAD_DIM, HEADS, KV_HEADS
from benchmarks.rows.llama import DENSE_ERROR, Decode
from benchmarks.timing import Time, time_us

CALLS, ROUNDS = 20, 9
UNROLL = 4  # layers in a turn of the scan
STACKED = "attention_norm", "qkv", "output", "mlp_norm", "gate_up", "down"


def _jax() -> Any:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too
    import jax

    return jax


def to_jax(tensor: torch.Tensor) -> Any:
    """A copy that JAX owns, and so may donate."""
    if tensor.is_cuda:
        torch.cuda.synchronize()
    return _jax().numpy.from_dlpack(tensor.contiguous()).copy().block_until_ready()


def wall_us(*functions: Callable[[], Any]) -> list[Time]:
    """In turns, after a round that compiles and records the command buffers."""

    def time_one(function: Callable[[], Any]) -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            result = function()
        _jax().block_until_ready(result)
        return (time.perf_counter() - start) * 1e6 / CALLS

    _, *samples = ([time_one(function) for function in functions] for _ in range(1 + ROUNDS))
    return [Time.of(column) for column in zip(*samples, strict=True)]


def scanned_step(
    weights: dict[str, Any], pools: Any, tokens: Any, table: Any, seq_lens: Any
) -> tuple[Any, Any, Any]:
    """The example model's decode step. Gives the pools, the logits and the next tokens."""
    jax = _jax()
    requests, positions = rk.token_positions(seq_lens)
    slots = rk.kv_slots(table, requests, positions, page_size=pools[0].shape[2])

    def add_layer(carry: Any, sliced: Any) -> tuple[Any, None]:
        (x, pools), (layer, attention_norm, mlp_norm) = carry, sliced
        linear: Any = partial(rk.linear, norm_eps=EPS, layer=layer)
        q, *pools = rk.project_qkv(
            *(x, weights["qkv"], positions, pools[0], pools[1], slots),
            norm_weight=attention_norm,
            norm_eps=EPS,
            inv_freq=weights["inv_freq"],
            layer=layer,
        )
        y = rk.paged_attention(q, pools[0], pools[1], table, seq_lens, layer=layer)
        x = linear(y.reshape(len(x), -1), weights["output"], residual=x)
        inner = linear(x, weights["gate_up"], norm_weight=mlp_norm, activation="silu", gated=True)
        return (linear(inner, weights["down"], residual=x), pools), None

    sliced = jax.numpy.arange(len(pools[0])), weights["attention_norm"], weights["mlp_norm"]
    x = rk.gather_rows(weights["embedding"], tokens)
    (x, pools), _ = jax.lax.scan(add_layer, (x, pools), sliced, unroll=UNROLL)
    x = rk.rmsnorm(x, weights["final_norm"], eps=EPS)
    logits = rk.linear(x, weights["head"], out_dtype="float32")
    return pools, logits, rk.sample(logits, seed=0, offset=0, temperature=0.0)


class ScannedStep:
    """Against the same step in torch, captured in a graph."""

    def __init__(self, step: Decode) -> None:
        self.step, model = step, step.model
        tensors = {x: getattr(model, x) for x in ("embedding", "head", "final_norm", "inv_freq")}
        self.weights = {name: to_jax(tensor) for name, tensor in tensors.items()}
        for name in STACKED:
            self.weights[name] = to_jax(torch.stack([getattr(x, name) for x in model.layers]))
        self.pools = [to_jax(step.cache.keys), to_jax(step.cache.values)]
        self.inputs = [*map(to_jax, (step.tokens, step.cache.block_table, step.pages.seq_lens))]
        self.jitted = _jax().jit(scanned_step, donate_argnames="pools")

    def logits(self) -> Any:
        self.pools, logits, _ = self.jitted(self.weights, self.pools, *self.inputs)
        return logits

    def verify(self) -> None:
        ours, expected = (
            torch.from_dlpack(self.logits().block_until_ready()),
            self.step.our_logits(),
        )
        error = (ours - expected).norm() / expected.norm()
        assert error < DENSE_ERROR, error

    def measure(self) -> Result:
        (baseline_us,) = time_us([self.step.ours], [()], self.step.calls_per_graph)
        (us,) = wall_us(self.logits)
        return Result(us, baseline_us, self.step.floor_us() / us)


class Attention:
    """A causal prefill, against JAX's own function."""

    def __init__(self, batch: int, length: int, implementation: str = "cudnn") -> None:
        jax = _jax()
        from rtkernels.compat.jax_nn import dot_product_attention

        qkv = [to_jax(randn(batch, length, n, HEAD_DIM)) for n in (HEADS, KV_HEADS, KV_HEADS)]
        self.sides = [
            partial(jax.jit(partial(function, is_causal=True, implementation=implementation)), *qkv)
            for function in (dot_product_attention, jax.nn.dot_product_attention)
        ]

    def verify(self) -> None:
        ours, expected = (torch.from_dlpack(side().block_until_ready()) for side in self.sides)
        torch.testing.assert_close(ours, expected, rtol=0.02, atol=0.02)

    def measure(self) -> Result:
        us, baseline_us = wall_us(*self.sides)
        return Result(us, baseline_us)


ROWS = [
    Row("jax/llama8b-b1", 0.95, lambda: ScannedStep(Decode(1))),
    Row("jax/attention-b4-s4096", 1.05, partial(Attention, 4, 4096)),
]
