"""Writes checkpoints.npz: small random weights, packed by each format's own tool.

The tests read only that file. To make it again:

    pip install --no-deps --target TOOLS autoawq==0.2.9 auto-gptq==0.7.1 \\
        compressed-tensors==0.21.0 deepcompressor-toolkit==0.1.0
    python tests/data/pack_checkpoints.py TOOLS
"""

import importlib
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch

FEATURES, COLUMNS, GROUP = 64, 96, 32
IN_ORDER = torch.arange(COLUMNS) // GROUP


def tool(name):
    """One module of a tool, without its packages' imports of all that is not installed."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(
            ".".join(parts[:depth]), types.ModuleType(parts[depth - 1])
        )
        package.__path__ = [str(Path(sys.argv[1], *parts[:depth]))]
    return importlib.import_module(name)


def random_weight(bits, g_idx=IN_ORDER, least_zero=0):
    """A weight that float16 holds exactly, with its `[features, groups]` scales and zeros."""
    grid = FEATURES, int(g_idx.max()) + 1
    scales, zeros = torch.randint(1, 8, grid) / 64, torch.randint(least_zero, 2**bits, grid)
    codes = torch.randint(2**bits, (FEATURES, COLUMNS))
    return (codes - zeros[:, g_idx]) * scales[:, g_idx], scales, zeros


def as_layer(weight):
    layer = torch.nn.Linear(COLUMNS, FEATURES, bias=False, dtype=torch.float16)
    layer.weight.data.copy_(weight)
    return layer


def awq():
    sys.modules["awq.utils.utils"] = mock.Mock(get_best_device=lambda: "cpu")
    weight, scales, zeros = random_weight(4)
    layer = tool("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
        as_layer(weight), 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T
    )
    return dict(weight=weight, qweight=layer.qweight, scales=layer.scales, zeros=layer.qzeros)


def gptq(bits, act_order=False):
    """AutoGPTQ cannot pack a zero point of 0."""
    g_idx = IN_ORDER[torch.randperm(COLUMNS)] if act_order else IN_ORDER
    weight, scales, zeros = random_weight(bits, g_idx, least_zero=1)
    importlib.import_module("transformers.pytorch_utils")
    module = tool("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layer = module.QuantLinear(bits, GROUP, COLUMNS, FEATURES, bias=False)
    layer.pack(as_layer(weight), scales, zeros, g_idx.int())
    tensors = dict(weight=weight, qweight=layer.qweight, scales=layer.scales, zeros=layer.qzeros)
    return tensors | ({"g_idx": layer.g_idx} if act_order else {})


def compressed_tensors(bits):
    pack = tool("compressed_tensors.compressors.pack_quantized.helpers").pack_to_int32
    weight, scales, zeros = random_weight(bits)
    zeros = zeros - 2 ** (bits - 1)
    codes = weight / scales[:, IN_ORDER] + zeros[:, IN_ORDER]
    qweight, zeros = pack(codes.to(torch.int8), bits), pack(zeros.to(torch.int8), bits, 0)
    return dict(weight=weight, qweight=qweight, scales=scales, zeros=zeros)


def qserve(has_groups):
    convert = tool("deepcompressor.backend.qserve.utils").convert_to_qserve_w4x8y16_linear_weight
    weight, scales, zeros = random_weight(4, IN_ORDER * has_groups)
    group_scales = None
    if has_groups:
        factors = 2.0 ** torch.randint(-3, 3, (FEATURES, 1))
        weight, scales, group_scales = weight * factors, factors / 64, scales * 64
    packed = convert(weight.half(), scales, zeros, group_scales, zero_pre_scaled=True)
    if has_groups:
        # This release puts each 32 features' groups in the order (2, 8, 2). QServe's own packer,
        # and the kernels of QServe and SGLang, have (8, 2, 2).
        packed = (
            *packed[:2],
            *(t.view(-1, 2, 8, 2).transpose(1, 2).reshape(t.shape) for t in packed[2:]),
        )
    tensors = zip(("qweight", "scales", "zeros", "group_scales"), packed, strict=True)
    return {"weight": weight} | {name: tensor for name, tensor in tensors if tensor is not None}


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {
        "awq 4": awq(),
        **{f"gptq {bits}": gptq(bits) for bits in (2, 3, 4, 8)},
        **{f"gptq {bits} act-order": gptq(bits, act_order=True) for bits in (4, 8)},
        **{f"compressed-tensors {bits}": compressed_tensors(bits) for bits in (4, 6, 8)},
        "qserve 4": qserve(has_groups=False),
        "qserve 4 groups": qserve(has_groups=True),
    }
    arrays = {
        f"{case}:{name}": (tensor.half() if name == "weight" else tensor).contiguous().numpy()
        for case, tensors in cases.items()
        for name, tensor in tensors.items()
    }
    np.savez_compressed(Path(__file__).with_name("checkpoints.npz"), **arrays)
