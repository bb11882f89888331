from functools import partial

import torch
from torch.nn import functional

import rtkernels as rk
from benchmarks.harness import Case, Row, randn

STREAMS, HIDDEN, EPS, ITERATIONS = 4, 4096, 1e-6, 20
PARTS = [STREAMS, STREAMS, STREAMS**2]


def _inputs(tokens: int) -> tuple[torch.Tensor, ...]:
    floats = partial(randn, dtype=torch.float32)
    weight = floats(sum(PARTS), STREAMS * HIDDEN) * (STREAMS * HIDDEN) ** -0.5
    gates = floats(tokens, STREAMS).sigmoid(), floats(tokens, STREAMS, STREAMS).softmax(-1)
    learned = weight, floats(len(PARTS)), floats(sum(PARTS)), floats(HIDDEN)
    return randn(tokens, STREAMS, HIDDEN), *learned, randn(tokens, HIDDEN), *gates


def _ours(*inputs: torch.Tensor) -> object:
    *arrays, norm_weight, y, post, comb = inputs
    return rk.hyper_connection(*arrays, previous=(y, post, comb), norm_weight=norm_weight)


def _reference(*inputs: torch.Tensor) -> object:
    streams, weight, scales, bias, norm_weight, y, post, comb = (x.float() for x in inputs)
    streams = comb.mT @ streams + post[..., None] * y[:, None]
    products = functional.rms_norm(streams.flatten(1), weight.shape[1:], eps=EPS) @ weight.T
    parts = zip(products.split(PARTS, -1), scales, bias.split(PARTS), strict=True)
    pre, post, comb = (product * scale + offset for product, scale, offset in parts)
    x = ((pre.sigmoid() + EPS)[..., None] * streams).sum(1)
    comb = comb.view(-1, STREAMS, STREAMS).softmax(-1) + EPS
    for axis in [1, *[2, 1] * (ITERATIONS - 1)]:
        comb = comb / (comb.sum(axis, keepdim=True) + EPS)
    return functional.rms_norm(x, (HIDDEN,), norm_weight, EPS), 2 * post.sigmoid(), comb, streams


def connection(tokens: int) -> Case:
    """All that lies between two blocks. The floor reads the streams once, and we do twice."""
    each_way = 2 * tokens * (STREAMS + 1) * HIDDEN
    return Case(
        make_inputs=partial(_inputs, tokens),
        ours=_ours,
        baselines=[],
        reference=_reference,
        read_bytes=each_way,
        written_bytes=each_way,
    )


ROWS = [Row("hyper_connection/8192", 0.85, partial(connection, 8192))]
