"""One decode step of the example's model at Llama-3.1-8B's shapes, with random weights."""

from functools import partial

import torch
from torch.nn.functional import linear

import rtkernels as rk
from benchmarks import ceilings, peers
from benchmarks.harness import Result, Row, randn
from benchmarks.rows.decode import HEAD_DIM, HEADS, KV_HEADS, Pages, flashinfer_decode
from benchmarks.timing import time_us
from examples.llm.model import Cache, Layer, Model

LAYERS, WIDTH, INNER, VOCABULARY = 32, 4096, 14336, 128256
KEYS = 1024
EPS = 1e-5
TOLERANCE = 0.15  # of logits of size 1, after 32 layers that round to bfloat16 in different places


def _weight(rows: int, columns: int) -> torch.Tensor:
    return randn(rows, columns).mul_(columns**-0.5)


def _norm() -> torch.Tensor:
    return 1 + 0.1 * randn(WIDTH)


def _random_model() -> Model:
    def layer() -> Layer:
        qkv, output = _weight((HEADS + 2 * KV_HEADS) * HEAD_DIM, WIDTH), _weight(WIDTH, WIDTH)
        return Layer(
            _norm(), qkv, output, _norm(), _weight(2 * INNER, WIDTH), _weight(WIDTH, INNER)
        )

    inv_freq = torch.tensor(rk.rope_frequencies(HEAD_DIM, theta=500_000.0), device="cuda")
    embedding, head = randn(VOCABULARY, WIDTH), _weight(VOCABULARY, WIDTH)
    layers = [layer() for _ in range(LAYERS)]
    return Model(embedding, layers, _norm(), head, inv_freq, HEADS, KV_HEADS, HEAD_DIM, EPS)


class DecodeStep:
    """The baseline, cuBLAS with FlashInfer, is spared the cache write and takes an argmax."""

    def __init__(self, batch: int) -> None:
        self.model, self.pages = _random_model(), Pages([KEYS] * batch)
        pool = randn(2, LAYERS, *self.pages.random_cache().shape)
        self.cache = Cache(pool[0], pool[1], self.pages.table)
        self.tokens = torch.randint(VOCABULARY, (batch,), device="cuda")
        self.positions = self.pages.seq_lens - 1
        angles = torch.arange(KEYS, device="cuda")[:, None] * self.model.inv_freq
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).float()
        self.flashinfer_attention = flashinfer_decode(self.pages)

    def our_logits(self) -> torch.Tensor:
        return self.model.forward(self.tokens, self.cache, self.pages.seq_lens)

    def baseline_logits(self) -> torch.Tensor:
        model, flashinfer = self.model, peers.flashinfer()
        residual = model.embedding[self.tokens]
        x = flashinfer.rmsnorm(residual, model.layers[0].attention_norm, EPS)
        next_norms = [layer.attention_norm for layer in model.layers[1:]] + [model.final_norm]
        for index, layer in enumerate(model.layers):
            q, k, _ = linear(x, layer.qkv).split([WIDTH, *2 * [KV_HEADS * HEAD_DIM]], dim=1)
            flashinfer.apply_rope_with_cos_sin_cache_inplace(
                self.positions, q, k, HEAD_DIM, self.cos_sin
            )
            q = q.unflatten(1, (HEADS, HEAD_DIM))
            x = self.flashinfer_attention(q, self.cache.keys[index], self.cache.values[index])
            x = linear(x.flatten(1), layer.output)
            flashinfer.fused_add_rmsnorm(x, residual, layer.mlp_norm, EPS)
            x = linear(flashinfer.silu_and_mul(linear(x, layer.gate_up)), layer.down)
            flashinfer.fused_add_rmsnorm(x, residual, next_norms[index], EPS)
        return linear(x, model.head)

    def ours(self) -> torch.Tensor:
        return rk.sample(self.our_logits(), seed=0, offset=0, temperature=0.0)

    def verify(self) -> None:
        ours = self.our_logits()  # first, so that the baseline finds the new token in the cache
        torch.testing.assert_close(ours, self.baseline_logits().float(), rtol=0, atol=TOLERANCE)
        torch.testing.assert_close(self.ours().long(), ours.argmax(1))

    def measure(self) -> Result:
        us, baseline_us = time_us([self.ours, lambda: self.baseline_logits().argmax(1)], [()])
        layer = self.model.layers[0]
        layer_bytes = sum(w.nbytes for w in (layer.qkv, layer.output, layer.gate_up, layer.down))
        read_bytes = LAYERS * layer_bytes + self.model.head.nbytes + 2 * self.cache.keys.nbytes
        return Result(us, baseline_us, read_bytes / ceilings.measured().read_bytes_per_us / us)


ROWS = [Row("llama8b/b1", 1.0, partial(DecodeStep, 1))]
