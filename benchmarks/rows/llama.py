"""One step of the example's model at Llama-3.1-8B's shapes, with random weights."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

import rtkernels as rk
from benchmarks import ceilings, peers
from benchmarks.harness import Result, Row, randn
from benchmarks.rows.attention.decode import HEAD_DIM, HEADS, KV_HEADS, Pages, flashinfer_decode
from benchmarks.rows.attention.prefill import flashinfer_ragged
from benchmarks.timing import time_us
from examples.llm.model import Cache, Layer, Model

LAYERS, WIDTH, INNER, VOCABULARY = 32, 4096, 14336, 128256
MATRICES = "qkv", "output", "gate_up", "down"
KEYS = 1024
EPS = 1e-5
ERROR_MULTIPLE = 2  # of the baseline's error against float32, that ours may reach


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


def _quantize_layers(model: Model, format: rk.Format) -> Model:
    """A quantized copy. The model's own matrices are rounded too, so that the two agree."""

    def rounded(weight: torch.Tensor) -> rk.Quantized:
        quantized = rk.quantize(weight, format)
        weight.copy_(rk.dequantize(quantized, dtype=weight.dtype))
        return rk.prepare_weight(quantized)

    layers = [
        dataclasses.replace(layer, **{name: rounded(getattr(layer, name)) for name in MATRICES})
        for layer in model.layers
    ]
    return dataclasses.replace(model, layers=layers)


def _bytes_of(weight: torch.Tensor | rk.Quantized) -> int:
    parts = (weight.values, weight.scales) if isinstance(weight, rk.Quantized) else (weight,)
    return sum(part.nbytes for part in parts)


