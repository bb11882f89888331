import rtkernels as rk
from rtkernels.serving.signals import PostLayer
from tests.conformance.examples import Example, distinct, random


def transfer_kv(rng, tokens):
    src, dst = random(rng, (2, 9, 4, 8)), random(rng, (12, 2, 4, 8))
    pages = rng.integers(0, 9, tokens, "int32"), distinct(rng, tokens, 12)
    layouts = dict(src_layout="layer_first", dst_layout="page_first")
    return Example(rk.serving.transfer_kv, src, dst, *pages, **layouts)


EXAMPLES = [transfer_kv]

_POOL, _PAGES = rk.Spec((32768, 16, 8, 128), "bfloat16"), rk.Spec((4096,), "int64")
FULL_SIZE = [
    Example(rk.serving.transfer_kv, _POOL, _POOL, _PAGES, _PAGES),
    Example(rk.serving.upload_small, _PAGES.view([72], [1]), rk.Spec([72], "int64")),
    Example(PostLayer.call, _POOL, 3, address=4096, num_layers=61),
]
