"""The numbers by which TensorRT-LLM's calls are told their variants."""

import enum

RoutingMethodType = enum.IntEnum(
    "RoutingMethodType",
    "Default Renormalize DeepSeekV3 Llama4 RenormalizeNaive TopK Unspecified",
    start=0,
)
GatedActType = enum.IntEnum("GatedActType", "SwiGlu GeGlu", start=0)
WeightLayout = enum.IntEnum("WeightLayout", "MajorK MajorMn BlockMajorK", start=0)
ActivationType = enum.IntEnum(
    "ActivationType",
    "Gelu Relu Silu Swiglu Geglu SwigluBias Relu2 SwigluStep GegluTanh Identity Situ",
    start=0,
)
