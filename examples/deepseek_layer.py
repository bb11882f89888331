"""Decode steps of a DeepSeek-V3 layer, replayed from one CUDA graph.

It has block-FP8 weights, latent attention and experts chosen by groups. The weights are random.
Run it as `python -m examples.deepseek_layer`; without a GPU, with RTKERNELS_SIMULATE=1.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

import rtkernels as rk
from examples.llm.arrays import as_graph, overwrite, upload

# DeepSeek-V3's heads and routing. It has a width of 7168, 128 heads and 256 experts of 2048.
WIDTH, HEADS, Q_RANK, INNER, EXPERTS = 256, 4, 256, 128, 32
LATENT_DIM, PE_DIM, NOPE_DIM, VALUE_DIM = 512, 64, 128, 128
ROUTING: dict[str, Any] = dict(top_k=8, scoring="sigmoid", num_groups=8, top_groups=4, scale=2.5)
PAGE_SIZE = 64


class Batch(NamedTuple):
    """Where the new tokens stand. Without `cu_seqlens_q`, each request has one."""

    positions: Any
    slots: Any
    block_table: Any
    seq_lens: Any
    cu_seqlens_q: Any = None


def project(x: Any, weight: Any, **options: Any) -> Any:
    """FP8 weights multiply FP8 activations."""
    if isinstance(weight, rk.Quantized):
        return rk.linear(rk.quantize(x, rk.FP8_GROUP), weight, out_dtype=x.dtype, **options)
    return rk.linear(x, weight, **options)


@dataclasses.dataclass
class LatentAttention:
    """A checkpoint's `kv_b_proj` is cut in two: `k_up` goes into q, and `v_up` comes last."""

    down: Any  # q_a_proj above kv_a_proj_with_mqa
    q_norm: Any
    q_up: Any
    kv_norm: Any
    k_up: Any  # [heads, LATENT_DIM, NOPE_DIM]
    v_up: Any  # [heads, VALUE_DIM, LATENT_DIM]
    output: Any
    inv_freq: Any
    scale: float = (NOPE_DIM + PE_DIM) ** -0.5

    def __call__(self, x: Any, cache: Any, batch: Batch) -> Any:
        low = project(x, self.down)
        q = project(rk.rmsnorm(low[:, :Q_RANK], self.q_norm), self.q_up)
        q = q.reshape(len(x), -1, NOPE_DIM + PE_DIM)
        q_nope = rk.batched_linear(q[..., :NOPE_DIM], self.k_up)
        rotary = q[..., NOPE_DIM:], low[:, None, -PE_DIM:]
        q_pe, pe = rk.rope(*rotary, batch.positions, inv_freq=self.inv_freq, interleaved=True)
        latent = rk.rmsnorm(low[:, Q_RANK:-PE_DIM], self.kv_norm)
        cache = rk.write_mla_cache(latent, pe[:, 0], cache, batch.slots)
        keys = cache, batch.block_table, batch.seq_lens
        mix = rk.mla_attention(
            q_nope, q_pe, *keys, cu_seqlens_q=batch.cu_seqlens_q, scale=self.scale
        )
        return project(rk.batched_linear(mix, self.v_up).reshape(len(x), -1), self.output)


@dataclasses.dataclass
class Experts:
    router: Any
    router_bias: Any
    gate_up: Any
    down: Any
    shared_gate_up: Any
    shared_down: Any

    def __call__(self, x: Any) -> Any:
        logits = rk.linear(x, self.router, out_dtype="float32")
        routing = rk.moe_route(logits, bias=self.router_bias, **ROUTING)
        routed = rk.fused_moe(x, self.gate_up, self.down, *routing, input_quant=rk.FP8_GROUP)
        inner = project(x, self.shared_gate_up, activation="silu", gated=True)
        return routed + project(inner, self.shared_down)


@dataclasses.dataclass
class Layer:
    attention_norm: Any
    attention: LatentAttention
    experts_norm: Any
    experts: Experts

    def __call__(self, x: Any, cache: Any, batch: Batch) -> Any:
        attended = self.attention(rk.rmsnorm(x, self.attention_norm), cache, batch)
        hidden, residual = rk.add_rmsnorm(x, attended, self.experts_norm)
        return residual + self.experts(hidden)


def random_layer(rng: np.random.Generator) -> Layer:
    def plain(*shape: int) -> Any:
        return upload(rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5, "bfloat16")

    def fp8(*shape: int) -> Any:
        return rk.quantize(plain(*shape), rk.FP8_BLOCK)

    def ones(size: int) -> Any:
        return upload(np.ones(size), "bfloat16")

    attention = LatentAttention(
        down=fp8(Q_RANK + LATENT_DIM + PE_DIM, WIDTH),
        q_norm=ones(Q_RANK),
        q_up=fp8(HEADS * (NOPE_DIM + PE_DIM), Q_RANK),
        kv_norm=ones(LATENT_DIM),
        k_up=plain(HEADS, LATENT_DIM, NOPE_DIM),
        v_up=plain(HEADS, VALUE_DIM, LATENT_DIM),
        output=fp8(WIDTH, HEADS * VALUE_DIM),
        inv_freq=upload(rk.rope_frequencies(PE_DIM, theta=10000.0), "float32"),
    )
    experts = Experts(
        router=plain(EXPERTS, WIDTH),
        router_bias=upload(np.zeros(EXPERTS), "float32"),
        gate_up=fp8(EXPERTS, 2 * INNER, WIDTH),
        down=fp8(EXPERTS, WIDTH, INNER),
        shared_gate_up=fp8(2 * INNER, WIDTH),
        shared_down=fp8(WIDTH, INNER),
    )
    return Layer(ones(WIDTH), attention, ones(WIDTH), experts)


def main(requests: int = 3, steps: int = 4) -> None:
    rng = np.random.default_rng(0)
    layer, pages = random_layer(rng), np.arange(requests)
    caches = [
        upload(np.zeros((requests, PAGE_SIZE, LATENT_DIM + PE_DIM)), "bfloat16") for _ in "ab"
    ]
    x = upload(np.zeros((requests, WIDTH)), "bfloat16")
    indices = upload(np.zeros((3, requests)), "int32")
    batch = Batch(indices[0], indices[1], upload(pages[:, None], "int32"), indices[2])
    replayed = layer(x, caches[0], batch)  # compiles the kernels

    def step() -> None:
        replayed[...] = layer(x, caches[0], batch)

    graph = as_graph(step)
    for position in range(steps):
        positions = np.full(requests, position)
        overwrite(
            indices, np.array([positions, pages * PAGE_SIZE + position, positions + 1], "int32")
        )
        overwrite(x, rng.standard_normal(x.shape).astype("bfloat16"))
        graph()
        difference = abs((replayed - layer(x, caches[1], batch)).astype("float32")).max()
        print(f"position {position}: replayed and eager differ by {float(difference):g}")


if __name__ == "__main__":
    main()
