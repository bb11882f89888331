"""An op declared outside the library gets all that ours do."""

from examples.softcap import Softcap
from tests.conformance.examples import Example, random


def softcap(rng, tokens):
    return Example(Softcap.call, random(rng, (tokens, 300)), cap=0.5)


EXAMPLES = [softcap]
FULL_SIZE = []
