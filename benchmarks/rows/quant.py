import torch

import rtkernels as rk
from benchmarks.harness import Case, Row, randn

GROUP, LARGEST_CODE = 128, 448


def quantize_fp8_group(tokens: int = 16384, width: int = 7168) -> Case:
    def ours(x: torch.Tensor) -> object:
        q = rk.quantize(x, rk.FP8_GROUP)
        return q.values, q.scales

    def reference(x: torch.Tensor) -> object:
        groups = x.float().unflatten(-1, (-1, GROUP))
        scales = (groups.abs().amax(-1, keepdim=True).double() / LARGEST_CODE).float()
        return (groups / scales).to(torch.float8_e4m3fn), scales

    return Case(
        make_inputs=lambda: (randn(tokens, width),),
        ours=ours,
        baselines=[],
        reference=reference,
        read_bytes=2 * tokens * width,
        written_bytes=tokens * (width + 4 * width // GROUP),
        tolerance=0.0,
    )


ROWS = [Row("quantize/fp8-group", 0.92, quantize_fp8_group)]
