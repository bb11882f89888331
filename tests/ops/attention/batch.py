"""Random requests that can be laid out as any attention call takes them, with poison all round."""

import numpy as np
import pytest

import rtkernels as rk
from tests.reference import attention as reference
from tests.reference.quant import encode
from tests.support import assert_close, device, host, rounding_error

WILD_PAGE = 2**31 - 5
REFERENCE_OPTIONS = ("causal", "scale", "window", "softcap", "sinks", "alibi_slopes")
CODE_DTYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "int8": "int8", "int4": "int8"}
CODE_SPREADS = {"e4m3": 60, "e5m2": 8000, "int8": 20, "int4": 2}

MIXED = [(1, 300), (70, 70), (0, 9), (4, 2), (3, 130), (1, 0), (37, 200), (1, 5)]

# Between them they take every kernel: split and whole tiles, or clusters and the persistent one.
DECODES = [(1, 700), (1, 37), (1, 0), (2, 130)]
PREFILLS = [(70, 300), (40, 40), (1, 200), (0, 9), (3, 20)]
on_every_kernel = pytest.mark.parametrize("lengths", [DECODES, PREFILLS], ids=["decode", "prefill"])


def offsets(lengths):
    return np.cumsum([0, *lengths])


def rounded(values, dtype):
    return values.astype(dtype).astype(np.float32)


