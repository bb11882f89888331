"""The facts about a GPU that decide which kernel and tiles an op chooses."""

import dataclasses
import enum

from rtkernels.runtime import settings
from rtkernels.runtime.errors import DeviceError

KIB = 1024
MIB = 1024 * KIB
PORTABLE_SHARED_BYTES = 99 * KIB
RESERVED_SHARED_BYTES = KIB  # of an SM's, for each of its blocks
MIN_SM_WARPS = 8  # two for each scheduler, so that one multiplies while the other waits


class Feature(enum.Flag):
    """What a GPU can do beyond sm_80. Test for some with `in device.features`.

    Attributes:
        tma: The Tensor Memory Accelerator (TMA), and mbarriers that count bytes.
        clusters: Thread block clusters and distributed shared memory.
        wgmma: Hopper's warpgroup products, and `setmaxnreg`.
        fp8_mma: `mma.sync` on FP8, where it is not emulated.
        block_scaled_mma: `mma.sync` that applies the scales of MXFP8, MXFP4 and NVFP4.
        large_clusters: Clusters of SMs like an H100's, with 228 KB of shared memory each.
        dependent_launch: Programmatic dependent launch (PDL).
    """

    tma = enum.auto()
    clusters = enum.auto()
    wgmma = enum.auto()
    fp8_mma = enum.auto()
    block_scaled_mma = enum.auto()
    dependent_launch = enum.auto()
    large_clusters = enum.auto()


NO_FEATURES = Feature(0)
HOPPER = Feature.tma | Feature.clusters | Feature.wgmma
"""What `Device.hopper` stands for. A kernel in `sm90/` asks for all of it, or if it uses only
clusters for `large_clusters`: its thresholds were measured on such SMs."""

# Only a target that ends in `a` has these, and no other generation can stand in for them.
_OF_ONE_GENERATION = Feature.wgmma | Feature.block_scaled_mma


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
        features: Each `Feature` that kernels may use. It follows from `capability` and `hopper`.
    """

    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int
    l2_bytes: int
    hopper: bool = False
    features: Feature = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        features = HOPPER if self.hopper else NO_FEATURES
        if self.capability >= 90:
            features |= Feature.dependent_launch
        if self.capability >= 100:
            features |= Feature.tma | Feature.clusters
        if Feature.clusters in features and not self.has_small_sms:
            features |= Feature.large_clusters
        if self.capability == 89:
            features |= Feature.fp8_mma
        if self.capability // 10 == 12:
            features |= Feature.fp8_mma | Feature.block_scaled_mma
        object.__setattr__(self, "features", features)

    @property
    def shared_bytes_per_sm(self) -> int:
        """The shared memory that an SM's blocks divide. Each takes 1 KB more than it asks for."""
        return self.shared_bytes + RESERVED_SHARED_BYTES

    @property
    def has_small_sms(self) -> bool:
        """Whether an SM has only 100 KB of shared memory, as on sm_86, sm_89 and sm_120."""
        return self.shared_bytes <= PORTABLE_SHARED_BYTES

    def holds_enough_warps(self, block_warps: int, block_bytes: int) -> bool:
        """Whether an SM has the shared memory for eight warps in such blocks."""
        blocks = self.shared_bytes_per_sm // (block_bytes + RESERVED_SHARED_BYTES)
        return blocks * block_warps >= MIN_SM_WARPS

    @property
    def target(self) -> str:
        """The architecture that kernels are compiled for, with an `a` if its features need one."""
        return f"sm_{self.capability}{'a' if self.features & _OF_ONE_GENERATION else ''}"


class _WithoutBlockScales(Device):
    """sm_120, as far as another card can stand in for it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "features", self.features & ~Feature.block_scaled_mma)


_H100 = Device("H100", 90, 132, 227 * KIB, 50 * MIB, hopper=True)

TYPICAL_DEVICES = {
    "sm_80": Device("A100", 80, 108, 163 * KIB, 40 * MIB),
    "sm_86": Device("A10", 86, 72, PORTABLE_SHARED_BYTES, 6 * MIB),
    "sm_89": Device("L40S", 89, 142, PORTABLE_SHARED_BYTES, 96 * MIB),
    "sm_90": _H100,
    "sm_90a": _H100,
    "sm_100": Device("B200", 100, 148, 227 * KIB, 126 * MIB),
    "sm_120": Device("RTX 5090", 120, 170, PORTABLE_SHARED_BYTES, 96 * MIB),
}
"""One card per target, to simulate, to stand in for, or to plan for without a GPU."""


def requested_device() -> Device | None:
    """The card that `RTKERNELS_TARGET` names."""
    target = settings.target()
    if target and target not in TYPICAL_DEVICES:
        expected = ", ".join(TYPICAL_DEVICES)
        raise DeviceError(f"RTKERNELS_TARGET is {target!r}; expected one of {expected}")
    return TYPICAL_DEVICES.get(target)


def as_requested(card: Device) -> Device:
    """`card`, less what `RTKERNELS_TARGET` and `RTKERNELS_PORTABLE` take away."""
    lesser = requested_device()
    if lesser and lesser.capability != card.capability:
        card = stand_in(card, lesser)
    return dataclasses.replace(card, hopper=False) if settings.portable() else card


def stand_in(card: Device, lesser: Device) -> Device:
    """`card` with the features and shared memory of `lesser`. It keeps its SMs and its L2.

    Hopper has all that our kernels use of later cards, but for block-scaled products.
    """
    if min(lesser.capability, _H100.capability) > card.capability:
        lack = "is of an earlier generation"
    elif lesser.hopper and not card.hopper:
        lack = "has no wgmma"
    elif lesser.shared_bytes > card.shared_bytes:
        lack = "has less shared memory"
    else:
        name = f"{card.name} as sm_{lesser.capability}"  # and so with a tuning file of its own
        kind = _WithoutBlockScales if Feature.block_scaled_mma in lesser.features else Device
        sizes = card.multiprocessors, lesser.shared_bytes, card.l2_bytes
        return kind(name, lesser.capability, *sizes, lesser.hopper)
    raise DeviceError(
        f"RTKERNELS_TARGET asks for sm_{lesser.capability}, but {card.name} ({card.target}) {lack};"
        " only the simulator can be any card"
    )
