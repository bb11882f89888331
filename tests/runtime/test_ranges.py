"""At a real model's sizes, ranges are few, and give the launches of a fresh plan. Nothing runs."""

import dataclasses
import gc
import sys
import types

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.frameworks.numpy import FRAMEWORK
from rtkernels.ops.norm import Rmsnorm
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.plan import Call
from rtkernels.runtime.plan_cache import MAX_PLANS
from tests.conformance.guards import planning_afresh

HIDDEN, HEADS, KV_HEADS, DIM, VOCABULARY = 4096, 32, 8, 128, 128256


class Unrun:
    """A backend that notes each launch's kernel, grid and `Params`, and each allocation."""

    def __init__(self, device):
        self.device, self.seen = device, []

    def launcher(self, step, arrays):
        def launch(addresses, stream, sizes):
            grid, (pieces, *others) = sizes
            words = step.params.new_words(pieces)
            self.seen.append((step.launch.kernel, step.launch.cluster, grid, words, others))

        return launch, (step.launch.grid, step.params.contents)

    def allocator(self, spec, device):
        def allocate(shape):
            self.seen.append((shape, spec.dtype))
            return empty(*shape, dtype=spec.dtype.value)

        return allocate, (spec.shape,)

    def launches_of(self, call):
        self.seen = []
        call()
        return self.seen


_next_address = [2**44]


def empty(*shape, dtype="bfloat16"):
    """An array with an address of its own, and no memory."""
    _next_address[0] += 2**36
    data = _next_address[0], False
    interface = dict(version=3, shape=shape, typestr=f"|V{np.dtype(dtype).itemsize}", data=data)
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(dtype)


def ints(*shape):
    return empty(*shape, dtype="int32")


def floats(*shape):
    return empty(*shape, dtype="float32")


