"""What a type checker knows of arrays: that an op's results have the type of its first one."""

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from typing_extensions import TypeVar
else:
    import typing

    def TypeVar(name: str, *, default: Any, **options: Any) -> Any:  # noqa: N802
        """Only checkers use `default`, which `typing` takes from Python 3.13 on."""
        return typing.TypeVar(name, **options)


class Shaped(Protocol):
    """Fits the arrays of every framework and a `Spec`, but no `Quantized` and no list."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


A = TypeVar("A", bound=Shaped, default=Any)
"""The caller's type of array. In a signature, it marks the argument that the results follow."""

A_co = TypeVar("A_co", bound=Shaped, default=Any, covariant=True)
"""The same, for the arrays that a frozen bundle holds."""

Updated = TypeVar("Updated", default=None)
"""An argument that comes back as what it was: an array, a `Quantized`, a tuple or None."""

CacheOrA = TypeVar("CacheOrA", default=A)
"""An optional cache that comes back so. Without it, an array takes its place in the results."""
