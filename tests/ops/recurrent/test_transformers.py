"""The layer of docs/recurrent.md, against transformers' own in float32."""

import inspect

import numpy as np
import torch
import transformers
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3_next

import rtkernels as rk
from tests.ops.recurrent.support import starts_of
from tests.support import assert_close, device, poisoned, rounding_error

HIDDEN, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, WIDTH = 64, 2, 4, 16, 32, 4
KEYS = KEY_HEADS * KEY_DIM


def random_layer():
    config = transformers.Qwen3NextConfig(
        hidden_size=HIDDEN,
        num_hidden_layers=1,
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=HEADS,
        linear_key_head_dim=KEY_DIM,
        linear_value_head_dim=VALUE_DIM,
        linear_conv_kernel_dim=WIDTH,
    )
    torch.manual_seed(0)
    layer = qwen3_next.Qwen3NextGatedDeltaNet(config, 0).requires_grad_(False)
    layer.A_log.uniform_(-4, 0)  # slow enough that a chunk depends on the one before
    layer.dt_bias.uniform_(-2, 1)
    layer.norm.weight.uniform_(0.5, 1.5)
    return layer.half().float()


def forward(weights, x, conv_states, states, slots, **requests):
    qkvz = rk.linear(x, weights["in_proj_qkvz.weight"])
    ba = rk.linear(x, weights["in_proj_ba.weight"])
    qkv, z, b, a = rk.split_gated_projection(qkvz, ba, key_heads=KEY_HEADS, key_dim=KEY_DIM)
    taps = weights["conv1d.weight"][:, 0]
    qkv, _ = rk.causal_conv1d(qkv, taps, conv_states, slots, activation="silu", **requests)
    q, k = (qkv[:, start : start + KEYS].reshape(-1, KEY_HEADS, KEY_DIM) for start in (0, KEYS))
    v = qkv[:, 2 * KEYS :].reshape(z.shape)
    gates = dict(a_log=weights["A_log"], dt_bias=weights["dt_bias"], normalize_qk=True)
    y, _ = rk.gated_delta_rule(q, k, v, a, b, states, slots, **gates, **requests)
    y = rk.gated_norm(y, z, weights["norm.weight"])
    return rk.linear(y.reshape(len(x), -1), weights["out_proj.weight"])


def test_qwen3_next_layer_through_prefill_and_decode(monkeypatch):
    # Where FLA is installed, some versions hand it even tensors on the CPU.
    in_torch = inspect.unwrap(qwen3_next.torch_chunk_gated_delta_rule)
    monkeypatch.setattr(qwen3_next, "torch_chunk_gated_delta_rule", in_torch)
    layer = random_layer()
    weights = {name: device(w.numpy(), "float16") for name, w in layer.state_dict().items()}
    steps = np.array([[5, 70], [40, 1], [1, 1]])  # tokens of each of two requests
    inputs = [torch.randn(1, length, HIDDEN).half().float() for length in steps.sum(0)]
    pieces = [
        [np.split(x[0].numpy(), ends[:-1]) for x, ends in zip(xs, steps.cumsum(0).T, strict=True)]
        for xs in (inputs, map(layer, inputs))
    ]
    conv_states = poisoned((3, WIDTH - 1, 2 * KEYS + HEADS * VALUE_DIM), "float16")
    states, slots = poisoned((3, HEADS, KEY_DIM, VALUE_DIM), "float32"), device([2, 0], "int32")
    for step, lengths in enumerate(steps):
        x, expected = (np.concatenate([request[step] for request in side]) for side in pieces)
        requests = dict(cu_seqlens=starts_of(lengths), has_initial_state=step > 0)
        y = forward(weights, device(x, "float16"), conv_states, states, slots, **requests)
        assert_close(y, expected, atol=24 * rounding_error("float16") * expected.std())
