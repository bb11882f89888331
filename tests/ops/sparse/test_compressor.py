import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import Batch
from tests.reference import attention as reference
from tests.support import assert_close, device, host, normal, ones


def compressor_call(batch, paged, spare_tokens=2):
    """The batch's keys are the rows, and its values the gates."""
    tokens = sum(batch.query_counts) + spare_tokens
    requests, positions = rk.token_positions(
        paged["seq_lens"], cu_seqlens_q=paged["cu_seqlens_q"], num_tokens=tokens
    )
    call = {name: paged.get(name) for name in ("block_table", "page_indptr", "layer")}
    caches = dict(kv_cache=paged["k_cache"][..., 0, :], gate_cache=paged["v_cache"][..., 0, :])
    return dict(call, requests=requests, positions=positions, **caches)


@pytest.mark.parametrize(
    ("ratio", "width", "overlap", "is_gated", "dtype", "paging"),
    [
        (4, 1024, True, True, "bfloat16", dict(page_size=16)),
        (128, 256, False, True, "float32", dict(page_size=64, layer=1)),
        (3, 37, False, False, "float16", dict(page_size=7, csr=True, index_dtype="int64")),
    ],
    ids=["overlapping", "heavy", "mean"],
)
def test_mixed_batch(rng, ratio, width, overlap, is_gated, dtype, paging):
    lengths = [(1, 2 * ratio), (2 * ratio + 1,) * 2, (0, 9), (1, ratio + 1), (5, 3 * ratio + 2)]
    batch = Batch(rng, lengths, heads=(1, 1), dims=(width, width), dtype=dtype)
    batch.v.values = [gates * 16 * is_gated for gates in batch.v.values]
    call = compressor_call(batch, batch.paged(**paging))
    bias = normal(rng, (ratio, width), "float32")
    call |= dict(bias=bias) if is_gated else dict(gate_cache=None)
    entries, groups = rk.compress_kv(**call, compress_ratio=ratio, overlap=overlap)

    rows = zip(batch.k.values, batch.v.values, strict=True)
    pooled = [
        reference.compress_kv(
            kv[:, 0], gate[:, 0], host(bias) * np.float64(is_gated), overlap=overlap
        )
        for kv, gate in rows
    ]
    expected, numbers = np.zeros(entries.shape), np.full(len(entries), -1)
    tokens = zip(host(call["requests"]), host(call["positions"]), strict=True)
    for token, (request, position) in enumerate(tokens):
        if request >= 0 and (position + 1) % ratio == 0:
            numbers[token] = position // ratio
            expected[token] = pooled[request][position // ratio]
    assert (numbers >= 0).sum() >= 4
    np.testing.assert_array_equal(host(groups), numbers)
    assert_close(entries, expected, atol=2e-5)


def test_tokens_of_missing_pages_have_no_weight():
    kv = device(np.arange(1, 5).reshape(4, 1, 1), "float32")
    table = device([[0, -1, 3], [4, 2**31 - 1, -7]], "int32")
    tokens = device([0, 1, 0]), device([2, 2, 2**32 + 2])
    entries, groups = rk.compress_kv(
        kv, None, table, *tokens, compress_ratio=3, out_dtype="float16"
    )
    assert (host(entries).ravel().tolist(), host(groups).tolist()) == ([2.5, 0, 0], [0, 0, -1])
    assert entries.dtype == "float16"


def test_check_mode_reports_only_the_missing_pages_that_are_read(monkeypatch):
    monkeypatch.setenv("RTKERNELS_CHECK", "1")
    call = ones(4, 1, 1, dtype="float32"), None, device([[-1, 4, 0, 1, 2, 3, -1]], "int32")
    options = dict(compress_ratio=3, out_dtype="float16")
    rk.compress_kv(*call, device([0, 0, -1]), device([5, 6, 2]), **options)
    with pytest.raises(ValueError, match=r"block_table\[0, 0\] is -1"):
        rk.compress_kv(*call, device([0, 0, -1]), device([5, 2, 2]), **options)


def test_wrong_arguments():
    indices = dict(block_table=device([[0]]), requests=device([0]), positions=device([3]))
    call = dict(kv_cache=ones(1, 4, 8), gate_cache=None, compress_ratio=4, **indices)
    for change, message in [
        (dict(compress_ratio=0), "compress_ratio is 0"),
        (dict(kv_cache=ones(1, 4, 7), overlap=True), "rows of 7; expected an even number"),
        (dict(gate_cache=ones(1, 4, 4)), "gate_cache has shape"),
        (dict(bias=ones(2, 8)), "bias has shape"),
        (dict(positions=device([1, 2])), "positions has shape"),
        (dict(out_dtype="int8"), "out_dtype is int8"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rk.compress_kv(**call | change)
