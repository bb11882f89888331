import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, random


def _indices(rng, tokens, count):
    return rng.integers(-1, count, (tokens, 2), "int32")


def moe_route(rng, tokens):
    return Example(rk.moe_route, random(rng, (tokens, 8)), top_k=2, loads=np.zeros(8, "int32"))


def moe_route_of_picks(rng, tokens):
    options = dict(scoring="sqrt_softplus", picks=_indices(rng, tokens, 8), shared_experts=1)
    return Example(rk.moe_route, random(rng, (tokens, 8)), top_k=2, **options)


def router_logits(rng, tokens):
    return Example(rk.router_logits, random(rng, (tokens, 64)), random(rng, (8, 64), "float32"))


def moe_sort(rng, tokens):
    return Example(rk.moe_sort, _indices(rng, tokens, 4), num_experts=4, block_size=2)


def moe_combine(rng, tokens):
    weights = random(rng, (tokens, 2), "float32")
    return Example(rk.moe_combine, random(rng, (6, 64)), weights, _indices(rng, tokens, 6))


def grouped_linear(rng, tokens):
    offsets = np.array([0, tokens // 3, tokens // 2], "int32")
    return Example(rk.grouped_linear, random(rng, (tokens, 64)), random(rng, (2, 8, 64)), offsets)


def fused_moe(rng, tokens):
    matrices = random(rng, (4, 32, 64)), random(rng, (4, 64, 16))
    routing = random(rng, (tokens, 2), "float32"), _indices(rng, tokens, 4)
    return Example(rk.fused_moe, random(rng, (tokens, 64)), *matrices, *routing)


EXAMPLES = [
    router_logits,
    moe_route,
    moe_route_of_picks,
    moe_sort,
    moe_combine,
    grouped_linear,
    fused_moe,
]


def _halves(*shape):
    return rk.Spec(shape, "bfloat16")


def _fp8(experts, rows, depth):
    scales = rk.Spec((experts, rows // 128, depth // 128), "float32")
    return rk.Quantized(rk.Spec((experts, rows, depth), "uint8"), scales, rk.FP8_BLOCK)


def _int4_layer(x, gate_up, down, *routing):
    matrices = (rk.prepare_weight(rk.quantize(each, rk.INT4_GROUP)) for each in (gate_up, down))
    return rk.fused_moe(x, *matrices, *routing)


def _layer(tokens, matrices, experts, hidden, inner, function=rk.fused_moe, **options):
    gate_up, down = matrices(experts, 2 * inner, hidden), matrices(experts, hidden, inner)
    routing = rk.Spec((tokens, 8), "float32"), rk.Spec((tokens, 8), "int32")
    return Example(function, _halves(tokens, hidden), gate_up, down, *routing, **options)


def _act_order_layer(x, qweight, scales, g_idx, *routing, **options):
    gate_up, down = (
        rk.import_weight(*tensors, source="gptq", g_idx=groups, group_size=128)
        for *tensors, groups in zip(qweight, scales, g_idx, strict=True)
    )
    return rk.fused_moe(x, gate_up, down, *routing, **options)


def _float16_layer(tokens):
    """16 of Qwen3-30B-A3B's experts, as GPTQ leaves them."""
    shapes = (2048, 1536), (768, 2048)
    return Example(
        _act_order_layer,
        rk.Spec((tokens, 2048), "float16"),
        [rk.Spec((16, depth // 8, features), "int32") for depth, features in shapes],
        [rk.Spec((16, depth // 128, features), "float16") for depth, features in shapes],
        [rk.Spec((16, depth), "int32") for depth, _ in shapes],
        None,
        rk.Spec((tokens, 8), "int32"),
        expert_map=rk.Spec((128,), "int32"),
    )


FULL_SIZE = [
    _float16_layer(1024),
    Example(rk.router_logits, _halves(64, 4096), rk.Spec((512, 4096), "float32")),
    _layer(64, _fp8, 256, 7168, 256, input_quant=rk.FP8_TENSOR),
    Example(rk.moe_route, _halves(64, 1024), top_k=8, num_groups=8, top_groups=4),
    Example(
        rk.grouped_linear, _halves(8192, 4096), _halves(8, 28672, 4096), rk.Spec((9,), "int32")
    ),
    _layer(1, _halves, 128, 2048, 768),
    _layer(4096, _halves, 128, 2048, 768),
    _layer(1024, _halves, 128, 2048, 768, _int4_layer),
    _layer(4096, _fp8, 256, 7168, 256, input_quant=rk.FP8_GROUP),
]
