import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

import rtkernels as rk
from rtkernels.compat import xllm
from tests.compat.support import DEVICE, assert_close, host, ints, normal, tensor
from tests.compat.xllm.support import assert_int8_rows, codes, scales

WIDTH = 64
IDS = [[2, 0], [3, 2], [1, 2]]
TOKENS, ROWS = [0, 2, 0, 1, 2, 1], [2, 0, 5, 3, 1, 4]  # of IDS, sorted by expert


@pytest.mark.parametrize(
    ("scoring", "fields"),
    [
        ("softmax", {"finished"}),
        ("softmax", {"mask", "over_all"}),
        ("softmax", {"groups", "bias"}),
        ("sigmoid", {"groups"}),
        ("sigmoid", {"groups", "bias"}),
        ("sigmoid", {"mask"}),
        ("sigmoid", {"groups", "over_all"}),
    ],
)
def test_routing(rng, scoring, fields):
    x, bias = normal(rng, 4, 3, 16, dtype=torch.float32), scales(rng, 16, around=0.1)
    mask, finished = tensor(rng.random((1, 3, 16)) < 0.7, x.dtype), tensor(rng.random((4, 3)) < 0.3)
    choices = dict(
        finished=dict(finished=finished),
        mask=dict(mask=mask),
        over_all=dict(normed_by=f"{scoring}_logit"),
        groups=dict(num_expert_group=4, topk_group=2),
        bias=dict(e_score_correction_bias=bias),
    )
    options = {key: value for name in fields for key, value in choices[name].items()}
    weights, ids = xllm.moe_active_topk(
        input=x, topk=3, normalize=True, scoring_func=scoring, route_scale=2.5, **options
    )
    scores = softmax(host(x), -1) if scoring == "softmax" else expit(host(x))
    scores = scores * (host(mask) if "mask" in fields else 1)
    ranked = scores + host(bias) * ("bias" in fields)
    if "groups" in fields:
        counted = 2 if scoring == "sigmoid" and "bias" in fields else 1
        of_groups = np.sort(ranked.reshape(4, 3, 4, 4))[..., -counted:].sum(-1)
        ranked = np.where((of_groups >= np.sort(of_groups)[..., -2:-1]).repeat(4, -1), ranked, -1)
    best = np.argsort(-ranked)[..., :3]
    picked = np.take_along_axis(scores, best, -1)
    total = (scores if "over_all" in fields else picked).sum(-1, keepdims=True)
    assert_close(weights, 2.5 * picked / total, rtol=1e-5)
    if "finished" in fields:
        best[host(finished)] = 16
    assert ids.tolist() == best.tolist()


@pytest.mark.parametrize(("first", "count"), [(0, 4), (1, 2)])
def test_a_layer_of_some_experts(rng, first, count):
    x, residual = normal(rng, 2, 3, WIDTH)
    matrices, weights = normal(rng, 4, WIDTH, WIDTH), scales(rng, 3, 2, around=1)
    order = xllm.moe_gen_idx(expert_id=ints(IDS), expert_num=4)
    assert [x.tolist() for x in order] == [TOKENS, ROWS, [1, 1, 3, 1], [0, 1, 2, 5, 6]]
    tokens, rows, counts, starts = order
    here, own = (
        dict(cusum_token_count=starts, start_expert_id=first, expert_size=count),
        slice(first, first + count),
    )
    a = xllm.moe_expand_input(input=x, gather_index=tokens, **here)
    y = torch.full_like(a, torch.nan)
    xllm.group_gemm(a=a, b=matrices[own], token_count=counts[own], output=y, trans_b=True)
    y = xllm.moe_combine_result(
        input=y, reduce_weight=weights, gather_ids=rows, residual=residual, **here
    )
    factors = host(weights) * np.isin(IDS, range(4)[own])
    expected = np.einsum("tk,tkoi,ti->to", factors, host(matrices)[IDS], host(x))
    assert_close(y, expected + host(residual), atol=0.15)


def test_the_same_layer_in_the_fields_of_the_npu(rng):
    x, matrices, bias = normal(rng, 3, WIDTH), normal(rng, 2, WIDTH, 32), normal(rng, 2, 32)
    weights = scales(rng, 3, 2, around=1)
    fields = dict(x=x, expert_idx=ints(IDS), expert_num=4, active_expert_range=[1, 3])
    a, rows, ends, _ = xllm.moe_init_routing_v2(**fields, active_num=5)
    assert (len(a), rows.tolist(), ends.tolist()) == (5, [1, -1, -1, 2, 0, 3], [1, 4])
    lists = dict(x_list=[a], weight_list=[matrices], bias_list=[bias])
    y = xllm.group_gemm(**lists, group_list=ends, group_list_type=0)
    experts = [0, 1, 1, 1]
    expected = np.einsum("ti,tio->to", host(x)[TOKENS[1:5]], host(matrices)[experts])
    assert_close(y[:4], expected + host(bias)[experts], atol=1e-4)
    combined = xllm.moe_combine_result(input=y, probes=weights, gather_ids=rows)
    rows = host(rows).reshape(3, 2)
    assert_close(combined, np.einsum("tk,tko->to", host(weights) * (rows >= 0), host(y)[rows]))
    a, _, counts, steps = xllm.moe_init_routing_v2(**fields, quant_mode=1, expert_tokens_num_type=1)
    assert counts.tolist() == [1, 3]
    assert counts.dtype == torch.int64
    assert_int8_rows(a[:4], steps[:4], host(x)[TOKENS[1:5]])