def fp8(*shape):
    *leading, rows, columns = shape
    scales = floats(*leading, rows // 128, columns // 128)
    return rk.Quantized(empty(*shape, dtype="float8_e4m3fn"), scales, rk.FP8_BLOCK)


def int4(*shape):
    *leading, columns = shape
    codes = empty(*leading, columns // 2, dtype="uint8")
    return rk.Quantized(codes, empty(*leading, columns // 128, dtype="float16"), INT4)


INT4 = dataclasses.replace(rk.INT4_GROUP, scale_dtype="float16")
CACHES = empty(9000, 16, KV_HEADS, DIM), empty(9000, 16, KV_HEADS, DIM)


def qkv(tokens):
    return np.split(empty(tokens, HEADS + 2 * KV_HEADS, DIM), [HEADS, HEADS + KV_HEADS], axis=1)


def rope(n, batch, width):
    q, k, _ = qkv(n)
    rk.rope(q, k, ints(n), cos_sin=floats(8192, DIM), out=(q, k))


def experts(weight, **options):
    def layer(n, batch, width):
        weights = weight(128, 1536, 2048), weight(128, 2048, 768)
        rk.fused_moe(empty(n, 2048), *weights, floats(n, 8), ints(n, 8), **options)

    return layer


def mixed_attention(n, batch, width):
    options = dict(cu_seqlens_q=ints(batch + 1), max_seqlen_q=n, max_seqlen_k=16 * width - 3)
    rk.paged_attention(qkv(n + batch)[0], *CACHES, ints(batch, width), ints(batch), **options)


def mla(n, batch, width):
    queries = empty(batch, 16, 512), empty(batch, 16, 64)
    rk.mla_attention(*queries, empty(900, 64, 576), ints(batch, width), ints(batch), scale=0.1)


def delta_rule(n, batch, width):
    q, k, v = (empty(n + batch, 32, DIM) for _ in range(3))
    gates = floats(n + batch, 32), floats(n + batch, 32)
    options = dict(cu_seqlens=ints(batch + 1), state_indices=ints(batch))
    rk.gated_delta_rule(q, k, v, *gates, floats(300, 32, DIM, DIM), **options)


def hyper_connection(n, batch, width):
    previous = empty(n, HIDDEN), floats(n, 4), floats(n, 4, 4)
    learned = floats(24, 4 * HIDDEN), floats(3), floats(24)
    rk.hyper_connection(empty(n, 4, HIDDEN), *learned, previous=previous)


def lora(n, batch, width):
    matrices = empty(16, 64, HIDDEN), empty(16, 6144, 64)
    rk.add_lora(empty(n, 6144), empty(n, HIDDEN), *matrices, ints(n))


def convolution(n, batch, width):
    options = dict(cu_seqlens=ints(batch + 1), state_indices=ints(batch))
    rk.causal_conv1d(empty(n + batch, 8192), empty(8192, 4), empty(300, 3, 8192), **options)


# Each takes a token count, a batch size and a table's width.
CALLS = dict(
    gather_rows=lambda n, *_: rk.gather_rows(empty(VOCABULARY, HIDDEN), ints(n)),
    rmsnorm=lambda n, *_: rk.rmsnorm(empty(n, HIDDEN), empty(HIDDEN)),
    add_rmsnorm=lambda n, *_: rk.add_rmsnorm(
        empty(n, HIDDEN), empty(n, HIDDEN), quant=rk.FP8_GROUP
    ),
    layernorm=lambda n, batch, _: rk.layernorm(empty(batch, n, 768), empty(768), empty(768)),
    gated_activation=lambda n, *_: rk.gated_activation(empty(n, 28672)),
    quantize=lambda n, *_: rk.quantize(empty(n, HIDDEN), rk.FP8_TENSOR),
    rope=rope,
    qk_norm_rope=lambda n, *_: rk.qk_norm_rope(
        qkv(n), ints(n), *CACHES, ints(n), inv_freq=floats(DIM // 2)
    ),
    project_qkv=lambda n, *_: rk.project_qkv(
        *(empty(n, HIDDEN), empty(6144, HIDDEN), ints(n), *CACHES, ints(n)),
        **dict(norm_weight=empty(HIDDEN), inv_freq=floats(DIM // 2)),
    ),
    write_kv_cache=lambda n, *_: rk.write_kv_cache(*qkv(n)[1:], *CACHES, ints(n)),
    kv_slots=lambda n, batch, width: rk.kv_slots(
        ints(batch, width), ints(n), ints(n), page_size=16
    ),
    linear=lambda n, _, width: rk.linear(empty(n, HIDDEN), empty((6144, 28672)[width % 2], HIDDEN)),
    linear_fp8=lambda n, *_: rk.linear(
        rk.quantize(empty(n, HIDDEN), rk.FP8_GROUP), fp8(6144, HIDDEN)
    ),
    linear_int4=lambda n, *_: rk.linear(empty(n, HIDDEN), int4(6144, HIDDEN)),
    batched_linear=lambda n, *_: rk.batched_linear(empty(n, 16, DIM), empty(16, 512, DIM)),
    attention=lambda n, *_: rk.attention(*qkv(n), causal=True),
    decode=lambda _, batch, width: rk.paged_attention(
        qkv(batch)[0], *CACHES, ints(batch, width), ints(batch)
    ),
    mixed_attention=mixed_attention,
    mla=mla,
    hyper_connection=hyper_connection,
    lora=lora,
    router_logits=lambda n, *_: rk.router_logits(empty(n, HIDDEN), floats(128, HIDDEN)),
    moe_route=lambda n, *_: rk.moe_route(empty(n, 128), top_k=8),
    fused_moe=experts(empty),
    fused_moe_fp8=experts(fp8, input_quant=rk.FP8_GROUP),
    delta_rule=delta_rule,
    convolution=convolution,
    sample=lambda n, batch, _: rk.sample(
        floats(batch, VOCABULARY), seed=1, offset=n, top_k=ints(batch), top_p=floats(batch)
    ),
    token_logprobs=lambda _, batch, __: rk.token_logprobs(floats(batch, VOCABULARY), ints(batch)),
)


@pytest.fixture
def backend(request, monkeypatch):
    unrun = Unrun(TYPICAL_DEVICES[getattr(request, "param", "sm_80")])
    monkeypatch.setattr(FRAMEWORK, "backend_for", lambda device: unrun)
    monkeypatch.setattr(FRAMEWORK, "allocator", unrun.allocator)
    return unrun


@pytest.fixture
def plans(monkeypatch):
    """An entry for each time that an op is planned."""
    made, plan = [], Call.plan
    monkeypatch.setattr(Call, "plan", lambda *arguments: made.append(1) or plan(*arguments))
    return made


def random_sizes(rng):
    return [int(2 ** rng.uniform(0, bits)) for bits in (13, 8, 11)]


@pytest.mark.parametrize("backend", ["sm_80", "sm_90a"], indirect=True)
@pytest.mark.parametrize("name", CALLS)
def test_most_new_sizes_need_no_plan_and_get_the_same_launches(name, backend, plans, rng):
    for _ in range(300):
        CALLS[name](*random_sizes(rng))
    plans.clear()
    sizes = [random_sizes(rng) for _ in range(50)]
    ranged = [backend.launches_of(lambda: CALLS[name](*s)) for s in sizes]  # noqa: B023
    assert len(plans) <= 5
    with planning_afresh():
        assert ranged == [backend.launches_of(lambda: CALLS[name](*s)) for s in sizes]  # noqa: B023


def test_ten_thousand_counts_evict_no_plan_and_grow_no_memory(backend, plans):
    def call_many(counts):
        for tokens in counts:
            backend.launches_of(lambda: rk.rmsnorm(empty(tokens, 128)))  # noqa: B023
        gc.collect()
        return sys.getallocatedblocks()

    hot = empty(3, 5, 64, dtype="float16")
    rk.rmsnorm(hot)
    before = call_many(range(1000, 1000 + 2 * MAX_PLANS))
    plans.clear()
    after = call_many(range(10_000, 20_000))
    rk.rmsnorm(hot)
    assert plans == []
    assert after - before < 100
    assert len(Rmsnorm._plans.runners) < MAX_PLANS + 10


def test_a_limit_holds_for_sizes_that_a_range_would_serve(backend):
    for rows in (1000, 2000, 3000):
        rk.rmsnorm(empty(rows, 8))
    with pytest.raises(ValueError, match="x has 2147483648 rows; the limit is 2147483647"):
        rk.rmsnorm(empty(2**31, 8))


def test_a_users_op_sees_plain_integers(backend):
    seen = []

    class Noting(rk.Op):
        x: rk.Spec

        def check(self):
            return rk.Spec(self.x.shape, self.x.dtype)

        def plan(self, y, device):
            seen.append(type(y.shape[0]))
            return []

    for rows in (3, 4, 5):
        Noting.call(empty(rows))
    assert seen == [int] * 3


@pytest.mark.parametrize("option", ["scale", "mask_hook"])
def test_an_int_that_varies_is_still_a_number(backend, option):
    q = empty(3, 1, 64)

    def launches(count):
        value = count if option == "scale" else rk.Hook("return key <= last;", last=count)
        return backend.launches_of(lambda: rk.attention(q, q, q, **{option: value}))

    found = [launches(count) for count in (1, 2, 3)]
    with planning_afresh():
        assert found == [launches(count) for count in (1, 2, 3)]
    assert found[1] != found[2]
