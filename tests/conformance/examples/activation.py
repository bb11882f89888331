import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, random


def gated_activation(rng, tokens):
    return Example(rk.gated_activation, random(rng, (tokens, 256)), activation="gelu_tanh")


def activation(rng, tokens):
    experts = dict(bias=random(rng, (2, 64)), offsets=np.array([0, tokens // 2, tokens], "int32"))
    return Example(rk.activation, random(rng, (tokens, 64)), activation="quick_gelu", **experts)


def scaled_add(rng, tokens):
    return Example(rk.scaled_add, random(rng, (tokens, 64)), random(rng, (tokens, 64)), x_scale=0.5)


EXAMPLES = [gated_activation, activation, scaled_add]

_X = rk.Spec((64, 28672), "bfloat16")
FULL_SIZE = [Example(rk.gated_activation, _X, activation="gelu"), Example(rk.scaled_add, _X, _X)]
