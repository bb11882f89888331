import pathlib
import re

import pytest
import torch

from rtkernels.compat import xllm

X = torch.zeros(2, 2, 2, 2)
GROUPS = dict(a=X, b=X[0], token_count=X)


def test_each_function_is_called_by_a_test():
    tests = "".join(path.read_text() for path in pathlib.Path(__file__).parent.glob("*.py"))
    assert set(re.findall(r"xllm\.(\w+)\(", tests)) == set(xllm.__all__)
    assert len(xllm.__all__) == 50


@pytest.mark.parametrize(
    ("name", "fields", "refused"),
    [
        ("apply_rotary", dict(q=X, dynamic_ntk=True), "dynamic_ntk"),
        (
            "reshape_paged_cache",
            dict(key=X[0], k_cache=X, slot_mapping=X),
            "as many tokens as heads",
        ),
        ("scaled_quantize", dict(x=X, smooth=X, zero=X), "zero"),
        ("scaled_quantize", dict(x=X, smooth=X, act_mode="swish", active_coef=2), "active_coef"),
        ("scaled_matmul", dict(a=X, b=X, b_scale=X, output_dtype=None, a_calib=X), "a_calib"),
        ("group_gemm", dict(GROUPS, quant_flag=[8, 4]), "4 bits"),
        ("group_gemm", dict(GROUPS, act_type=1), "act_type"),
        ("group_gemm", dict(GROUPS, group_type=2), "runs of rows"),
        ("group_gemm", dict(GROUPS, x_list=[X, X]), "several tensors"),
        ("moe_combine_result", dict(input=X, gather_ids=X, padded_mode=True), "padded_mode"),
        ("moe_init_routing_v2", dict(x=X, expert_idx=X, expert_num=2, scale=X), "scale"),
        ("fused_gdn_gating", dict(A_log=X, a=X, b=X, dt_bias=X, threshold=1), "threshold"),
    ],
)
def test_refusals(name, fields, refused):
    with pytest.raises(ValueError, match=f"xllm.{name} does not take .*{refused}"):
        getattr(xllm, name)(**fields)
