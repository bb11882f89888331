import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example

VOCABULARY = 8


def integers(rng, limit, *shape):
    return rng.integers(limit, size=shape, dtype=np.int32)


def probs(rng, *shape):
    return rng.dirichlet(np.ones(VOCABULARY), shape).astype("float32")


def repeated(row, batch):
    return np.tile(np.array(row, np.int32), (batch, 1))


def verify_draft(rng, tokens):
    return Example(
        rk.verify_draft,
        *(integers(rng, VOCABULARY, tokens, 2), probs(rng, tokens, 3)),
        seed=1,
        offset=2,
        draft_probs=probs(rng, tokens, 2),
        num_drafts=integers(rng, 3, tokens),
    )


def verify_draft_candidates(rng, tokens):
    return Example(
        rk.verify_draft_candidates,
        *(integers(rng, VOCABULARY, tokens, 2), integers(rng, VOCABULARY, tokens, 3, VOCABULARY)),
        candidate_probs=probs(rng, tokens, 3),
        top_p=0.5,
        window=1,
        seed=1,
        offset=2,
    )


def build_draft_tree(rng, tokens):
    parents, selected = repeated([-1, 0, 1], tokens), repeated([0, 1, 4], tokens)
    seq_lens = integers(rng, 99, tokens)
    return Example(rk.build_draft_tree, parents, seq_lens, selected=selected, top_k=2)


def verify_draft_tree(rng, tokens):
    links = repeated([1, -1, 3, -1], tokens), repeated([-1, 2, -1, -1], tokens)
    drafts, target = repeated([0, 1, 2, 3], tokens), probs(rng, tokens, 4)
    return Example(rk.verify_draft_tree, drafts, *links, target, seed=1, offset=2)


EXAMPLES = [verify_draft, verify_draft_candidates, build_draft_tree, verify_draft_tree]

DRAFTS, PROBS = rk.Spec((64, 4), "int32"), rk.Spec((64, 5, 128256), "float32")
NODES = rk.Spec((64, 5), "int64")
FULL_SIZE = [
    Example(rk.verify_draft, DRAFTS, PROBS, seed=0, offset=0),
    Example(rk.verify_draft, DRAFTS, PROBS, seed=0, offset=0, exponentials=PROBS),
    Example(rk.verify_draft_candidates, DRAFTS, rk.Spec((64, 5, 8), "int32")),
    Example(rk.build_draft_tree, NODES, rk.Spec((64,), "int32")),
    Example(rk.verify_draft_tree, NODES, NODES, NODES, PROBS, seed=0, offset=0),
]
