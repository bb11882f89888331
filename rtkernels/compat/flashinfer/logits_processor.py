"""Sampling as a list of steps. Neighbours in `rk.sample`'s own order run as one call."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat.flashinfer import sampling

TensorType = enum.Enum("TensorType", "LOGITS PROBS INDICES")
LOGITS, PROBS, INDICES = TensorType
FILTERS = "top_k", "top_p", "min_p"


@dataclasses.dataclass
class TaggedTensor:
    """A tensor, and what it holds."""

    data: Tensor
    type: TensorType

    @staticmethod
    def logits(t: Tensor) -> "TaggedTensor":
        return TaggedTensor(t, LOGITS)

    @staticmethod
    def probs(t: Tensor) -> "TaggedTensor":
        return TaggedTensor(t, PROBS)

    @staticmethod
    def indices(t: Tensor) -> "TaggedTensor":
        return TaggedTensor(t, INDICES)


class LogitsProcessor:
    """A step. Its `params` are defaults for the pipe's keywords."""

    option: ClassVar[str | None] = None
    takes: ClassVar[tuple[TensorType, ...]] = ()
    gives: ClassVar[TensorType | None] = None

    def __init__(self, **params: Any) -> None:
        self.params = params


class Temperature(LogitsProcessor):
    option, takes = "temperature", (LOGITS,)


class Softmax(LogitsProcessor):
    takes, gives = (LOGITS,), PROBS

    def __init__(self, enable_pdl: bool | None = None, **params: Any) -> None:
        super().__init__(**params)


class TopK(LogitsProcessor):
    option, takes = "top_k", (LOGITS, PROBS)

    def __init__(self, joint_topk_topp: bool = False, **params: Any) -> None:
        super().__init__(joint=joint_topk_topp, **params)


class TopP(LogitsProcessor):
    option, takes = "top_p", (PROBS,)


class MinP(LogitsProcessor):
    option, takes = "min_p", (PROBS,)


class Sample(LogitsProcessor):
    takes, gives = (LOGITS, PROBS), INDICES

    def __init__(self, deterministic: bool = True, **params: Any) -> None:
        super().__init__(**params)


class LogitsPipe:
    """Call it with a tensor, and each step's option as a keyword. `compile` changes nothing."""

    def __init__(
        self,
        processors: Sequence[LogitsProcessor],
        compile: bool = True,
        input_type: TensorType | None = None,
        custom_fusion_rules: None = None,
        custom_validity_checks: None = None,
    ) -> None:
        self.processors = list(processors)
        self.compile(custom_fusion_rules, custom_validity_checks)
        if not processors or (input_type is None and len(processors[0].takes) > 1):
            raise ValueError("expected a first processor that takes one type, or an input_type")
        self.initial_type = held = input_type or processors[0].takes[0]
        for step in processors:
            if held not in step.takes:
                raise ValueError(f"{type(step).__name__} cannot be applied to {held.name}")
            held = step.gives or held

    def compile(
        self, custom_fusion_rules: None = None, custom_validity_checks: None = None
    ) -> None:
        if (
            custom_fusion_rules
            or custom_validity_checks
            or not all(p.takes for p in self.processors)
        ):
            refuse(
                "flashinfer.logits_processor.LogitsPipe",
                "processors, rules or checks of your own",
                "apply them between two pipes",
            )

    def __call__(self, x: Tensor | TaggedTensor, **options: Any) -> Tensor:
        x, held = (x.data, x.type) if isinstance(x, TaggedTensor) else (x, self.initial_type)
        waiting: dict[str, Any] = {}
        for step in self.processors:
            given = {**step.params, **options}
            if isinstance(step, Sample) and "temperature" not in waiting:
                input = held.name.lower()
                indices, generator = given.get("indices"), given.get("generator")
                return sampling.sample_rows(x, input, indices, generator, **waiting)
            if isinstance(step, Softmax) and waiting.keys() <= {"temperature"}:
                x, held, waiting = sampling.softmax(x, waiting.get("temperature")), PROBS, {}
                continue
            if not _may_follow(step.option, waiting):
                x, waiting = _apply(x, held, waiting), {}
            if step.option is None:
                x, held = LogitsPipe([step], input_type=held)(x, **options), step.gives or held
            elif given.get(step.option) is None:
                raise ValueError(f"{type(step).__name__} needs the keyword {step.option}")
            else:
                waiting[step.option] = given[step.option]
                waiting.update({"joint": True} if step.params.get("joint") else {})
        return _apply(x, held, waiting)


def _may_follow(option: str | None, waiting: dict[str, Any]) -> bool:
    return option in FILTERS and not waiting.keys() & {
        "temperature",
        *FILTERS[FILTERS.index(option) :],
    }


def _apply(x: Tensor, held: TensorType, options: dict[str, Any]) -> Tensor:
    if "temperature" in options:
        temperature = options["temperature"]
        return x / (temperature[:, None] if isinstance(temperature, Tensor) else temperature)
    filters = {name: sampling.as_option(name, options[name]) for name in FILTERS if name in options}
    return (rk.filter_logits if held == LOGITS else rk.filter_probs)(x, **filters) if filters else x
