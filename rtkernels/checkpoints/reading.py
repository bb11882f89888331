"""From a config to its scheme, and from the names of tensors to the weights that they hold."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

import rtkernels as rk
from rtkernels.checkpoints.compressed_tensors import CompressedTensors
from rtkernels.checkpoints.floating import Fp8, ModelOpt, Mxfp4
from rtkernels.checkpoints.integer import Awq, Gptq
from rtkernels.checkpoints.scheme import Config, Scheme, choice

SCHEMES: dict[str, type[Scheme]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
Fetch = Callable[[str], torch.Tensor]
"""Gives the tensor of a name, on the device that the weight is for."""


class StoredWeight(NamedTuple):
    tensors: tuple[str, ...]  # the names of all that belong to it
    bits: int
    read: Callable[[Fetch], rk.Quantized]  # [out_features, in_features], or a stack of them


def read_config(config: Config) -> Scheme:
    """Raises a `ValueError` that names any method, key or value that is not implemented."""
    try:
        return SCHEMES[choice(config, "quant_method", SCHEMES)](config)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"quantization_config is malformed ({error!r}): {config}") from None


def find_weights(scheme: Scheme, names: Iterable[str]) -> dict[str, StoredWeight]:
    """The quantized weights among these tensors, by the names that they would have in 16 bits."""
    groups: dict[str, dict[str, str]] = {}
    for name in names:
        parameter, tensor = scheme.split(name)
        if tensor != "bias":
            groups.setdefault(parameter, {})[tensor] = name
    weights = {}
    for parameter, group in groups.items():
        if scheme.is_quantized(group):
            if unknown := sorted(group.keys() - set(scheme.tensors)):
                raise ValueError(
                    f"the checkpoint has {group[unknown[0]]}, which is not implemented"
                )
            module = parameter.removesuffix(".weight")
            read = functools.partial(_read, scheme, module, group)
            weights[parameter] = StoredWeight(tuple(group.values()), scheme.bits(module), read)
    return weights


def _read(scheme: Scheme, module: str, group: dict[str, str], fetch: Fetch) -> rk.Quantized:
    try:
        return scheme.weight(module, {tensor: fetch(name) for tensor, name in group.items()})
    except KeyError as error:
        raise ValueError(f"the checkpoint lacks {error.args[0]} of {module}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot read {module}: {error}") from None
