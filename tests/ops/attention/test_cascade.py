import itertools

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import Batch, offsets
from tests.reference import attention as reference
from tests.support import (
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    host,
    huge,
    normal,
    rounding_error,
)

# Each level's groups, as (tokens, keys). The last two tokens share nothing.
THREE_LEVELS = [
    [(46, 150)],
    [(42, 37), (0, 9), (3, 0), (1, 5)],
    [(1, 20), (40, 55), (1, 0), (3, 3), (1, 1), (2, 1)],
]


class Cascade:
    """All levels' groups take their pages from one pool."""

    def __init__(
        self, rng, levels, *, page_size=16, csr=False, dims=(64, 64), quant=None, **layout
    ):
        self.levels = levels
        lengths = [(0, keys) for level in levels for _, keys in level]
        self.pool = Batch(rng, lengths, dims=dims, quant=quant)
        paged = self.pool.paged(page_size, csr=csr, **layout)
        cuts = offsets([len(level) for level in levels])
        spans = [slice(*pair) for pair in itertools.pairwise(cuts)]
        table = paged["block_table"]
        self.arguments = paged | dict(
            q=normal(rng, (sum(n for n, _ in levels[-1]), 4, dims[0]), "bfloat16"),
            block_table=[table if csr else table[span] for span in spans],
            seq_lens=[paged["seq_lens"][span] for span in spans],
            cu_seqlens_q=[device(offsets([n for n, _ in level]), "int32") for level in levels],
            page_indptr=[paged["page_indptr"][s.start : s.stop + 1] for s in spans]
            if csr
            else None,
        )

    def expected(self, causal=True, **options):
        """One softmax for each token, over all of its keys."""
        q = host(self.arguments["q"])
        seen, group = [[] for _ in q], 0
        for level in self.levels:
            for (tokens, keys), first in zip(level, offsets([n for n, _ in level]), strict=False):
                for i in range(tokens):
                    later = tokens - 1 - i if causal and level is self.levels[-1] else 0
                    seen[first + i].append((group, max(keys - later, 0)))
                group += 1
        results = []
        for query, parts in zip(q, seen, strict=True):
            pool = self.pool.k.values, self.pool.v.values
            k, v = (np.concatenate([x[g][:n] for g, n in parts], dtype=np.float64) for x in pool)
            results.append(reference.attention(query[None], k, v, **options))
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def check(self, **options):
        out, lse = rk.cascade_attention(**self.arguments, **options, return_lse=True)
        known = {name: host(x) if hasattr(x, "shape") else x for name, x in options.items()}
        expected, expected_lse, magnitude = self.expected(**known)
        assert_close(out, expected, atol=2.5 * rounding_error(out.dtype) * magnitude + 1e-6)
        assert_close(lse, expected_lse, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("layout", [{}, dict(csr=True, page_size=5, layout="HND", layer=1)])
def test_three_levels(rng, layout, causal):
    Cascade(rng, THREE_LEVELS, **layout).check(causal=causal)


@pytest.mark.parametrize("count", [1, 32])
def test_any_number_of_levels(rng, count):
    cascade = Cascade(rng, [[(2, 3)] for _ in range(count - 1)] + [[(1, 7), (1, 0)]])
    cascade.arguments["cu_seqlens_q"][-1] = None
    cascade.check()


def test_options_and_a_quantized_cache(rng):
    cascade = Cascade(rng, [[(3, 70)], [(1, 9), (2, 30)]], quant=("e4m3", "token"))
    cascade.check(scale=0.2, softcap=3.0, sinks=normal(rng, 4, "float32"))


@pytest.mark.gpu
def test_long_prefix(rng):
    Cascade(rng, [[(40, 3000)], [(1, 50 + i) for i in range(40)]], dims=(128, 128)).check()


def test_padding_rows_are_not_written(rng):
    call = Cascade(rng, [[(3, 70)], [(1, 9), (2, 30)]]).arguments
    q, out = Padded((5, 4, 64), "bfloat16"), Padded((5, 4, 64), "bfloat16", shift=1)
    assign(q.array[:3], host(call["q"]))
    rk.cascade_attention(**call | dict(q=q.array), out=out.array)
    np.testing.assert_allclose(host(out.array[:3]), host(rk.cascade_attention(**call)), atol=0.01)
    assert np.isnan(host(out.array[3:])).all()
    out.assert_padding_untouched()


def test_batch_invariance(rng):
    call = Cascade(rng, [[(40, 300)], [(1, 9)] * 40]).arguments | dict(batch_invariant=True)
    alone = {name: [x[:1] for x in call[name]] for name in ("block_table", "seq_lens")}
    alone.update(q=call["q"][:1], cu_seqlens_q=[None, None])
    assert_same_bits(rk.cascade_attention(**call | alone), rk.cascade_attention(**call)[:1])


def test_far_pages(rng):
    call, first = Cascade(rng, [[(3, 70)], [(1, 9), (2, 30)]]).arguments, 2**21
    cache = call["v_cache"] = call["k_cache"]
    with huge((first + len(cache), *cache.shape[1:]), "bfloat16") as far:
        assign(far[first:], host(cache))
        moved = dict(k_cache=far, v_cache=far, block_table=[x + first for x in call["block_table"]])
        assert_same_bits(rk.cascade_attention(**call | moved), rk.cascade_attention(**call))


def test_wrong_arguments(rng):
    call = Cascade(rng, THREE_LEVELS).arguments
    for change, message in [
        (dict(block_table=[]), "block_table has 0 levels"),
        (dict(seq_lens=call["seq_lens"][1:]), "seq_lens has 2 levels"),
        (dict(seq_lens=call["seq_lens"][::-1]), r"seq_lens\[0\] has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.cascade_attention(**call | change)
