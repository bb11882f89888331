"""Our ops against the specialists that vLLM 0.36 ships, on Hopper: `python -m benchmarks versus/`.

Each peer is a function that converts our operands to its own layout, and returns the calls to time.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Result

ERROR_RATIO = 2  # the most that our error may be of a peer's
INT4 = dataclasses.replace(rk.INT4_GROUP, scale_dtype="bfloat16")  # the peers need the dtype of x

Call = Callable[[], Any]
Calls = dict[str, Call]


class Heat(NamedTuple):
    """Every side's call, bound to its own layout of one set of inputs."""

    ours: Call
    peers: Calls
    float32: Call


def worst_row_error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    difference = got.float().reshape(wanted.shape) - wanted
    return (difference.norm(dim=-1) / wanted.norm(dim=-1)).max().item()


@dataclasses.dataclass(frozen=True)
class Race:
    """Timed like a `Case`: the fastest peer counts.

    Attributes:
        error: Of a side's result, against what the heat's `float32` gives.
        tolerance: An error beyond this is no rounding, but a wrong layout or a wrong kernel.
    """

    make_heat: Callable[[], Heat]
    read_bytes: int
    flops: int
    error: Callable[[Any, torch.Tensor], float] = worst_row_error
    tolerance: float = 0.02

    def verify(self) -> None:
        peers.set_up_vllm()
        torch.manual_seed(0)
        heat = self.make_heat()
        wanted = heat.float32()
        ours = self.error(heat.ours(), wanted)
        for name, call in heat.peers.items():
            theirs = self.error(call(), wanted)
            assert theirs <= self.tolerance, f"{name} is wrong: its error is {theirs:.3g}"
            assert ours <= ERROR_RATIO * theirs, f"our error is {ours:.3g}, {name}'s {theirs:.3g}"

    def measure(self) -> Result:
        def run(side: int, *calls: Call) -> Any:
            return calls[side]()

        ours, *baselines = (partial(run, side) for side in range(len(self._warm_calls())))
        return Case(self._warm_calls, ours, baselines, self.read_bytes, flops=self.flops).measure()

    def _warm_calls(self) -> list[Call]:
        """What a peer plans or allocates in its first call must stay out of the graph."""
        heat = self.make_heat()
        calls = [heat.ours, *heat.peers.values()]
        for call in calls:
            call()
        return calls


def as_float32(x: torch.Tensor | rk.Quantized) -> torch.Tensor:
    return rk.dequantize(x, dtype="float32") if isinstance(x, rk.Quantized) else x.float()


def offset_words(weight: rk.Quantized) -> torch.Tensor:
    """int4 codes as vLLM loads them: each plus 8, and eight to an int32."""
    return (weight.values ^ 0x88).view(torch.int32)


def with_power_of_two_scales(weight: rk.Quantized) -> rk.Quantized:
    """A like weight for peers that round its scales. These vary, so that a wrong order shows."""
    exponents = weight.scales.log2().round() + torch.randint_like(weight.scales, -1, 2)
    return dataclasses.replace(weight, scales=exponents.exp2())
