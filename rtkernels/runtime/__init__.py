"""Everything between an op's declaration and a launch. Knows no op and no framework."""

from rtkernels.runtime.array_types import A, A_co, CacheOrA, Updated
from rtkernels.runtime.choosing import choose
from rtkernels.runtime.device import HOPPER, Device, Feature
from rtkernels.runtime.dtypes import ALL_FLOATS, FLOATS, HALVES, INDICES, DType
from rtkernels.runtime.implementations import Implementation, Ranking, Slower
from rtkernels.runtime.kernel import Kernel, Launch, TensorMap
from rtkernels.runtime.op import Op
from rtkernels.runtime.sizes import gcd, of_sizes
from rtkernels.runtime.spec import Array, Spec
from rtkernels.runtime.tree import Bundle

__all__ = [
    "ALL_FLOATS",
    "FLOATS",
    "HALVES",
    "HOPPER",
    "INDICES",
    "A",
    "A_co",
    "Array",
    "Bundle",
    "CacheOrA",
    "DType",
    "Device",
    "Feature",
    "Implementation",
    "Kernel",
    "Launch",
    "Op",
    "Ranking",
    "Slower",
    "Spec",
    "TensorMap",
    "Updated",
    "choose",
    "gcd",
    "of_sizes",
]