@contextlib.contextmanager
def _tf32_products() -> Iterator[None]:
    """They round 8 times more finely than bfloat16, and spare a long prompt several seconds."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


class Step:
    """From tokens to each request's next one.

    The baseline, cuBLAS with FlashInfer in bfloat16, is spared the cache write and takes an argmax.
    """

    cu_seqlens_q: torch.Tensor | None = None
    logit_rows: torch.Tensor | None = None
    calls_per_graph = 4

    def __init__(self, lengths: Sequence[int], positions: Sequence[int]) -> None:
        self.model = self.baseline_model = _random_model()
        self.pages = Pages(lengths)
        pool = randn(2, LAYERS, *self.pages.random_cache().shape)
        self.cache = Cache(pool[0], pool[1], self.pages.table)
        self.tokens = torch.randint(VOCABULARY, (len(positions),), device="cuda")
        self.positions = torch.tensor(positions, dtype=torch.int32, device="cuda")
        angles = torch.arange(max(lengths), device="cuda")[:, None] * self.model.inv_freq
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).float()

    def baseline_attention(self, layer: int, *qkv: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def float32_attention(self, layer: int, *qkv: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def floor_us(self) -> float:
        raise NotImplementedError

    def our_logits(self) -> torch.Tensor:
        return self.model.forward(
            self.tokens, self.cache, self.pages.seq_lens, self.cu_seqlens_q, self.logit_rows
        )

    def baseline_logits(self) -> torch.Tensor:
        model, flashinfer = self.baseline_model, peers.flashinfer()
        residual = model.embedding[self.tokens]
        x = flashinfer.rmsnorm(residual, model.layers[0].attention_norm, EPS)
        next_norms = [layer.attention_norm for layer in model.layers[1:]] + [model.final_norm]
        for index, layer in enumerate(model.layers):
            q, k, v = linear(x, layer.qkv).split([WIDTH, *2 * [KV_HEADS * HEAD_DIM]], dim=1)
            flashinfer.apply_rope_with_cos_sin_cache_inplace(
                self.positions, q, k, HEAD_DIM, self.cos_sin
            )
            x = self.baseline_attention(index, *(a.unflatten(1, (-1, HEAD_DIM)) for a in (q, k, v)))
            x = linear(x.flatten(1), layer.output)
            flashinfer.fused_add_rmsnorm(x, residual, layer.mlp_norm, EPS)
            x = linear(flashinfer.silu_and_mul(linear(x, layer.gate_up)), layer.down)
            flashinfer.fused_add_rmsnorm(x, residual, next_norms[index], EPS)
        return linear(x if self.logit_rows is None else x[self.logit_rows], model.head)

    @_tf32_products()
    def float32_logits(self) -> torch.Tensor:
        """With the baseline's weights, in plain torch."""
        model = self.baseline_model
        cos, sin = self.cos_sin[self.positions, None].chunk(2, -1)

        def project(x: torch.Tensor, norm: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return linear(rms_norm(x, (WIDTH,), norm.float(), EPS), weight.float())

        def rotate(heads: torch.Tensor) -> torch.Tensor:
            low, high = heads.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        x = model.embedding[self.tokens].float()
        for index, layer in enumerate(model.layers):
            qkv = project(x, layer.attention_norm, layer.qkv).unflatten(1, (-1, HEAD_DIM))
            q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
            attended = self.float32_attention(index, rotate(q), rotate(k), v)
            x += linear(attended.flatten(1), layer.output.float())
            gate, up = project(x, layer.mlp_norm, layer.gate_up).chunk(2, -1)
            x += linear(silu(gate) * up, layer.down.float())
        rows = x if self.logit_rows is None else x[self.logit_rows]
        return project(rows, model.final_norm, model.head)

    def ours(self) -> torch.Tensor:
        return rk.sample(self.our_logits(), seed=0, offset=0, temperature=0.0)

    def baseline(self) -> torch.Tensor:
        return self.baseline_logits().argmax(1)

    def verify(self) -> None:
        torch.cuda.synchronize()  # the weights are constant from here on
        ours = self.our_logits()  # first, so that the baseline finds the new token in the cache
        errors = torch.stack([ours, self.baseline_logits().float()]) - self.float32_logits()
        for order in (2, torch.inf):  # each request's typical error, and its worst
            our_errors, baseline_errors = torch.linalg.vector_norm(errors, order, dim=-1)
            multiple = (our_errors / baseline_errors).max()
            assert multiple <= ERROR_MULTIPLE, f"the error is {multiple:.2f} times the baseline's"
        torch.testing.assert_close(self.ours().long(), ours.argmax(1))

    def measure(self) -> Result:
        us, baseline_us = time_us([self.ours, self.baseline], [()], self.calls_per_graph)
        return Result(us, baseline_us, self.floor_us() / us)


class DecodeStep(Step):
    def __init__(self, batch: int, format: rk.Format | None = None) -> None:
        super().__init__([KEYS] * batch, [KEYS - 1] * batch)
        self.flashinfer_attention = flashinfer_decode(self.pages)
        if format:
            self.model = _quantize_layers(self.baseline_model, format)

    def baseline_attention(self, layer: int, *qkv: torch.Tensor) -> torch.Tensor:
        return self.flashinfer_attention(qkv[0], self.cache.keys[layer], self.cache.values[layer])

    def float32_attention(self, layer: int, *qkv: torch.Tensor) -> torch.Tensor:
        q, *newest = qkv
        pools = self.cache.keys[layer], self.cache.values[layer]
        k, v = (pool[self.pages.table].flatten(1, 2).transpose(1, 2).float() for pool in pools)
        k[:, :, -1], v[:, :, -1] = newest
        return scaled_dot_product_attention(q.unflatten(1, (KV_HEADS, -1)), k, v)

    def floor_us(self) -> float:
        layer_bytes = sum(_bytes_of(getattr(self.model.layers[0], name)) for name in MATRICES)
        read_bytes = LAYERS * layer_bytes + self.model.head.nbytes + 2 * self.cache.keys.nbytes
        return read_bytes / ceilings.measured().read_bytes_per_us


class Prefill(Step):
    """One prompt, and the logits of its last token."""

    calls_per_graph = 1

    def __init__(self, length: int) -> None:
        super().__init__([length], range(length))
        self.cu_seqlens_q = torch.tensor([0, length], dtype=torch.int32, device="cuda")
        self.logit_rows = self.positions[-1:]
        self.flashinfer_attention = flashinfer_ragged(1, length)

    def baseline_attention(self, layer: int, *qkv: torch.Tensor) -> torch.Tensor:
        return self.flashinfer_attention(*qkv)

    def float32_attention(self, layer: int, *qkv: torch.Tensor) -> torch.Tensor:
        heads = (a.repeat_interleave(HEADS // a.shape[1], 1).transpose(0, 1)[None] for a in qkv)
        return scaled_dot_product_attention(*heads, is_causal=True)[0].transpose(0, 1)

    def floor_us(self) -> float:
        length = len(self.tokens)
        weights = sum(getattr(self.model.layers[0], name).numel() for name in MATRICES)
        flops = 2 * length * (weights + length * HEADS * HEAD_DIM)
        return LAYERS * flops / ceilings.measured().flops_per_us


ROWS = [
    Row("llama8b/b1", 1.15, partial(DecodeStep, 1)),
    Row("llama8b-tuned/b16", 1.15, partial(DecodeStep, 16)),
    Row("llama8b-tuned/b64", 1.1, partial(DecodeStep, 64)),
    Row("llama8b-int4/b1", 2.3, partial(DecodeStep, 1, rk.INT4_GROUP)),
    Row("llama8b-prefill/8192", 1.0, partial(Prefill, 8192)),
]
