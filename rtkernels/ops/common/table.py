"""Integer arrays of several axes, in either width, without a kernel variant for each."""

from rtkernels.ops.common.views import elements_as_rows
from rtkernels.runtime import DType, Spec


def table(array: Spec | None) -> dict[str, object]:
    """The fields of a `Table` (common/table.cuh)."""
    if array is None:
        return dict(elements=None, wide=False)
    return dict(elements=elements_as_rows(array), wide=array.dtype == DType.int64)
