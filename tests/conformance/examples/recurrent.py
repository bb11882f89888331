import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, distinct, random


def gated_delta_rule(rng, tokens):
    q, k, v = (
        random(rng, (tokens, 1, 16)),
        random(rng, (tokens, 1, 16)),
        random(rng, (tokens, 2, 16)),
    )
    a, b = random(rng, (tokens, 2)), random(rng, (tokens, 2))
    return Example(
        rk.gated_delta_rule,
        *(q, k, v, a, b, random(rng, (4, 2, 16, 16), "float32"), np.array([3, 0, 2], "int32")),
        cu_seqlens=np.array([0, tokens // 8, tokens, tokens], "int32"),
        has_initial_state=np.array([False, True, True]),
        a_log=random(rng, 2, "float32"),
        dt_bias=random(rng, 2),
        normalize_qk=True,
    )


def linear_attention(rng, tokens):
    q, k, v = (random(rng, (tokens, 2, 8), "float16") for _ in range(3))
    return Example(
        rk.linear_attention,
        *(q, k, v, rng.random(2, "float32"), random(rng, (16, 2, 8, 8), "float32")),
        distinct(rng, 2 * tokens, 16).reshape(tokens, 2),
        num_accepted=rng.integers(0, 2, tokens, "int32"),
    )


def mamba2_scan(rng, tokens):
    x, dt = random(rng, (tokens, 2, 16)), random(rng, (tokens, 2))
    b, c = random(rng, (tokens, 1, 16)), random(rng, (tokens, 1, 16))
    states, slots = random(rng, (4, 2, 16, 16)), np.array([3, 0, 2], "int32")
    return Example(
        rk.mamba2_scan,
        *(x, dt, -rng.random(2, "float32"), b, c, states, slots),
        d=random(rng, 2),
        dt_bias=random(rng, 2),
        dt_limit=(0.1, np.inf),
        cu_seqlens=np.array([0, tokens // 8, tokens, tokens], "int32"),
    )


def gated_delta_gates(rng, tokens):
    a, b = random(rng, (tokens, 4)), random(rng, (tokens, 4))
    return Example(rk.gated_delta_gates, a, b, random(rng, 4, "float32"), random(rng, 4))


def split_gated_projection(rng, tokens):
    qkvz, ba = random(rng, (tokens, 96)), random(rng, (tokens, 8))
    return Example(rk.split_gated_projection, qkvz, ba, key_heads=2, key_dim=8)


EXAMPLES = [
    gated_delta_rule,
    linear_attention,
    mamba2_scan,
    gated_delta_gates,
    split_gated_projection,
]

_QK, _V = rk.Spec((4096, 16, 128), "bfloat16"), rk.Spec((4096, 32, 128), "bfloat16")
_GATE, _PER_HEAD = rk.Spec((4096, 32), "bfloat16"), rk.Spec((32,), "float32")


def _mamba2(heads, groups, state_size, dtype="bfloat16"):
    x, dt = rk.Spec((4096, heads, 64), dtype), rk.Spec((4096, heads), dtype)
    per_head, b = rk.Spec((heads,), "float32"), rk.Spec((4096, groups, state_size), dtype)
    states = rk.Spec((4, heads, 64, state_size), "float32")
    options = dict(d=per_head, dt_bias=per_head, cu_seqlens=rk.Spec((5,), "int32"))
    return Example(rk.mamba2_scan, x, dt, per_head, b, b, states, **options)


FULL_SIZE = [
    _mamba2(128, 8, 128),
    _mamba2(48, 1, 256),
    _mamba2(128, 8, 128, "float16"),
    Example(
        rk.gated_delta_rule,
        *(_QK, _QK, _V, _GATE, _GATE, rk.Spec((4, 32, 128, 128), "float32")),
        cu_seqlens=rk.Spec((5,), "int32"),
        a_log=_PER_HEAD,
        dt_bias=_PER_HEAD,
        normalize_qk=True,
    ),
    Example(rk.gated_delta_gates, _GATE, _GATE, _PER_HEAD, _PER_HEAD),
    Example(
        rk.split_gated_projection,
        *(rk.Spec((4096, 12288), "bfloat16"), rk.Spec((4096, 64), "bfloat16")),
        key_heads=16,
        key_dim=128,
    ),
]