@pytest.mark.parametrize("groups", [0, 2])
def test_int8_experts(rng, groups):
    a, b, of_a = codes(rng, 3, 256), codes(rng, 2, 32, 256), scales(rng, 3)
    of_b = scales(rng, groups, 2, 32) if groups else scales(rng, 2, 32)
    y = xllm.group_gemm(
        **dict(a=a, b=b, a_scale=of_a, b_scale=of_b, token_count=ints([1, 2]), trans_b=True),
        **dict(output=normal(rng, 3, 32), a_quant_bit=8, quant_flag=[8] * 4 if groups else None),
    )
    factors = host(of_b).transpose(1, 2, 0).repeat(128, 2) if groups else host(of_b)[..., None]
    expected = np.einsum("t,ti,toi->to", host(of_a), host(a), (host(b) * factors)[[0, 1, 1]])
    assert_close(y, expected, atol=1e-4)


def test_layouts_and_indices_of_an_exchange(rng):
    counts = ints([[1, 0, 2], [2, 1, 1]])
    layout = xllm.moe_all2all_gen_send_layout(token_count=counts.flatten(), nrank=2)
    assert layout.tolist() == [[0, 3], [3, 4]]
    by_expert, by_rank, of_experts, total, starts = xllm.moe_all2all_gen_gather_index(
        token_num=counts, pad_num=5, return_cusum_token_count=True
    )
    assert by_expert[:7].tolist() == [0, 5, 6, 7, 1, 2, 8]
    assert by_rank[:7].tolist() == [0, 4, 5, 1, 2, 3, 6]
    assert (of_experts.tolist(), total.tolist(), starts.tolist()) == ([3, 1, 3], [7], [0, 3, 4, 7])
    x, head, tail = codes(rng, 10, 36), codes(rng, 10, 32), codes(rng, 10, 4)
    xllm.gather_split(
        input=x, gather_index=by_expert, valid_token_num=total, output_head=head, output_tail=tail
    )
    assert torch.cat([head, tail], 1)[:7].equal(x[by_expert[:7]])


def exchange_rows(gather):
    """Each row comes back times its expert's number. NCCL's part is to bring the ranks together."""
    rank, most, size = gather.rank, 6, 2 * WIDTH

    def from_id(identifier, **where):
        assert (identifier, where) == (bytes([7]) * 128, dict(rank=rank, size=2))
        return rk.comm.Communicator(gather.branch("ranks"), engine="peer")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rk.comm, "unique_id", lambda: bytes([7 + rank]) * 128)
        patch.setattr(rk.comm.Communicator, "from_id", from_id)
        handle, info, *buffers = xllm.moe_all2all_create(
            **dict(dispatch_token_byte=size, combine_token_byte=size, max_expert_num=4),
            **dict(max_token_num=most, rank=rank, nrank=2, device=DEVICE),
        )
        infos = torch.tensor([list(x) for x in gather(bytes(info.tolist()))], dtype=info.dtype)
        xllm.moe_all2all_init(handle=handle.item(), all_exchange_info=infos)
    send, arrived, results, back = (x.view(torch.bfloat16).view(-1, WIDTH) for x in buffers)
    counts = ints([[1, 2, 0, 3], [0, 1, 2, 1]][rank])
    rows = int(counts.sum())
    send[:rows] = normal(np.random.default_rng(rank), rows, WIDTH)
    step = dict(handle=handle.item(), token_byte=size, token_num=rows)
    origins, received = ints(np.zeros((2, 2))), ints([0] * 4)
    xllm.moe_all2all_dispatch(
        send_layout=xllm.moe_all2all_gen_send_layout(token_count=counts, nrank=2),
        **dict(send_token_num=counts, recv_layout=origins, recv_token_num=received, **step),
    )
    by_expert, by_rank, own, total = xllm.moe_all2all_gen_gather_index(
        token_num=received.view(2, 2), pad_num=most
    )
    x = torch.empty_like(arrived)
    xllm.gather_split(input=arrived, gather_index=by_expert, valid_token_num=total, output_head=x)
    x[: int(total)] *= ints([2 * rank + 1, 2 * rank + 2]).repeat_interleave(own)[:, None]
    xllm.gather_split(input=x, gather_index=by_rank, valid_token_num=total, output_head=results)
    layout = xllm.moe_all2all_gen_send_layout(token_count=received, nrank=2)
    xllm.moe_all2all_combine(send_src_layout=layout, send_dst_layout=origins, **step)
    xllm.moe_all2all_destroy(handle=step["handle"])
    with pytest.raises(ValueError, match="expected one that has not been destroyed"):
        xllm.moe_all2all_destroy(handle=step["handle"])
    return back[:rows].equal(send[:rows] * ints([1, 2, 3, 4]).repeat_interleave(counts)[:, None])


def test_rows_go_to_their_experts_and_back(ranks):
    assert ranks.run(2, exchange_rows) == [True, True]
