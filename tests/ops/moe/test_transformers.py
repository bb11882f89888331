"""The recipes of docs/moe.md, against transformers' own blocks in float32."""

import numpy as np
import pytest
import torch
import transformers

import rtkernels as rk
from tests.support import assert_close, device, rounding_error

HIDDEN, INNER, TOKENS = 64, 32, 40
SMALL = dict(
    vocab_size=8,
    hidden_size=HIDDEN,
    intermediate_size=INNER,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
)


def upload(tensor, dtype="float16"):
    return device(tensor.detach().numpy(), dtype)


def route(x, router, logit_bias=None, **options):
    logits = rk.linear(x, upload(router.weight), bias=logit_bias, out_dtype="float32")
    return rk.moe_route(logits, top_k=router.top_k, **options)


def run_experts(block, x, routing):
    return rk.fused_moe(
        x, upload(block.experts.gate_up_proj), upload(block.experts.down_proj), *routing
    )


def mixtral(block, x):
    return run_experts(block, x, route(x, block.gate))


def qwen3_moe(block, x):
    return run_experts(block, x, route(x, block.gate, renormalize=block.gate.norm_topk_prob))


def deepseek_v3(block, x):
    router, shared = block.gate, block.shared_experts
    routing = rk.moe_route(
        rk.linear(x, upload(router.weight), out_dtype="float32"),
        top_k=router.top_k,
        scoring="sigmoid",
        bias=upload(router.e_score_correction_bias, "float32"),
        num_groups=4,
        top_groups=2,
        scale=2.5,
    )
    gate_up = upload(torch.cat([shared.gate_proj.weight, shared.up_proj.weight]))
    inner_rows = rk.linear(x, gate_up, activation="silu", gated=True)
    return run_experts(block, x, routing) + rk.linear(inner_rows, upload(shared.down_proj.weight))


def gpt_oss(block, x):
    """Its matrices are transposed, and its gates and ups take turns."""
    experts, halves = block.experts, [*range(0, 2 * INNER, 2), *range(1, 2 * INNER, 2)]
    return rk.fused_moe(
        x,
        upload(experts.gate_up_proj.mT[:, halves]),
        upload(experts.down_proj.mT),
        *route(x, block.router, upload(block.router.bias)),
        activation="clamped_swiglu",
        gate_up_bias=upload(experts.gate_up_proj_bias[:, halves]),
        down_bias=upload(experts.down_proj_bias),
    )


def deepseek_v4(block, x):
    """Its shared expert runs as one more routed one."""
    router, experts, shared = block.gate, block.experts, block.shared_experts
    bias = upload(router.e_score_correction_bias, "float32")
    routing = route(x, router, scoring="sqrt_softplus", scale=1.5, shared_experts=1, bias=bias)
    gate_up = torch.cat([shared.gate_proj.weight, shared.up_proj.weight])
    return rk.fused_moe(
        x,
        upload(torch.cat([experts.gate_up_proj, gate_up[None]])),
        upload(torch.cat([experts.down_proj, shared.down_proj.weight[None]])),
        *routing,
        gate_limit=experts.limit,
    )


def nemotron_h(block, x):
    router, experts, shared = block.gate, block.experts, block.shared_experts
    logits = rk.router_logits(x, upload(router.weight, "float32"))
    bias = upload(router.e_score_correction_bias, "float32")
    routing = rk.moe_route(logits, top_k=router.top_k, scoring="sigmoid", bias=bias)
    inner_rows = rk.linear(x, upload(shared.up_proj.weight), activation="relu2")
    return rk.fused_moe(
        *(x, upload(experts.up_proj), upload(experts.down_proj), *routing),
        activation="relu2",
        gated=False,
        residual=rk.linear(inner_rows, upload(shared.down_proj.weight)),
    )


SPARSE = dict(moe_intermediate_size=INNER, num_experts_per_tok=4)
DEEPSEEK = dict(n_routed_experts=16, n_group=4, topk_group=2, first_k_dense_replace=0)


@pytest.mark.parametrize(
    ("ours", "options"),
    [
        (mixtral, dict(num_local_experts=8)),
        (qwen3_moe, dict(SPARSE, num_experts=16, norm_topk_prob=True)),
        (qwen3_moe, dict(SPARSE, num_experts=16, norm_topk_prob=False)),
        (deepseek_v3, SPARSE | DEEPSEEK),
        (gpt_oss, dict(num_local_experts=8)),
        (deepseek_v4, dict(SPARSE, n_routed_experts=8, swiglu_limit=1.0, mlp_layer_types=["moe"])),
        (nemotron_h, dict(SPARSE, n_routed_experts=8, layers_block_type=["moe"])),
    ],
)
@torch.no_grad()
def test_block_agrees(ours, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(ours.__name__, **SMALL, **options)
    model = transformers.AutoModel.from_config(config, experts_implementation="eager")
    block = getattr(model.layers[0], "mixer" if ours is nemotron_h else "mlp")
    for name, tensor in block.state_dict().items():
        reaches_clamp = "gate_up" in name
        tensor.copy_((torch.randn_like(tensor) * (0.5 if reaches_clamp else 0.1)).half())
    x = torch.randn(1, TOKENS, HIDDEN).half().float()
    expected = block(x)[0].reshape(TOKENS, HIDDEN).numpy()
    typical = np.sqrt(np.square(expected).mean(-1, keepdims=True))
    assert_close(ours(block, upload(x[0])), expected, atol=5 * rounding_error("float16") * typical)
