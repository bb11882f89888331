"""The declaration of an op."""

import dataclasses
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from rtkernels.runtime.annotations import Converter, converter_for
from rtkernels.runtime.device import Device
from rtkernels.runtime.dispatch import entry_point
from rtkernels.runtime.index_check import IndexRange
from rtkernels.runtime.kernel import HostWork, Launch
from rtkernels.runtime.plan_cache import PlanCache

REGISTRY: dict[str, type["Op"]] = {}
"""Every declared op, by its `stable_key`."""


def stable_key(path: str) -> str:
    """What saved programs call the class of this dotted path. Ours may move between modules."""
    return f"rtkernels.{path.rpartition('.')[2]}" if path.startswith("rtkernels.") else path


@typing.dataclass_transform(frozen_default=True)
class Op:
    """Base of every op's declaration: annotated arguments, a `check` and a `plan`.

    Both steps see arrays as `Spec`s, and never data, a framework or a GPU. Arguments are held to
    their annotations first.

    Attributes:
        call: Runs the op on any framework's arrays, eagerly or traced. It takes the fields, by
            position or by name.
        in_place: For an argument that the op writes, the one it may share its memory with, such as
            `{"out": "x"}`. Any other overlap with a written array is refused.
    """

    call: ClassVar[Callable[..., Any]]
    in_place: ClassVar[Mapping[str, str]] = {}

    # Fields whose arrays may stay in host memory. They follow a field that tells where to run.
    _host_fields: ClassVar[tuple[str, ...]] = ()
    # Whether to plan even for empty results, as a rank must that others wait for.
    _runs_when_empty: ClassVar[bool] = False
    # Whether callers make the results once and keep them, as they do weights. `precompile` runs it.
    _makes_constants: ClassVar[bool] = False

    _name: ClassVar[str]
    _key: ClassVar[str]
    _fields: ClassVar[dict[str, Converter]]
    _plans: ClassVar[PlanCache]
    _plans_ranges: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or "The declaration of an op."  # dataclass is slow to write one
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        hints = typing.get_type_hints(cls)
        cls._name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).strip("_").lower()
        cls._key = stable_key(f"{cls.__module__}.{cls.__qualname__}")
        cls._fields = {field.name: converter_for(hints[field.name]) for field in fields}
        cls._plans = PlanCache()
        # A user's `plan` is promised plain integers.
        cls._plans_ranges = cls.__module__.startswith("rtkernels.")
        cls.call = staticmethod(entry_point(cls))
        REGISTRY[cls._key] = cls

    def check(self) -> Any:
        """Raise for wrong arguments, and describe the results: a `Spec`, or a tuple of them.

        Returning an argument says that the op writes it; it may write no other. A tuple may hold
        None. Sizes may be symbolic here, and strides and alignment not yet known.
        """
        raise NotImplementedError

    def plan(self, results: Any, device: Device, /) -> Iterable[Launch | HostWork]:
        """The launches that compute `results`, in order. Not called if all results are empty."""
        raise NotImplementedError

    def index_ranges(self) -> Iterable[IndexRange]:
        """For `RTKERNELS_CHECK=1`: index arrays with their least and greatest valid entry."""
        return ()
