"""An index outside its array reads nobody's data, and padding never stays uninitialised."""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import Batch, on_every_kernel, spoil_pages
from tests.support import assert_same_bits, assign, device, fetch, host, normal, poisoned, xp


@on_every_kernel
@pytest.mark.parametrize(
    ("page_size", "quant", "index_dtype"),
    [(16, None, "int32"), (1, None, "int64"), (16, ("int8", "token"), "int32")],
)
def test_keys_of_bad_pages_are_not_seen(rng, lengths, page_size, quant, index_dtype):
    batch = Batch(rng, lengths, quant=quant)
    arguments = batch.paged(page_size, index_dtype=index_dtype)
    batch.check(arguments, modify=spoil_pages(rng, arguments))


@on_every_kernel
@pytest.mark.parametrize("layer", [-1, 3, 2**32 + 1])
def test_a_layer_that_does_not_exist_has_no_keys(rng, lengths, layer):
    arguments = Batch(rng, lengths).paged(layer=1) | dict(layer=device(layer, "int64"))
    out, lse = rk.paged_attention(**arguments, return_lse=True)
    assert (host(out) == 0).all()
    assert np.isneginf(host(lse)).all()


@on_every_kernel
@pytest.mark.parametrize("name", ["page_indptr", "cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("wild", [-1, 10**6, 2**32])
def test_a_request_with_a_bad_offset_is_empty(rng, lengths, name, wild):
    batch = Batch(rng, lengths)
    function = rk.paged_attention if name == "page_indptr" else rk.attention
    arguments = batch.paged(csr=True) if name == "page_indptr" else batch.ragged()
    expected = batch.expected(causal=True)[0]
    expected[sum(batch.query_counts[:-2]) :] = 0
    offsets = host(arguments[name]).astype("int64")
    offsets[-2] = wild
    out = function(**arguments | {name: device(offsets)}, causal=True)
    np.testing.assert_allclose(host(out), expected, atol=0.03)


@on_every_kernel
def test_padding_is_cleared_unless_it_is_the_callers(rng, lengths):
    batch = Batch(rng, lengths)
    arguments = batch.paged()
    expected = rk.paged_attention(**arguments, max_seqlen_q=lengths[0][0])
    own = slice(3, 3 + len(expected))
    q = poisoned((len(expected) + 10, 4, 64), "bfloat16")
    assign(q[own], fetch(arguments["q"]))
    arguments.update(q=q, cu_seqlens_q=arguments["cu_seqlens_q"] + 3, max_seqlen_q=lengths[0][0])
    for given in None, poisoned(q.shape, q.dtype):
        out, lse = map(host, rk.paged_attention(**arguments, return_lse=True, out=given))
        np.testing.assert_allclose(out[own], host(expected), atol=0.02)
        np.testing.assert_array_equal(np.delete(out, own, 0), 0 if given is None else np.nan)
        np.testing.assert_array_equal(np.delete(lse, own, 0), -np.inf)


def test_padding_of_many_requests_and_of_none(rng):
    q = normal(rng, (90, 4, 64), "bfloat16")
    keys = q[:, :2]
    for starts in np.r_[0:70, 69, 69], np.array([5]):
        lists = dict(cu_seqlens_q=device(starts), cu_seqlens_k=device(starts))
        expected = np.zeros(q.shape)
        expected[starts[0] : starts[-1]] = host(keys).repeat(2, 1)[starts[0] : starts[-1]]
        assert_same_bits(rk.attention(q, keys, keys, **lists), device(expected, q.dtype))


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.setenv("RTKERNELS_CHECK", "1")


@pytest.mark.usefixtures("checking")
@pytest.mark.parametrize("csr", [False, True])
def test_check_mode_looks_at_just_the_entries_in_use(rng, csr):
    arguments = Batch(rng, [(1, 40), (0, 9), (2, 70)]).paged(csr=csr)
    table = arguments["block_table"]
    idle, first, last = (3, 4, 8) if csr else ((1, 0), (2, 0), (2, 4))
    table[idle] = table[first] = -1
    rk.paged_attention(**arguments, window=(52, 0))
    with pytest.raises(ValueError, match=r"block_table\[(4|2, 0)\] is -1; expected at least 0"):
        rk.paged_attention(**arguments, window=(53, 0))
    table[first], table[last] = 1, len(arguments["k_cache"])
    with pytest.raises(ValueError, match=r"block_table\[(8|2, 4)\] is 11; expected at most 10"):
        rk.paged_attention(**arguments)


@pytest.mark.usefixtures("checking")
def test_check_mode_holds_lengths_and_offsets_to_each_other(rng):
    arguments = Batch(rng, [(1, 40), (0, 9), (2, 70)]).paged(csr=True)
    with pytest.raises(ValueError, match=r"seq_lens\[1\] is 17; expected at most 16"):
        rk.paged_attention(**arguments | dict(seq_lens=xp.asarray([40, 17, 70])))
    with pytest.raises(ValueError, match=r"cu_seqlens_q\[2\] is 1; expected at least 2"):
        rk.paged_attention(**arguments | dict(cu_seqlens_q=xp.asarray([0, 2, 1, 3])))
