"""Pipes of logits, helpers for benchmarks, and parts of a GPU."""

import numpy as np
import pytest
import torch

from rtkernels.compat import flashinfer
from rtkernels.compat.flashinfer import concat_ops, green_ctx, testing
from rtkernels.compat.flashinfer import logits_processor as steps
from tests.compat.support import DEVICE, assert_close, host, ints, normal, tensor
from tests.reference import moe

PROBS = np.array([[0.4, 0.3, 0.2, 0.1]])


@pytest.mark.parametrize(
    ("order", "kept"), [((steps.TopK, steps.TopP), 2), ((steps.TopP, steps.TopK), 3)]
)
def test_a_pipe_keeps_the_order_of_its_steps(order, kept):
    pipe = [steps.Temperature(temperature=2.0), steps.Softmax(), *(step() for step in order)]
    logits, options = tensor(2 * np.log(PROBS), torch.float32), dict(top_k=3, top_p=0.75)
    expected = PROBS * (np.arange(4) < kept)
    assert_close(steps.LogitsPipe(pipe)(logits, **options), expected / expected.sum(), rtol=1e-5)
    tokens = steps.LogitsPipe([*pipe, steps.Sample()])(logits, indices=ints([0] * 60), **options)
    assert set(tokens.tolist()) == set(range(kept))


def test_a_pipe_is_checked():
    with pytest.raises(ValueError, match="TopP cannot be applied to LOGITS"):
        steps.LogitsPipe([steps.Temperature(), steps.TopP()])
    with pytest.raises(ValueError, match="needs the keyword top_p"):
        steps.LogitsPipe([steps.TopP()])(tensor(PROBS))


def test_a_given_seed_repeats_its_tokens():
    probs = tensor(PROBS, torch.float32).expand(40, -1)
    first, second, third = (
        flashinfer.sampling_from_probs(probs, seed=3, offset=i) for i in (0, 0, 1)
    )
    assert first.tolist() == second.tolist() != third.tolist()


def test_ties_of_top_k():
    x = tensor([[1, 5, 1, 0]], torch.float32)
    found = [flashinfer.top_k(x, 2, True, tie_break=rule)[1].tolist() for rule in (1, 2)]
    assert found == [[[1, 0]], [[1, 2]]]


def test_norms_into_fp8(rng):
    (x, residual), weight = normal(rng, 2, 3, 64), normal(rng, 64)
    total, scale = host(x) + host(residual), tensor([0.5], torch.float32)
    first, second = x.new_empty(2, 3, 64, dtype=torch.float8_e4m3fn).unbind()
    flashinfer.fused_add_rmsnorm_quant(first, x, residual, weight, scale)
    flashinfer.rmsnorm_quant(second, residual, weight, scale)
    for out in first, second:
        assert_close(
            out,
            2 * host(weight) * total / np.sqrt((total**2).mean(1))[:, None],
            rtol=0.08,
            atol=0.01,
        )
    centred = (host(x) - host(x).mean(1)[:, None]) / host(x).std(1)[:, None]
    y = flashinfer.layernorm(x, weight.float(), weight.float())
    assert_close(y, (centred + 1) * host(weight), atol=1e-4)


def test_latents_are_rotated_into_fp8(rng):
    q, k, table = normal(rng, 3, 2, 48), normal(rng, 3, 48), normal(rng, 4, 16, dtype=torch.float32)
    positions, parts = ints([3, 0, 1]), (q[..., :16], k[:, :16], q[..., 16:], k[:, 16:])
    found = flashinfer.rope.mla_rope_quantize_fp8(*parts, table, positions, quant_scale_kv=4.0)
    rotated = flashinfer.apply_rope_with_cos_sin_cache(positions, *parts[:2], 16, table)
    for y, x, scale in zip(found, (*rotated, *parts[2:]), (1, 4, 1, 4), strict=True):
        assert_close(y, scale * host(x), atol=2**-10)


def test_attentions_work_is_counted():
    sizes, lengths = (8, 4, 3), (ints([2, 2]), ints([5, 5]))
    flops = 2 * 3 * (2 * 5 - 2 * 2 / 2) * 2 * (8 + 4)
    assert testing.attention_tflops_per_sec(2, 2, 5, *sizes, True, 1e-9) == pytest.approx(flops)
    assert testing.attention_flops_with_actual_seq_lens(*lengths, *sizes, True) == flops
    moved = 2 * 2 * (2 * 3 + 5) * (8 + 4)
    rate = testing.attention_tb_per_sec_with_actual_seq_lens(*lengths, *sizes, 1, 1e-9)
    assert rate == pytest.approx(moved)


@pytest.mark.gpu
def test_each_run_is_timed():
    x = torch.zeros(8, device=DEVICE)
    times = testing.bench_gpu_time_with_cudagraph(lambda: x.add_(1), 1, 3, l2_flush_size_mb=1)
    assert len(times) == 3
    assert x[0] == 1 + 10 * (5 + 1 + 3)


@pytest.mark.gpu
def test_parts_of_a_gpu():
    streams, parts = green_ctx.split_device_green_ctx(torch.device("cuda", 0), 2, 16)
    assert [part.sm.smCount for part in parts[:2]] == [16, 16]
    with torch.cuda.stream(streams[2]):
        assert torch.ones(4, device=DEVICE).sum() == 4


def test_parts_that_exceed_the_gpu_are_refused():
    with pytest.raises(ValueError, match=r"sm_counts is \[512, 512\]"):
        green_ctx.split_device_green_ctx(torch.device(DEVICE), 2, 512)


def test_fp8_keys_are_joined_bit_for_bit(rng):
    nope, rope = (tensor(rng.integers(256, size=(8, heads, 32)), torch.uint8) for heads in (4, 1))
    k = nope.new_zeros(8, 4, 64)
    concat_ops.concat_mla_k(*(x.view(torch.float8_e4m3fn) for x in (k, nope, rope)))
    assert torch.equal(k, torch.cat([nope, rope.expand_as(nope)], -1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_deepseeks_router(rng, dtype):
    logits, bias = normal(rng, 3, 16), normal(rng, 16)
    weights, ids = logits.new_full((3, 5), torch.nan, dtype=dtype), ints([[-7] * 5] * 3)
    replay = ids.new_full((4, 5), -7, dtype=torch.int16)
    flashinfer.fused_moe.fused_topk_deepseek(logits, bias, 4, 2, 5, 2.5, weights, ids, True, replay)
    options = dict(scoring="sigmoid", bias=host(bias), num_groups=4, top_groups=2)
    expected, chosen = moe.moe_route(host(logits), top_k=5, **options)
    assert_close(weights, 2.5 * expected)
    assert [*ids.tolist(), [-7] * 5] == [*chosen.tolist(), [-7] * 5] == replay.tolist()
