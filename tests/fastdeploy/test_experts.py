"""The experts' products, on weights in FastDeploy's layouts."""

import gc

import numpy as np
import pytest
from scipy.linalg import hadamard
from scipy.special import softmax

from rtkernels import compat
from tests.fastdeploy.support import (
    assert_near,
    call,
    from_paddle,
    ints,
    normal,
    ops,
    paddle,
    to_paddle,
    wide,
)
from tests.fastdeploy.test_routing import EXPERTS, HIDDEN, TOKENS, TOP_K, best, best_of_groups
from tests.reference.checkpoints import random_wint2

INNER = 64
SHAPES = dict(up_gate_proj=(HIDDEN, 2 * INNER), down_proj=(INNER, HIDDEN))


def new_experts(rng, method):
    """The arguments, shuffled by Paddle itself, and their values as `[experts, in, out]`."""
    given, matrices = dict(quant_method=method), []
    for name, shape in SHAPES.items():
        if method == "none":
            given[f"{name}_weight"] = weight = normal(rng, EXPERTS, *shape, scale=0.1)
        else:
            top = 127 if method == "weight_only_int8" else 7
            codes = rng.integers(-top, top + 1, (EXPERTS, *shape))
            codes[:, 0] = top
            weight = (
                codes * 2.0 ** -rng.integers(2, 4, (EXPERTS, 1, shape[1])) / (top + 1)
            ).astype("f2")
            pairs = [paddle.nn.quant.weight_quantize(to_paddle(w), method, 80) for w in weight]
            for kind, parts in zip(("weight", "scale"), zip(*pairs, strict=True), strict=True):
                given[f"{name}_{kind}"] = np.stack([from_paddle(part) for part in parts])
        matrices.append(wide(weight))
    return given | dict(up_gate_proj_bias=normal(rng, EXPERTS, 1, 2 * INNER)), matrices


def ffn(x, experts, matrices, bias):
    """Each row of `x` by its own expert."""
    first = np.einsum("...k,...kn->...n", wide(x), matrices[0][experts]) + bias[experts, 0]
    gate, up = np.split(first, 2, axis=-1)
    return np.einsum("...k,...kn->...n", gate / (1 + np.exp(-gate)) * up, matrices[1][experts])


@pytest.mark.parametrize(
    ("name", "method", "group_moe", "normalizes"),
    [
        ("fused_moe", "none", False, True),
        ("fused_expert_moe", "none", False, False),
        ("fused_moe", "none", True, True),
        ("fused_moe", "weight_only_int8", True, False),
    ],
)
def test_fused_moe(rng, name, method, group_moe, normalizes):
    given, matrices = new_experts(rng, method)
    x, gate = normal(rng, TOKENS, HIDDEN), normal(rng, HIDDEN, EXPERTS, dtype="float32", scale=0.1)
    given |= dict(
        input=x.reshape(3, 3, -1), gate_weight=gate, down_proj_bias=normal(rng, EXPERTS, 1, HIDDEN)
    )
    y = call(name, given, moe_topk=TOP_K, norm_topk_prob=normalizes, group_moe=group_moe)
    logits = wide(x) @ gate
    ids, weights = (
        best_of_groups(logits, normalizes)
        if group_moe
        else best(softmax(logits, axis=1), 0, normalizes)
    )
    rows = (
        ffn(x[:, None], ids, matrices, given["up_gate_proj_bias"]) + given["down_proj_bias"][ids, 0]
    )
    assert_near(y, np.einsum("tj,tjh->th", weights, rows).reshape(3, 3, -1), roundings=4)


def check_ffn(rng, name, given, matrices, has_slabs):
    counts, bias = np.array([3, 0, 1, 4, 0, 0, 2, 1]), given["up_gate_proj_bias"]
    slabs, used = normal(rng, EXPERTS, 4, HIDDEN), np.arange(4) < counts[:, None]
    x, groups = (slabs, counts) if has_slabs else (slabs[used], counts.cumsum())
    y = call(
        name,
        given,
        permute_input=x,
        tokens_expert_prefix_sum=groups,
        used_in_ep_low_latency=has_slabs,
    )
    expected = ffn(slabs[used], np.repeat(range(EXPERTS), counts), matrices, bias)
    assert_near(y[used] if has_slabs else y, expected, roundings=4)


