import dataclasses
from functools import partial

import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row, randn

VOCABULARY = 128256
TOP_K, TOP_P = 50, 0.9


@dataclasses.dataclass(frozen=True)
class SamplingCase(Case):
    """Two samplers draw different tokens, so `reference` gives the probabilities to draw from."""

    def verify(self) -> None:
        assert self.reference is not None
        inputs = self.make_inputs()
        allowed = self.reference(*inputs) > 0
        for sampler in (self.ours, *self.baselines):
            assert allowed.gather(1, sampler(*inputs).long()[:, None]).all()


def logits(batch: int, vocabulary: int = VOCABULARY) -> torch.Tensor:
    return 3 * randn(batch, vocabulary, dtype=torch.float32)


def nucleus(probs: torch.Tensor) -> torch.Tensor:
    """Keeps a hair more than TOP_P, for the samplers' rounding."""
    descending, order = probs.sort(descending=True)
    more_likely = descending.double().cumsum(1) - descending
    return probs.scatter(1, order, descending * (more_likely < TOP_P + 1e-4))


def top_k_top_p(batch: int, vocabulary: int = VOCABULARY) -> Case:
    def reference(x: torch.Tensor) -> torch.Tensor:
        return nucleus(x.masked_fill(x < x.topk(TOP_K).values[:, -1:], -torch.inf).softmax(1))

    baseline = peers.flashinfer().sampling.top_k_top_p_sampling_from_logits
    return SamplingCase(
        make_inputs=lambda: (logits(batch, vocabulary),),
        ours=partial(rk.sample, seed=1, offset=0, top_k=TOP_K, top_p=TOP_P),
        baselines=[partial(baseline, seed=1, offset=0, top_k=TOP_K, top_p=TOP_P)],
        read_bytes=4 * batch * vocabulary,
        reference=reference,
    )


def top_p(batch: int, vocabulary: int = VOCABULARY) -> Case:
    baseline = peers.flashinfer().sampling.top_p_sampling_from_probs
    return SamplingCase(
        make_inputs=lambda: (logits(batch, vocabulary).softmax(1),),
        ours=partial(rk.sample, seed=1, offset=0, input="probs", top_p=TOP_P),
        baselines=[partial(baseline, seed=1, offset=0, top_p=TOP_P)],
        read_bytes=4 * batch * vocabulary,
        reference=nucleus,
    )


def softmax(batch: int) -> Case:
    return Case(
        make_inputs=lambda: (logits(batch),),
        ours=partial(rk.softmax, temperature=0.7),
        baselines=[partial(peers.flashinfer().sampling.softmax, temperature=0.7)],
        read_bytes=4 * batch * VOCABULARY,
        written_bytes=4 * batch * VOCABULARY,
        tolerance=1e-4,
    )


@dataclasses.dataclass(frozen=True)
class UnsortedCase(Case):
    """Each side lists the values in an order of its own."""

    def verify(self) -> None:
        (x,) = self.make_inputs()
        values, indices = self.ours(x)
        assert (indices.diff() > 0).all()
        assert values.equal(x.gather(1, indices.long()))
        assert values.sort().values.equal(self.baselines[0](x).values.sort().values)


def top_k(batch: int, width: int, k: int) -> Case:
    return UnsortedCase(
        make_inputs=lambda: (randn(batch, width, dtype=torch.float32),),
        ours=partial(rk.top_k, k=k, sorted=False),
        baselines=[partial(torch.topk, k=k, sorted=False)],
        read_bytes=4 * batch * width,
    )


ROWS = [
    *(Row(f"sample/topk-topp-b{b}", 4.0, partial(top_k_top_p, b)) for b in (1, 64, 256)),
    *(Row(f"sample/topp-b{b}", 1.4, partial(top_p, b)) for b in (1, 64, 256)),
    Row("softmax/b64", 1.7, partial(softmax, 64)),
    Row("top_k/64x65536", 4.0, partial(top_k, 64, 65536, 2048)),
]