def spoil_pages(rng, arguments):
    """Turns some entries of the table, and all of request 1's, into numbers outside the cache.

    Gives the `modify` that hides their keys.
    """
    table, (pages, page_size) = host(arguments["block_table"]), arguments["k_cache"].shape[:2]
    is_bad = rng.random(table.shape) < 0.15
    is_bad[1], is_bad[0, 0], is_bad[0, 128 // page_size : 256 // page_size] = True, True, False
    far = [-(2**32) + 1, 2**32 + 1] if table.dtype == "int64" else [-(2**31), WILD_PAGE]
    table[is_bad] = rng.choice([-1, pages, *far], is_bad.sum())
    arguments["block_table"] = device(table)
    return lambda request, scores, _, keys: np.where(
        is_bad[request, keys // page_size], -np.inf, scores
    )


class Operand:
    """Each request's q, k or v.

    `quant` has an element, then "tensor", "head", "channel" or "token", then the dtype of any
    zero points.
    """

    def __init__(self, rng, counts, heads, dim, dtype, quant):
        self.dtype, self.quant, self.zeros = dtype, quant and quant[:2], None
        draws = [rng.standard_normal((n, heads, dim), np.float32) for n in counts]
        if quant is None:
            self.values = [rounded(x, dtype) for x in draws]
            return
        element, per, *zero_dtype = quant
        spread = CODE_SPREADS[element]
        self.codes = [rounded(x * spread, CODE_DTYPES[element]) for x in draws]
        if element == "int4":
            self.codes = [codes.clip(-8, 7) for codes in self.codes]
        shared = {"head": (heads, 1), "channel": (heads, dim)}.get(per, (1, 1))
        self.shared_scale = rng.uniform(0.5, 2, shared) / spread
        zeros = (
            rng.uniform(-spread - 1, spread + 1, shared).astype(*zero_dtype) if zero_dtype else 0
        )
        self.zeros = zeros if zero_dtype else None
        per_token = [rng.uniform(0.3, 1.5, (n, heads, 1)) if per == "token" else 1 for n in counts]
        self.scales = [np.float32(self.shared_scale * factor) for factor in per_token]
        self.values = [
            (codes - zeros) * scale for codes, scale in zip(self.codes, self.scales, strict=True)
        ]

    def stored(self, arrange, head_axis=-2):
        """On the device, as `arrange` lays out a list of `[tokens, heads, width]` arrays."""
        if self.quant is None:
            return device(arrange(self.values), self.dtype)
        element, per = self.quant
        with np.errstate(invalid="ignore"):
            codes = device(arrange(self.codes), CODE_DTYPES[element])
        if element == "int4":
            codes = device(encode(arrange(self.codes), element))
        elif element != "int8":
            codes = codes.view("uint8")
        if per == "token":
            scales, block = arrange(self.scales), (1, -1)
        else:
            scales = self.shared_scale if per == "channel" else self.shared_scale[:, 0]
            block = [-1] * (codes.ndim - 1) + [1 if per == "channel" else -1]
            block[head_axis] = -1 if per == "tensor" else 1
        zeros = None if self.zeros is None else device(self.zeros.reshape(scales.shape))
        format = rk.Format(element, tuple(block))
        return rk.Quantized(codes, device(scales, "float32"), format, zeros=zeros)

    def is_by_channel(self):
        return self.quant is not None and (self.quant[1] == "channel" or self.zeros is not None)


class Batch:
    """`lengths` has a (queries, keys) pair for each request."""

    def __init__(
        self,
        rng,
        lengths,
        *,
        heads=(4, 2),
        dims=(64, 64),
        dtype="bfloat16",
        quant=None,
        q_quant=None,
    ):
        self.rng, self.dtype = rng, dtype
        self.query_counts, self.key_counts = map(list, zip(*lengths, strict=True))
        self.q = Operand(rng, self.query_counts, heads[0], dims[0], dtype, q_quant)
        self.k = Operand(rng, self.key_counts, heads[1], dims[0], dtype, quant)
        self.v = Operand(rng, self.key_counts, heads[1], dims[1], dtype, quant)

    def _packed_queries(self, index_dtype):
        return dict(
            q=self.q.stored(np.concatenate),
            cu_seqlens_q=device(offsets(self.query_counts), index_dtype),
        )

    def ragged(self, index_dtype="int32"):
        """Arguments for `attention`."""
        return dict(
            self._packed_queries(index_dtype),
            k=self.k.stored(np.concatenate),
            v=self.v.stored(np.concatenate),
            cu_seqlens_k=device(offsets(self.key_counts), index_dtype),
        )

    def padded(self, starts, capacity, index_dtype="int32"):
        """Arguments for a batched `attention`. All requests must have as many queries."""

        def pad(arrays):
            whole = np.full((len(arrays), capacity, *arrays[0].shape[1:]), np.nan, np.float32)
            for row, start, array in zip(whole, starts, arrays, strict=True):
                row[start : start + len(array)] = array
            return whole

        return dict(
            q=self.q.stored(np.stack),
            k=self.k.stored(pad),
            v=self.v.stored(pad),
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
            if layer is None:
                return whole
            return np.stack([whole if i == layer else whole * np.nan for i in range(3)])

        head_axis = layout.index("H") - 3
        arguments = dict(
            self._packed_queries(index_dtype),
            k_cache=self.k.stored(cache, head_axis),
            v_cache=self.v.stored(cache, head_axis),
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

    def check(
        self, arguments, *, function=None, modify=None, weights_dtype=None, score_error=0, **options
    ):
        """Call the op that takes these arguments, and hold its results to the reference.

        `modify(request, scores, positions, keys)` stands for a mask and hooks. The weights may be
        rounded to `weights_dtype`, by default the result's, and scores be off by `score_error`.
        """
        is_paged = "block_table" in arguments
        options.setdefault("causal", is_paged)
        function = function or (rk.paged_attention if is_paged else rk.attention)
        out, lse = function(**arguments, **options, return_lse=True)
        expected, expected_lse, magnitude = self.expected(modify=modify, **options)
        # Scales per channel round the queries once more, which moves each score a little.
        score_error += 4 * rounding_error(self.dtype) if self.k.is_by_channel() else 0
        error = (1.5 * rounding_error(weights_dtype or out.dtype) + score_error) * magnitude + 1e-6
        assert_close(out, expected.reshape(out.shape), atol=error.reshape(out.shape))
        assert_close(lse, expected_lse.reshape(lse.shape), rtol=2e-5, atol=2e-5 + score_error)
        return out, lse

    def expected(self, *, modify=None, **options):
        known = {name: options[name] for name in REFERENCE_OPTIONS if name in options}
        known = {name: host(x) if hasattr(x, "shape") else x for name, x in known.items()}
        requests = zip(self.q.values, self.k.values, self.v.values, strict=True)
        results = [
            reference.attention(
                *(x.astype(np.float64) for x in qkv),
                modify=modify and (lambda *rest, request=request: modify(request, *rest)),
                **known,
            )
            for request, qkv in enumerate(requests)
        ]
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]
