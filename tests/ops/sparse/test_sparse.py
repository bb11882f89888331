import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import Batch, offsets
from tests.support import Padded, assert_same_bits, assign, device, fetch, host, huge, normal


def seen_keys(block_mask, row_starts, column_starts, causal):
    """The mask for each query and key."""
    seen = block_mask.repeat(np.diff(row_starts), 0).repeat(np.diff(column_starts), 1)
    if causal:
        first_queries = row_starts[:-1].repeat(np.diff(row_starts))[:, None]
        seen |= np.arange(seen.shape[1]) >= first_queries + seen.shape[1] - seen.shape[0]
    return seen


def check(batch, block_mask, starts, causal=False, **options):
    """`starts` has each pattern's offsets. Keys that no query sees are NaN for the op."""
    masks = block_mask.reshape(-1, *block_mask.shape[-2:])
    seen = np.stack([seen_keys(m, *own, causal) for m, own in zip(masks, starts, strict=True)])
    q, k, v = (x.values[0] for x in (batch.q, batch.k, batch.v))
    used = seen.any(1).T[..., None]
    arrays = dict(q=q, k=np.where(used, k, np.nan), v=np.where(used, v, np.nan))
    arguments = {name: device(array, batch.dtype) for name, array in arrays.items()}
    seen = seen.repeat(q.shape[1] // len(seen), 0)
    return batch.check(
        dict(arguments, block_mask=device(block_mask)),
        function=rk.sparse_attention,
        modify=lambda request, scores, *_: np.where(seen, scores, -np.inf),
        causal=causal,
        **options,
    )


def check_fixed(rng, batch, block_size, patterns=(), **options):
    lengths = batch.query_counts[0], batch.key_counts[0]
    starts = [np.r_[0:n:size, n] for n, size in zip(lengths, block_size, strict=True)]
    block_mask = rng.random((*patterns, len(starts[0]) - 1, len(starts[1]) - 1)) < 0.4
    block_mask[..., 1, :] = False
    check(batch, block_mask, [starts] * (*patterns, 1)[0], block_size=block_size, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("lengths", "block_size"),
    [((150, 214), (64, 32)), ((100, 290), (40, 1)), ((130, 70), (48, 20)), ((134, 70), (64, 64))],
)
def test_fixed_blocks(rng, lengths, block_size, causal):
    check_fixed(rng, Batch(rng, [lengths]), block_size, causal=causal)


def test_a_pattern_for_each_head_with_options(rng):
    batch = Batch(rng, [(90, 150)], dims=(64, 32), dtype="float16")
    check_fixed(rng, batch, (32, 16), (2,), softcap=3.0, scale=0.2, sinks=normal(rng, 4, "float32"))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_long_sequence(rng, causal):
    check_fixed(rng, Batch(rng, [(1400, 1400)], dims=(128, 128)), (128, 128), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("patterns", "dtype"), [((), "int32"), ((2,), "int64")])
def test_variable_blocks(rng, patterns, dtype, causal):
    sizes = [70, 0, 1, 29, 50], [3, 0, 90, 17, 1, 64, 25]
    starts = [[offsets(rng.permutation(x)) for x in sizes] for _ in range((*patterns, 1)[0])]
    given = [np.reshape(axis, (*patterns, -1)) for axis in zip(*starts, strict=True)]
    block_offsets = tuple(device(axis, dtype) for axis in given)
    block_mask = rng.random((*patterns, 5, 7)) < 0.5
    check(Batch(rng, [(150, 200)]), block_mask, starts, causal, block_offsets=block_offsets)


def _call(rng, queries=128, keys=128):
    return dict(
        q=normal(rng, (queries, 4, 64), "bfloat16"),
        k=normal(rng, (keys, 2, 64), "bfloat16"),
        v=normal(rng, (keys, 2, 64), "bfloat16"),
        block_mask=device(np.tri(queries // 64, keys // 32, 1, bool)),
        block_size=(64, 32),
    )


def test_a_row_does_not_depend_on_the_others(rng):
    call = _call(rng) | dict(batch_invariant=True)
    alone = dict(q=call["q"][64:], block_mask=call["block_mask"][1:])
    assert_same_bits(rk.sparse_attention(**call | alone), rk.sparse_attention(**call)[64:])


def test_far_keys(rng):
    call = _call(rng)
    with huge((128, 2**19, 64), "bfloat16") as whole:
        far = assign(whole[:, :2], host(call["k"]))
        assert_same_bits(rk.sparse_attention(**call | dict(k=far)), rk.sparse_attention(**call))


def test_wild_offsets_stay_inside_the_arrays(rng):
    wild = device([-5, 60, 2**31 - 1], "int32"), device([90, -7, 2**30, 3, 2**31 - 1], "int32")
    out = Padded((128, 4, 64), "bfloat16")
    rk.sparse_attention(**_call(rng) | dict(block_size=None), block_offsets=wild, out=out.array)
    out.assert_padding_untouched()
    assert np.isfinite(host(out.array)).all()


def test_empty(rng):
    assert rk.sparse_attention(**_call(rng, queries=0)).shape == (0, 4, 64)
    out, lse = rk.sparse_attention(**_call(rng, keys=0), return_lse=True)
    assert not host(out).any()
    assert (fetch(lse) == -np.inf).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(block_size=None), "exactly one of"),
        (dict(block_size=(0, 32)), "block_size is"),
        (dict(block_size=(64, 64)), r"block_mask has shape .*\[2, 2\]"),
        (dict(block_mask=np.ones((3, 2, 4), bool)), "block_mask has shape"),
        (dict(block_mask=np.ones((2, 4), np.int32)), "block_mask has dtype"),
    ],
)
def test_wrong_arguments(rng, change, message):
    change = {name: device(x) if hasattr(x, "shape") else x for name, x in change.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        rk.sparse_attention(**_call(rng) | change)
