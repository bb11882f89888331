"""Arrays such as `cu_seqlens`, which cut an axis into a span for each request."""

from rtkernels.runtime import Spec


def offsets(starts: Spec | None, length: int) -> dict[str, object]:
    """The fields of an `Offsets` (common/offsets.cuh), along an axis of `length`."""
    return dict(starts=starts, count=starts.shape[0] - 1 if starts else 0, length=length)
