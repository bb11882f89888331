"""One call on stacked adapters, against peft's mixed batch in float32."""

import pytest
import torch

import rtkernels as rk
from tests.support import assert_close, device, host, rounding_error

peft = pytest.importorskip("peft")

DEPTH, WIDTHS, RANKS = 64, dict(q=96, k=32, v=32), dict(small=4, large=16)


class Projections(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, width in WIDTHS.items():
            self.add_module(name, torch.nn.Linear(DEPTH, width, bias=False))

    def forward(self, x):
        return torch.cat([projection(x) for projection in self.children()], -1)


def stacked(layers):
    a = torch.zeros(len(RANKS), len(layers), max(RANKS.values()), DEPTH)
    b = torch.zeros(len(RANKS), sum(WIDTHS.values()), max(RANKS.values()))
    for i, (name, rank) in enumerate(RANKS.items()):
        a[i, :, :rank] = torch.stack([layer.lora_A[name].weight for layer in layers])
        b[i, :, :rank] = torch.cat([layer.lora_B[name].weight for layer in layers])
    return a.flatten(1, 2), b


@torch.no_grad()
def test_a_mixed_batch_on_a_quantized_fused_projection():
    torch.manual_seed(0)
    base = Projections()
    matrix = torch.cat([projection.weight for projection in base.children()])
    weight = rk.quantize(device(matrix.numpy(), "float16"), rk.Format("int4", (1, 32)))
    exact = torch.from_numpy(host(rk.dequantize(weight, dtype="float32")))
    for projection, rows in zip(base.children(), exact.split([*WIDTHS.values()]), strict=True):
        projection.weight.copy_(rows)
    options = dict(target_modules=[*WIDTHS], lora_alpha=24, init_lora_weights=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANKS["small"], **options), "small")
    model.add_adapter("large", peft.LoraConfig(r=RANKS["large"], **options))
    ids, x = [1, -1, 0, 1, 0], torch.randn(5, DEPTH).half()
    names = [[*RANKS, "__base__"][i] for i in ids]
    expected = model.eval()(x.float(), adapter_names=names).numpy()

    a, b = (device(each.numpy(), "float16") for each in stacked(list(base.children())))
    scales, ranks = device([*base.q.scaling.values()], "float32"), device([*RANKS.values()])
    rows, parts = device(x.numpy()), tuple(WIDTHS.values())
    y = rk.add_lora(
        rk.linear(rows, weight), rows, a, b, device(ids), scales=scales, ranks=ranks, parts=parts
    )
    assert_close(y, expected, atol=8 * rounding_error("float16") * expected.std(1, keepdims=True))
