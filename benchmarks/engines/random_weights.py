"""Random weights that are the same in every server, and of a trained size."""

import collections
import contextlib
import logging
import zlib
from collections.abc import Iterator
from typing import Any

import torch

# The layers take turns among so many copies of each large weight, so that several servers fit on a
# GPU. So many layers are over ten times the size of L2, so each still reads from memory.
COPIES = 3
LARGE_BYTES = 5 * 10**7
AWQ_CODE_DEVIATION = 4.6


def _fill(name: str, tensor: torch.Tensor, fan_in: int) -> None:
    noise = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    kind = name.rpartition(".")[2]
    if tensor.dtype == torch.int32:
        tensor.random_(-(2**31), 2**31, generator=noise)
        if kind == "qzeros":  # 7 or 8, the middle of the codes
            tensor.bitwise_and_(0x01111111).add_(0x77777777)
    elif kind in ("scales", "weight_scale"):
        tensor.fill_(fan_in**-0.5 / (AWQ_CODE_DEVIATION if kind == "scales" else 1))
    elif tensor.dtype == torch.float8_e4m3fn:
        tensor.copy_(torch.empty_like(tensor, dtype=torch.bfloat16).normal_(generator=noise))
    elif tensor.ndim > 1:
        tensor.normal_(0, 1 if "embed" in name else tensor.shape[-1] ** -0.5, generator=noise)
    elif kind == "weight":
        tensor.normal_(1, 0.1, generator=noise)


def _fill_all(model: Any) -> None:
    for prefix, module in model.named_modules():
        fan_in = getattr(module, "input_size", 1)
        for name, parameter in module.named_parameters(prefix, recurse=False):
            _fill(name, parameter.data, fan_in)


@contextlib.contextmanager
def _taking_turns() -> Iterator[None]:
    made = collections.defaultdict[Any, list[torch.Tensor]](list)

    def share(module: Any, name: str, parameter: Any) -> None:
        if parameter.is_cuda and parameter.is_floating_point() and parameter.nbytes > LARGE_BYTES:
            earlier = made[name, parameter.shape, parameter.dtype]
            if len(earlier) >= COPIES:
                parameter.data = earlier[-COPIES]
            earlier.append(parameter.data)

    with torch.nn.modules.module.register_module_parameter_registration_hook(share):
        yield


def _log_builds() -> None:
    builds = logging.getLogger("rtkernels")
    builds.setLevel(logging.INFO)
    builds.addHandler(logging.StreamHandler())


def register_vllm() -> None:
    """As `--load-format=random`."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    _log_builds()

    @register_model_loader("random")
    class RandomWeights(DummyModelLoader):
        @_taking_turns()
        def create_model(self, *args: Any, **options: Any) -> Any:
            return super().create_model(*args, **options)

        def load_weights(self, model: Any, model_config: Any) -> None:
            _fill_all(model)


def register_sglang() -> None:
    """In the place of `--load-format=dummy`, whose weights are too small to tell tokens apart."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    _log_builds()

    @_taking_turns()
    def create(create_model: Any, *args: Any, **options: Any) -> Any:
        return create_model(*args, **options)

    loader = "sglang.srt.model_loader.loader"
    HookRegistry.register(f"{loader}._initialize_model", create, HookType.AROUND)
    HookRegistry.register(f"{loader}.initialize_dummy_weights", _fill_all, HookType.REPLACE)
