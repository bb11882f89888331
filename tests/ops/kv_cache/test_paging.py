import numpy as np
import pytest

import rtkernels as rk
from tests.reference import paging as reference
from tests.support import Padded, assign, device, fetch

INDICES = ["int32", "int64"]


def starts_of(lengths, dtype="int32"):
    return device(np.cumsum([0, *lengths]), dtype)


@pytest.mark.parametrize("dtype", INDICES)
@pytest.mark.parametrize("batch", [0, 1, 2, 77])
def test_positions_of_ragged_tokens_with_padding(rng, batch, dtype):
    new_tokens = rng.choice([0, 0, 1, 3, 40], batch)
    seq_lens = rng.choice([0, 2, 40, 131_072], batch)
    count = int(new_tokens.sum()) + 5
    results = rk.token_positions(
        device(seq_lens, dtype), cu_seqlens_q=starts_of(new_tokens, dtype), num_tokens=count
    )
    expected = reference.token_positions(seq_lens, new_tokens, count)
    np.testing.assert_array_equal([fetch(result) for result in results], expected)


def test_positions_of_one_token_each():
    requests, positions = rk.token_positions(device([7, 9, 0, 9, 1, 9], "int32")[::2])
    assert (fetch(requests).tolist(), fetch(positions).tolist()) == ([0, -1, 2], [6, -1, 0])


@pytest.mark.parametrize("dtype", INDICES)
@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_slots_from_either_kind_of_table(rng, page_size, dtype):
    """Requests and positions range past both ends."""
    pages = [rng.integers(-1, 50, count).tolist() for count in (3, 0, 4, 1)]
    pages[0][0] = 2**31 - 1
    requests, positions = rng.integers(-2, 6, 300), rng.integers(-2, 5 * page_size, 300)
    expected = reference.kv_slots(pages, requests, positions, page_size)
    expected = [slot if slot <= np.iinfo(dtype).max else -1 for slot in expected]
    tokens = device(requests, dtype), device(positions, dtype)

    table = assign(Padded((4, 4), dtype).array, [row + [-1] * (4 - len(row)) for row in pages])
    assert fetch(rk.kv_slots(table, *tokens, page_size=page_size)).tolist() == expected
    flat, indptr = (
        device([page for row in pages for page in row], dtype),
        starts_of(map(len, pages)),
    )
    slots = rk.kv_slots(flat, *tokens, page_size=page_size, page_indptr=indptr)
    assert fetch(slots).tolist() == expected


def test_wild_page_indptr_reads_nothing():
    table, requests = device([4, 5, 6], "int32"), device([0, 1, 2, 3])
    slots = rk.kv_slots(
        table, requests, device([0] * 4), page_size=2, page_indptr=device([-9, 1, 2, 7, 9])
    )
    assert fetch(slots).tolist() == [-1, 10, -1, -1]


def test_wild_offsets_give_no_token_to_another_request():
    starts = device([0, 2, -1, 3, 5], "int32")
    requests, positions = rk.token_positions(device([9] * 4), cu_seqlens_q=starts, num_tokens=6)
    assert fetch(requests).tolist() == [0, 0, -1, 3, 3, -1]
    assert fetch(positions).tolist() == [7, 8, -1, 7, 8, -1]


def test_seq_lens_from_pages(rng):
    seq_lens = np.append(rng.integers(0, 100, 200), [0, 1, 16, 17])
    last_page_len = device((seq_lens - 1) % 16 + 1, "int32")
    result = rk.paged_seq_lens(starts_of(-(-seq_lens // 16)), last_page_len, page_size=16)
    np.testing.assert_array_equal(fetch(result), seq_lens)


def ints(*shape):
    return device(np.zeros(shape), "int32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.token_positions(ints(2), num_tokens=2), "only one of cu_seqlens_q and"),
        (lambda: rk.token_positions(ints(2), cu_seqlens_q=ints(3)), "only one of"),
        (
            lambda: rk.token_positions(ints(2), cu_seqlens_q=ints(2), num_tokens=1),
            r"expected \[3\]",
        ),
        (lambda: rk.token_positions(ints(2), cu_seqlens_q=ints(3), num_tokens=-1), "num_tokens is"),
        (lambda: rk.kv_slots(ints(4), ints(2), ints(2), page_size=1), "block_table has shape"),
        (lambda: rk.kv_slots(ints(1, 4), ints(2), ints(3), page_size=1), "positions has shape"),
        (lambda: rk.kv_slots(ints(1, 4), ints(2), ints(2), page_size=0), "page_size is 0"),
        (lambda: rk.paged_seq_lens(ints(2), ints(2), page_size=1), "page_indptr has shape"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