@pytest.mark.parametrize(
    ("method", "has_slabs"),
    [("none", False), ("none", True), ("weight_only_int8", False), ("weight_only_int4", False)],
)
def test_ffn(rng, method, has_slabs):
    check_ffn(rng, "moe_expert_ffn", *new_experts(rng, method), has_slabs)


def test_ffn_wint2(rng):
    given, matrices = dict(up_gate_proj_bias=normal(rng, EXPERTS, 1, 2 * INNER)), []
    theirs = dict(qweight="weight", scales="scale", group_scales="local_scale")
    theirs |= dict(code_scales="code_scale", zeros="code_zp")
    for name, shape in SHAPES.items():
        tensors, values = random_wint2(rng, (EXPERTS, *shape[::-1]))
        given |= {f"{name}_{theirs[kind]}": x for kind, x in tensors.items()}
        matrices.append(values.swapaxes(1, 2))
    check_ffn(rng, "moe_expert_ffn_wint2", given, matrices, has_slabs=False)


def as_w4a8(codes):
    """`[experts, K, N]`. Four features have 64 inputs each in turn, whose runs of four are dealt
    from each half of 32 in turn, and then spread over a word with the next run."""
    tiles = codes.reshape(EXPERTS, -1, 64, codes.shape[2] // 4, 4).transpose(0, 3, 1, 4, 2)
    runs = tiles.reshape(-1, 8, 4)[:, [0, 4, 1, 5, 2, 6, 3, 7]]
    nibbles = runs.reshape(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]] & 15
    return as_words(nibbles).view("int8").reshape(EXPERTS, codes.shape[2], -1)


