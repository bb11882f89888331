"""One step of the example's model, by default at Llama-3.1-8B's shapes."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn.functional import linear, scaled_dot_product_attention

import rtkernels as rk
from benchmarks import ceilings, models, peers
from benchmarks.harness import Result, Row, randn
from benchmarks.models import EPS, LLAMA_8B, MATRICES, Shape
from benchmarks.rows.attention.decode import (
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    Heads,
    Pages,
    flashinfer_decode,
)
from benchmarks.rows.attention.prefill import flashinfer_ragged
from benchmarks.timing import time_us
from examples.llm.model import Cache

KEYS = 1024
ERROR_MULTIPLE = 2  # of the baseline's error against float32, that ours may reach
# With no baseline, of the logits' size. A router's weights pass its input's errors on as well.
DENSE_ERROR, EXPERTS_ERROR = 0.05, 0.1


class Step:
    """From tokens to each request's next one.

    The baseline, cuBLAS with FlashInfer in bfloat16, is spared the cache write and takes an argmax.
    """

    cu_seqlens_q: torch.Tensor | None = None
    logit_rows: torch.Tensor | None = None
    calls_per_graph = 4

    def __init__(
        self,
        lengths: Sequence[int],
        positions: Sequence[int],
        shape: Shape = LLAMA_8B,
        weight: Callable[..., torch.Tensor] = models.normal,
    ) -> None:
        self.model = self.baseline_model = models.random_model(shape, weight)
        self.pages = Pages(lengths, Heads(shape.heads, shape.kv_heads, shape.head_dim))
        pool = randn(2, shape.layers, *self.pages.random_cache().shape)
        self.cache = Cache(pool[0], pool[1], self.pages.table)
        self.tokens = torch.randint(shape.vocabulary, (len(positions),), device="cuda")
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
            q, k, v = linear(x, layer.qkv).split(
                [HEADS * HEAD_DIM, *2 * [KV_HEADS * HEAD_DIM]], dim=1
            )
            flashinfer.apply_rope_with_cos_sin_cache_inplace(
                self.positions, q, k, HEAD_DIM, self.cos_sin
            )
            x = self.baseline_attention(index, *(a.unflatten(1, (-1, HEAD_DIM)) for a in (q, k, v)))
            x = linear(x.flatten(1), layer.output)
            flashinfer.fused_add_rmsnorm(x, residual, layer.mlp_norm, EPS)
            x = linear(flashinfer.silu_and_mul(linear(x, layer.gate_up)), layer.down)
            flashinfer.fused_add_rmsnorm(x, residual, next_norms[index], EPS)
        return linear(x if self.logit_rows is None else x[self.logit_rows], model.head)

    def float32_logits(self, picks: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        inputs = self.tokens, self.cos_sin[self.positions], self.float32_attention, self.logit_rows
        return models.float32_logits(self.baseline_model, *inputs, picks)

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


class Decode(Step):
    def __init__(
        self,
        batch: int,
        format: rk.Format | None = None,
        shape: Shape = LLAMA_8B,
        weight: Callable[..., torch.Tensor] = models.normal,
    ) -> None:
        super().__init__([KEYS] * batch, [KEYS - 1] * batch, shape, weight)
        if format:
            self.model = models.quantize_layers(self.baseline_model, format)

    def float32_attention(self, layer: int, *qkv: torch.Tensor) -> torch.Tensor:
        q, *newest = qkv
        pools = self.cache.keys[layer], self.cache.values[layer]
        k, v = (pool[self.pages.table].flatten(1, 2).transpose(1, 2).float() for pool in pools)
        k[:, :, -1], v[:, :, -1] = newest
        return scaled_dot_product_attention(q.unflatten(1, (self.model.kv_heads, -1)), k, v)

    def floor_us(self) -> float:
        read_bytes = models.bytes_for_a_token(self.model) + 2 * self.cache.keys.nbytes
        return read_bytes / ceilings.measured().read_bytes_per_us


class DecodeStep(Decode):
    def __init__(self, batch: int, format: rk.Format | None = None) -> None:
        super().__init__(batch, format)
        self.flashinfer_attention = flashinfer_decode(self.pages)

    def baseline_attention(self, layer: int, *qkv: torch.Tensor) -> torch.Tensor:
        return self.flashinfer_attention(qkv[0], self.cache.keys[layer], self.cache.values[layer])


class AgainstFloor(Decode):
    def verify(self) -> None:
        torch.cuda.synchronize()
        model = models.RecordingModel(**vars(self.model))
        ours = model.forward(self.tokens, self.cache, self.pages.seq_lens)
        expected = self.float32_logits(model.picks)
        error = (ours - expected).norm() / expected.norm()
        bound = EXPERTS_ERROR if model.picks else DENSE_ERROR
        assert error < bound, f"the error is {error:.3f} of the logits"

    def measure(self) -> Result:
        (us,) = time_us([self.ours], [()], self.calls_per_graph)
        return Result(us, self.floor_us(), self.floor_us() / us, against_floor=True)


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
        return LLAMA_8B.layers * flops / ceilings.measured().flops_per_us


ROWS = [
    Row("llama8b/b1", 1.15, partial(DecodeStep, 1)),
    Row("llama8b-tuned/b16", 1.15, partial(DecodeStep, 16)),
    Row("llama8b-tuned/b64", 1.1, partial(DecodeStep, 64)),
    Row("llama8b-int4/b1", 3.25, partial(DecodeStep, 1, rk.INT4_GROUP)),
    Row("llama8b-prefill/8192", 1.0, partial(Prefill, 8192)),
    Row("llama8b-fp8/b1", 0.85, partial(AgainstFloor, 1, rk.FP8_BLOCK)),
    Row("llama1b/b1", 0.8, partial(AgainstFloor, 1, shape=models.LLAMA_1B)),
    Row("qwen3-30b/b1", 0.72, partial(AgainstFloor, 1, shape=models.QWEN3_30B)),
]
