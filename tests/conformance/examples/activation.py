import rtkernels as rk
from tests.conformance.examples import Example, random


def gated_activation(rng, tokens):
    return Example(rk.gated_activation, random(rng, (tokens, 256)), activation="gelu_tanh")


EXAMPLES = [gated_activation]

FULL_SIZE = [Example(rk.gated_activation, rk.Spec((64, 28672), "bfloat16"), activation="gelu")]