@pytest.mark.parametrize("has_slabs", [False, True])
def test_ffn_w4a8(rng, monkeypatch, has_slabs):
    monkeypatch.setenv("FLAGS_hardamard_moe_block_size", "32")
    given, matrices = dict(quant_method="w4a8", used_in_ep_low_latency=has_slabs), []
    for name, shape in SHAPES.items():
        codes = rng.integers(-8, 8, (EXPERTS, *shape))
        scales = rng.uniform(1e-5, 2e-5, (EXPERTS, shape[1])).astype("bfloat16")
        given |= {f"{name}_weight": as_w4a8(codes), f"{name}_scale": scales}
        matrices.append(16 * codes * wide(scales)[:, None])
    counts, in_scale = np.array([3, 0, 1, 4, 0, 0, 2, 1]), rng.uniform(0.2, 0.4, EXPERTS)
    slabs, used = (
        rng.integers(-127, 128, (EXPERTS, 4, HIDDEN), "int8"),
        np.arange(4) < counts[:, None],
    )
    x, groups = (slabs, counts) if has_slabs else (slabs[used], counts.cumsum())
    given |= dict(permute_input=x, tokens_expert_prefix_sum=groups)
    y = call("moe_expert_ffn", given, down_proj_in_scale=in_scale.astype("float32"))

    experts = np.repeat(range(EXPERTS), counts)
    gate, up = np.split(np.einsum("tk,tkn->tn", slabs[used], matrices[0][experts]), 2, axis=1)
    inner = (gate / (1 + np.exp(-gate)) * up) @ np.kron(np.eye(INNER // 32), hadamard(32))
    codes = np.clip(np.round(127 * in_scale[experts, None] * inner), -128, 127)
    assert np.abs(codes).max() > 60
    assert y.dtype == "bfloat16"
    expected = np.einsum("tk,tkn->tn", codes, matrices[1][experts])
    assert_near(y[used] if has_slabs else y, expected, roundings=8)
    with pytest.raises(ValueError, match="needs down_proj_in_scale"):
        call("moe_expert_ffn", given)
    with pytest.raises(ValueError, match='does not take quant_method="w4a8"'):
        call("fused_moe", given)


def test_a_converted_weight_is_kept_while_it_is_true(rng):
    from rtkernels.compat.fastdeploy_ops import _weights

    given, _ = new_experts(rng, "none")
    gate_up, down = (to_paddle(given[f"{name}_weight"]) for name in SHAPES)
    x, ends = to_paddle(normal(rng, 8, HIDDEN)), to_paddle(np.arange(1, 9))

    def run(down):
        return from_paddle(ops.moe_expert_ffn(x, ends, gate_up, down, *[None] * 5, "none", False))

    first = run(down)
    assert _weights.expert_weights(down, None, "none") is _weights.expert_weights(
        down, None, "none"
    )
    down[:] = to_paddle(-given["down_proj_weight"])
    np.testing.assert_array_equal(run(down), -first)
    down.set_value(given["down_proj_weight"])  # which Paddle does not count as an update
    compat.weights_changed()
    np.testing.assert_array_equal(run(down), first)
    gc.collect()
    before = len(_weights._entries)
    del down
    gc.collect()
    assert len(_weights._entries) == before - 1


def as_words(codes):
    return (codes.reshape(*codes.shape[:-1], -1, 8) << 4 * np.arange(8)).sum(-1).astype("int32")


def as_marlin(codes):
    """`[experts, K, N]`. A tile has for each lane four words, each of a 16 x 16 fragment of B."""
    lane, word, nibble = np.indices((32, 4, 8)).reshape(3, -1)
    entry = np.array([0, 2, 4, 6, 1, 3, 5, 7])[nibble]
    k = 2 * (lane % 4) + np.array([0, 1, 8, 9])[entry % 4]
    n = 16 * word + lane // 4 + 8 * (entry // 4)
    tiles = codes.reshape(EXPERTS, -1, 16, codes.shape[2] // 64, 64).swapaxes(2, 3)
    return as_words(tiles[..., k, n].reshape(*tiles.shape[:2], -1))


def in_order(x, order):
    return x.reshape(-1, len(order))[:, order].reshape(x.shape)


@pytest.mark.parametrize(("groups", "kind"), [(1, "uint4b8"), (2, "uint4")])
def test_marlin(rng, groups, kind):
    codes, scales = rng.integers(16, size=(EXPERTS, 128, 128)), normal(rng, EXPERTS, groups, 128)
    zeros = rng.integers(16, size=scales.shape) if kind == "uint4" else np.full(scales.shape, 8)
    matrices = (codes - zeros.repeat(128 // groups, 1)) * wide(scales).repeat(128 // groups, 1)
    grouped = [i + 8 * j for i in range(8) for j in range(8)]
    single = [2 * i + j for i in range(4) for j in (0, 1, 8, 9, 16, 17, 24, 25)]
    stored_zeros = as_words(in_order(in_order(zeros, grouped), [0, 2, 4, 6, 1, 3, 5, 7]))
    a, weights = normal(rng, 3, 128), rng.random((3, 2), "float32")
    given = dict(a=a, b_q_weight=as_marlin(codes), b_q_type_str=kind, topk_weights=weights)
    given |= dict(b_scales=in_order(scales, grouped if groups > 1 else single))
    given |= dict(b_zeros_or_none=stored_zeros if kind == "uint4" else None)
    given |= dict(
        sorted_token_ids=ints(1, 4, 0, 2, 5, 6, 3, 6, 0, 0), expert_ids=ints(0, 2, 2, 7, 5)
    )
    given |= dict(num_tokens_post_padded=ints(8), moe_block_size=2, mul_topk_weights=groups > 1)
    given |= dict(top_k=2, size_m=3, size_n=128, size_k=128)
    (y,) = call("MoeWna16MarlinGemmApi", given)
    expected = np.einsum("ck,ckn->cn", wide(a).repeat(2, 0), matrices[[2, 0, 2, 7, 0, 2]])
    assert_near(y, expected * (weights.reshape(-1, 1) if groups > 1 else 1), roundings=3)
    with pytest.raises(ValueError, match="does not take global_scale, g_idx"):
        call("MoeWna16MarlinGemmApi", given, g_idx_or_none=ints(0))
