import rtkernels as rk
from tests.conformance.examples import Example, random


def _block_result(rng, tokens):
    gates = random(rng, (tokens, 2), "float32"), random(rng, (tokens, 2, 2), "float32")
    return random(rng, (tokens, 32)), *gates


def _learned(rng, features, parts):
    return (random(rng, shape, "float32") for shape in [(features, 64), parts, features])


def hyper_connection(rng, tokens):
    options = dict(previous=_block_result(rng, tokens), norm_weight=random(rng, 32))
    return Example(
        rk.hyper_connection, random(rng, (tokens, 2, 32)), *_learned(rng, 8, 3), **options
    )


def hyper_head(rng, tokens):
    return Example(rk.hyper_head, random(rng, (tokens, 2, 32)), *_learned(rng, 2, 1))


def hyper_mix_rmsnorm(rng, tokens):
    streams, weight = random(rng, (tokens, 2, 32)), random(rng, (2, 32))
    return Example(rk.hyper_mix_rmsnorm, streams, *_block_result(rng, tokens), weight=weight)


def hyper_gate(rng, tokens):
    streams, gates = random(rng, (tokens, 2, 32)), random(rng, (tokens, 2, 32))
    return Example(rk.hyper_gate, streams, gates, random(rng, (tokens, 2)))


EXAMPLES = [hyper_connection, hyper_head, hyper_mix_rmsnorm, hyper_gate]

_STREAMS, _Y = rk.Spec((8192, 4, 4096), "bfloat16"), rk.Spec((8192, 4096), "bfloat16")
_POST, _COMB = rk.Spec((8192, 4), "float32"), rk.Spec((8192, 4, 4), "float32")
FULL_SIZE = [
    Example(
        rk.hyper_connection,
        *(_STREAMS, *(rk.Spec(shape, "float32") for shape in [(24, 16384), (3,), (24,)])),
        previous=(_Y, _POST, _COMB),
        norm_weight=rk.Spec((4096,), "float32"),
    ),
    Example(rk.hyper_mix_rmsnorm, _STREAMS, _Y, _POST, weight=rk.Spec((4, 4096), "bfloat16")),
    Example(rk.hyper_gate, _STREAMS, _STREAMS),
]
