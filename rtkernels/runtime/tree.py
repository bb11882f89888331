"""Arguments that hold other arguments: tuples, lists and bundles."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self


class Bundle:
    """Base of the frozen dataclasses that ops take as one argument, such as values with scales.

    An op's declaration gets a copy with each array replaced by its description. To torch and
    JAX it is a pytree, whose leaves are the fields that `_static` does not name.
    """

    _static: ClassVar[tuple[str, ...]] = ()
    _register_pytrees: ClassVar[Callable[[], None]] = lambda: None  # set by the package
    _classes: ClassVar[dict[str, type["Bundle"]]] = {}
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Bundle._classes[cls.__name__] = cls

    def __post_init__(self) -> None:
        Bundle._register_pytrees()

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        Bundle._register_pytrees()

    def _children(self) -> list[Any]:
        return [getattr(self, name) for name in self.__dataclass_fields__]

    @classmethod
    def _from_children(cls, children: Iterable[Any]) -> Self:
        """Skips the constructor, whose checks may not hold for stand-ins of the arrays."""
        bundle = object.__new__(cls)
        bundle.__dict__.update(zip(cls.__dataclass_fields__, children, strict=True))
        return bundle


def children(node: Bundle | Sequence[Any]) -> Sequence[Any]:
    return node._children() if isinstance(node, Bundle) else node


def map_leaves(function: Callable[[Any, str], Any], value: Any, name: str = "") -> Any:
    """A copy of `value` with `function(leaf, its name)` for each leaf. Lists become tuples."""
    if isinstance(value, (tuple, list)):
        return tuple(map_leaves(function, item, f"{name}[{i}]") for i, item in enumerate(value))
    if isinstance(value, Bundle):
        fields = zip(value.__dataclass_fields__, value._children(), strict=True)
        return value._from_children(map_leaves(function, item, f"{name}.{f}") for f, item in fields)
    return function(value, name)
