"""Random requests that can be laid out as any attention call takes them, with poison all round."""

import numpy as np

import rtkernels as rk
from tests.reference import attention as reference
from tests.support import assert_close, device, host, rounding_error

WILD_PAGE = 2**31 - 5
REFERENCE_OPTIONS = ("causal", "scale", "window", "softcap", "sinks", "alibi_slopes")


def offsets(lengths):
    return np.cumsum([0, *lengths])


class Batch:
    """`lengths` has a (queries, keys) pair for each request."""

    def __init__(self, rng, lengths, *, heads=(4, 2), dims=(64, 64), dtype="bfloat16"):
        self.rng, self.dtype = rng, dtype
        self.heads, self.kv_heads = heads
        self.query_counts, self.key_counts = map(list, zip(*lengths, strict=True))
        self.q = [self._random(n, self.heads, dims[0]) for n in self.query_counts]
        self.k = [self._random(n, self.kv_heads, dims[0]) for n in self.key_counts]
        self.v = [self._random(n, self.kv_heads, dims[1]) for n in self.key_counts]

    def _random(self, *shape):
        return self.rng.standard_normal(shape, np.float32).astype(self.dtype).astype(np.float32)

    def _stored(self, values):
        """Keys or values as a device array."""
        return device(values, self.dtype)

    def _packed_queries(self, index_dtype):
        return dict(
            q=device(np.concatenate(self.q), self.dtype),
            cu_seqlens_q=device(offsets(self.query_counts), index_dtype),
        )

    def ragged(self, index_dtype="int32"):
        """Arguments for `attention`."""
        return dict(
            self._packed_queries(index_dtype),
            k=self._stored(np.concatenate(self.k)),
            v=self._stored(np.concatenate(self.v)),
            cu_seqlens_k=device(offsets(self.key_counts), index_dtype),
        )

    def padded(self, starts, capacity, index_dtype="int32"):
        """Arguments for a batched `attention`. All requests must have as many queries."""

        def pad(arrays):
            whole = np.full((len(arrays), capacity, *arrays[0].shape[1:]), np.nan, np.float32)
            for row, start, array in zip(whole, starts, arrays, strict=True):
                row[start : start + len(array)] = array
            return self._stored(whole)

        return dict(
            q=device(np.stack(self.q), self.dtype),
            k=pad(self.k),
            v=pad(self.v),
            kv_start=device(starts, index_dtype),
            kv_end=device(np.add(starts, self.key_counts), index_dtype),
        )

    def paged(
        self, page_size=16, *, layout="NHD", layer=None, csr=False, spare=1, index_dtype="int32"
    ):
        """Arguments for `paged_attention`, on shuffled pages. Page 0 holds nothing."""
        page_counts = [-(-count // page_size) for count in self.key_counts]
        order = 1 + self.rng.permutation(sum(page_counts) + 1)
        pages = np.split(order, np.cumsum(page_counts))[:-1]

        def cache(arrays):
            whole = np.full((len(order) + 1, page_size, *arrays[0].shape[1:]), np.nan, np.float32)
            for own, array in zip(pages, arrays, strict=True):
                keys = np.arange(len(array))
                whole[own[keys // page_size], keys % page_size] = array
            whole = whole if layout == "NHD" else whole.transpose(0, 2, 1, 3)
            if layer is not None:
                whole = np.stack([whole if i == layer else whole * np.nan for i in range(3)])
            return self._stored(whole)

        arguments = dict(
            self._packed_queries(index_dtype),
            k_cache=cache(self.k),
            v_cache=cache(self.v),
            seq_lens=device(self.key_counts, index_dtype),
            layout=layout,
            layer=layer,
        )
        if csr:
            table = np.concatenate([*pages, [WILD_PAGE] * spare])
            arguments["page_indptr"] = device(offsets(page_counts), index_dtype)
        else:
            table = np.full((len(pages), max(page_counts) + spare), WILD_PAGE)
            for row, own in zip(table, pages, strict=True):
                row[: len(own)] = own
        return dict(arguments, block_table=device(table, index_dtype))

    def decode(self, page_size=16, **layout):
        """`paged` without `cu_seqlens_q`, for one query a request."""
        return dict(self.paged(page_size, **layout), cu_seqlens_q=None)

    def check(self, arguments, *, modify=None, **options):
        """Call the op that takes these arguments, and hold its results to the reference.

        `modify(request, scores, positions, keys)` stands for a mask and hooks.
        """
        is_paged = "block_table" in arguments
        options.setdefault("causal", is_paged)
        function = rk.paged_attention if is_paged else rk.attention
        out, lse = function(**arguments, **options, return_lse=True)
        expected, expected_lse, magnitude = self.expected(modify=modify, **options)
        error = 1.5 * rounding_error(out.dtype) * magnitude + 1e-6
        assert_close(out, expected.reshape(out.shape), atol=error.reshape(out.shape))
        assert_close(lse, expected_lse.reshape(lse.shape), rtol=2e-5, atol=2e-5)
        return out, lse

    def expected(self, *, modify=None, **options):
        known = {name: options[name] for name in REFERENCE_OPTIONS if name in options}
        known = {name: host(x) if hasattr(x, "shape") else x for name, x in known.items()}
        results = [
            reference.attention(
                *(x.astype(np.float64) for x in qkv),
                modify=modify and (lambda *rest, request=request: modify(request, *rest)),
                **known,
            )
            for request, qkv in enumerate(zip(self.q, self.k, self.v, strict=True))
        ]
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]
