import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, random


def write_kv_cache(rng, tokens):
    k, v = (random(rng, (tokens, 2, 64)) for _ in "kv")
    caches = [random(rng, (2, 16, 16, 2, 64)) for _ in "kv"]
    slots = rng.permutation(256)[:tokens].astype("int32")
    return Example(rk.write_kv_cache, k, v, *caches, slots, layer=np.array(1, "int32"))


EXAMPLES = [write_kv_cache]

_K, _CACHE = rk.Spec((64, 8, 128), "bfloat16"), rk.Spec((4096, 16, 8, 128), "bfloat16")
FULL_SIZE = [Example(rk.write_kv_cache, _K, _K, _CACHE, _CACHE, rk.Spec((64,), "int64"))]
