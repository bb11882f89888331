"""The facts about a GPU that decide which kernel and tiles an op chooses."""

import dataclasses

KIB = 1024
MIB = 1024 * KIB
PORTABLE_SHARED_BYTES = 99 * KIB


@dataclasses.dataclass(frozen=True)
class Device:
    """A GPU, or the simulator, as `Op.plan` sees it.

    Attributes:
        name: The product name.
        capability: The compute capability without its dot: 80, 89, 90, ...
        multiprocessors: How many SMs it has.
        shared_bytes: The most shared memory that one block can have.
        l2_bytes: The size of the L2 cache.
        hopper: Whether kernels may use wgmma, TMA and clusters. `RTKERNELS_PORTABLE=1` clears it.
    """

    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int
    l2_bytes: int
    hopper: bool = False

    @property
    def target(self) -> str:
        """The architecture that kernels are compiled for."""
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"


TYPICAL_DEVICES = {
    device.target: device
    for device in (
        Device("A100", 80, 108, 163 * KIB, 40 * MIB),
        Device("A10", 86, 72, PORTABLE_SHARED_BYTES, 6 * MIB),
        Device("L40S", 89, 142, PORTABLE_SHARED_BYTES, 96 * MIB),
        Device("H100", 90, 132, 227 * KIB, 50 * MIB, hopper=True),
        Device("B200", 100, 148, 227 * KIB, 126 * MIB),
        Device("RTX 5090", 120, 170, PORTABLE_SHARED_BYTES, 96 * MIB),
    )
}
"""One card per target, to plan for when compiling without a GPU."""
