"""The example's latent attention against transformers' DeepSeek-V3 in float32."""

import numpy as np
import torch
import transformers

import rtkernels as rk
from examples import deepseek_layer as example
from tests.support import assert_close, device, poisoned, rounding_error

TOKENS, PROMPT = 70, 68


def upload(tensor):
    return device(tensor.numpy(), "float16")


def convert(theirs):
    kv_up = theirs.kv_b_proj.weight.view(example.HEADS, -1, example.LATENT_DIM)
    return example.LatentAttention(
        down=upload(torch.cat([theirs.q_a_proj.weight, theirs.kv_a_proj_with_mqa.weight])),
        q_norm=upload(theirs.q_a_layernorm.weight),
        q_up=upload(theirs.q_b_proj.weight),
        kv_norm=upload(theirs.kv_a_layernorm.weight),
        k_up=upload(kv_up[:, : example.NOPE_DIM].mT),
        v_up=upload(kv_up[:, example.NOPE_DIM :]),
        output=upload(theirs.o_proj.weight),
        inv_freq=device(rk.rope_frequencies(example.PE_DIM, theta=10000.0)),
        scale=theirs.scaling,
    )


@torch.no_grad()
def test_prefill_and_decode_agree_with_transformers():
    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(
        vocab_size=8,
        hidden_size=example.WIDTH,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=example.HEADS,
        num_key_value_heads=example.HEADS,
        q_lora_rank=example.Q_RANK,
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    theirs = model.layers[0].self_attn.requires_grad_(False)
    for weight in theirs.parameters():
        spread = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 1
        weight.copy_((torch.randn_like(weight) * spread).half())
    x = torch.randn(1, TOKENS, example.WIDTH).half().float()
    angles = model.rotary_emb(x, torch.arange(TOKENS)[None])
    expected = theirs(x, angles, torch.full((TOKENS, TOKENS), -torch.inf).triu(1))[0][0].numpy()
    error = 12 * rounding_error("float16") * np.sqrt(np.square(expected).mean(-1, keepdims=True))

    ours, cache = convert(theirs), poisoned((2, 64, 576), "float16")
    for start, end in (0, PROMPT), *((i, i + 1) for i in range(PROMPT, TOKENS)):
        positions = np.arange(start, end)
        indices = positions, (positions + 64) % 128, [[1, 0]], [end], [0, end - start]
        out = ours(upload(x[0, start:end]), cache, example.Batch(*map(device, indices)))
        assert_close(out, expected[start:end], atol=error[start:end])


def test_the_replayed_layer_equals_the_eager_one(capsys):
    example.main(steps=3)
    assert capsys.readouterr().out.count("differ by 0\n") == 3
