"""Views that bring arrays into the shapes that kernels index."""

from collections.abc import Sequence

from rtkernels.runtime import Spec


def broadcast_to(array: Spec, shape: Sequence[int]) -> Spec:
    """Missing leading axes and those of size 1 get a stride of 0."""
    strides = [0 if size == 1 else s for size, s in zip(array.shape, array.strides, strict=True)]
    return array.view(shape, [0] * (len(shape) - array.ndim) + strides)


def with_leading_axes(array: Spec, ndim: int) -> Spec:
    """With axes of size 1 in front, up to `ndim`. Any index along them gives the same elements."""
    missing = ndim - array.ndim
    return array.view((1,) * missing + array.shape, (0,) * missing + array.strides)


def with_trailing_axes(array: Spec, ndim: int) -> Spec:
    """With axes of size 1 at its end, up to `ndim`."""
    ones = (1,) * (ndim - array.ndim)
    return array.view(array.shape + ones, array.strides + ones)


def by_first_axes(array: Spec, shape: Sequence[int]) -> Spec:
    """For each row of an array of `shape`, a row with the one entry that its first indices pick."""
    strides = list(array.strides) if array.size > 1 else []
    return array.view((*shape[:-1], 1), strides + [0] * (len(shape) - len(strides)))


def elements_as_rows(array: Spec) -> Spec:
    """With a last axis of 1, so that a `Rows` field takes any strides."""
    return with_trailing_axes(array, array.ndim + 1)
