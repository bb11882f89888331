"""A vLLM load format whose random weights are the same in every server, and of a trained size."""

import logging
import zlib
from typing import Any

import torch

# The layers of a mixture take turns among so many sets of experts, so that two servers fit on a
# GPU. One set is 20 times the size of L2, so every layer still reads its weights from memory.
EXPERT_SETS = 3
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


def register() -> None:
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    builds = logging.getLogger("rtkernels")
    builds.setLevel(logging.INFO)
    builds.addHandler(logging.StreamHandler())

    @register_model_loader("random")
    class RandomWeights(DummyModelLoader):
        def create_model(self, *args: Any, **options: Any) -> Any:
            made: dict[str, list[torch.Tensor]] = {"w13_weight": [], "w2_weight": []}

            def share(module: Any, name: str, parameter: Any) -> None:
                if (earlier := made.get(name)) is not None:
                    if len(earlier) >= EXPERT_SETS:
                        parameter.data = earlier[-EXPERT_SETS]
                    earlier.append(parameter.data)

            with torch.nn.modules.module.register_module_parameter_registration_hook(share):
                return super().create_model(*args, **options)

        def load_weights(self, model: Any, model_config: Any) -> None:
            for prefix, module in model.named_modules():
                fan_in = getattr(module, "input_size", 1)
                for name, parameter in module.named_parameters(prefix, recurse=False):
                    _fill(name, parameter.data, fan_in)
