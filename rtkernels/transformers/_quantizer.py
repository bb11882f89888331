"""Our entry in transformers' quantizer interface.

transformers builds the model and loads what is not quantized. The parameters of a quantized
checkpoint are hidden from it meanwhile, and read one by one afterwards. Those of a 16-bit one are
quantized as it hands them over. Either way, only one is ever held in a larger form.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

import rtkernels as rk
from rtkernels import checkpoints
from rtkernels.transformers import _experts
from rtkernels.transformers._attention import NAME
from rtkernels.transformers._locating import Located, Locator
from rtkernels.transformers._quantized import QuantizedExperts, install

_CACHE_SCALES = r"\.([kvq]|kv|prob)_(scale|zero_point)$"  # the cache keeps 16 bits
# A parent that would have its child's weight dequantized at each call. Mamba's does so to train.
_READS_WEIGHT = r"(?<!outproj_weight=)self\.{}\.weight(?!\.(dtype|device))"
_ROUTERS = ("gate", "router")
_GROUP = 32
_ELEMENT_BYTES = dict(e4m7=1.5, e4m3=1, e5m2=1, int8=1)


class Source(NamedTuple):
    """A checkpoint's quantized weights, and a function that reads one of their tensors."""

    weights: dict[str, checkpoints.StoredWeight]
    fetch: checkpoints.Fetch


@register_quantization_config(NAME)
class Settings(QuantizationConfigMixin):
    """Either `open_source`, which takes the checkpoint's files, or a `format` to quantize to."""

    def __init__(
        self,
        device: torch.device,
        open_source: Callable[[list[str]], Source] | None = None,
        format: rk.Format | None = None,
    ) -> None:
        self.quant_method, self.device = NAME, device
        self.open_source, self.format = open_source, format

    def to_dict(self) -> dict[str, Any]:
        return dict(quant_method=NAME)

    def __deepcopy__(self, memo: Any) -> "Settings":
        return self  # transformers copies configs, and this one may hold an open file


@register_quantizer(NAME)
class Quantizer(HfQuantizer):
    is_trainable, is_compileable = False, True

    def __init__(self, quantization_config: Settings, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._to_quantize: set[str] = set()
        self._hidden: dict[str, Located] = {}
        self._source: Any = None

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        """The kernels' layout is no format to keep."""
        return False

    def update_device_map(self, device_map: Any) -> Any:
        return {"": self.quantization_config.device} if device_map is None else device_map

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("device_map offloads modules; quantized ones must all be on GPUs")

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._to_quantize

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if param_name not in self._to_quantize:
            return param.element_size()
        return _ELEMENT_BYTES.get(self.quantization_config.format.element, 0.5)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self._to_quantize, self.quantization_config.format)

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if self.quantization_config.open_source is None:
            self._to_quantize = set(_worth_quantizing(model, self.quantization_config.format))
            if not self._to_quantize:
                raise ValueError(f"quantize finds no layer of {type(model).__name__} to take")
            return
        self._source = self.quantization_config.open_source(options["checkpoint_files"])
        locator = Locator(model)
        self._hidden = locator.locate(self._source.weights)
        for target, located in self._hidden.items():
            _hide(model, target, located.bits)
        tensors = (name for stored in self._source.weights.values() for name in stored.tensors)
        names = {*self._hidden, *(locator.renamed(name)[0] for name in tensors)}
        unread = [*set(map(_pattern_of_owner, names)), _CACHE_SCALES]
        for kind, patterns in ("missing", ["_reserved$"]), ("unexpected", unread):
            attribute = f"_keys_to_ignore_on_load_{kind}"
            setattr(model, attribute, {*(getattr(model, attribute) or ()), *patterns})

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for target, located in tqdm(self._hidden.items(), desc="Loading quantized weights"):
            try:
                _load(model, target, located, self._source.fetch)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{target}: {error}") from None
        for module in model.modules():
            if isinstance(module, QuantizedExperts):
                module._finish()
        self._hidden, self._source, self.quantization_config.open_source = {}, None, None
        return model


def _pattern_of_owner(name: str) -> str:
    """Matches the tensors of its module in any layer or expert, so that the patterns are few."""
    return re.sub(r"\d+", r"\\d+", re.escape(name.rpartition(".")[0])) + r"\."


def _owner(model: Module, parameter: str) -> tuple[Any, str]:
    path, _, name = parameter.rpartition(".")
    return model.get_submodule(path), name


def _can_stay_quantized(model: Module, parameter: str) -> bool:
    module, name = _owner(model, parameter)
    if _experts.is_on_interface(module):
        is_normed = getattr(module, "has_post_expert_norm", False)
        return name in _experts.matrix_names(module) and not is_normed
    kind = getattr(module, "_original", type(module))
    if name != "weight" or kind.forward not in (torch.nn.Linear.forward, Conv1D.forward):
        return False
    parent, child = _owner(model, parameter.removesuffix(".weight"))
    return not re.search(_READS_WEIGHT.format(child), _source_code(parent.__class__))


@functools.cache
def _source_code(kind: Any) -> str:
    try:
        return inspect.getsource(kind)
    except (OSError, TypeError):
        return ""


def _worth_quantizing(model: Any, format: rk.Format) -> list[str]:
    """All matrices but routers, tied ones and those in float32. The head is never rounded."""
    head = None if format == rk.LOSSLESS else model.get_output_embeddings()
    tied = model.all_tied_weights_keys
    kept = {*(model._keep_in_fp32_modules or ()), *_ROUTERS}
    return [
        name
        for name, parameter in model.named_parameters()
        if _can_stay_quantized(model, name)
        and _owner(model, name)[0] is not head
        and name not in (*tied, *tied.values())
        and not kept & set(name.split("."))
        and min(parameter.shape[-2:]) >= _GROUP
        and _as_rows(_owner(model, name)[0], parameter).shape[-1] % _GROUP == 0
    ]


def _as_rows(module: Module, matrix: torch.Tensor) -> torch.Tensor:
    """Between a module's own order of axes and `[..., out_features, in_features]`."""
    is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    return matrix.mT if is_transposed else matrix


class _Quantize(ConversionOps):
    def __init__(self, names: set[str], format: rk.Format) -> None:
        self.names, self.format = names, format

    def convert(self, tensors: Any, model: Any, missing_keys: Any, **_: Any) -> dict[str, Any]:
        for parameter in self.names & tensors.keys():
            (module, name), value = _owner(model, parameter), tensors[parameter]
            matrix = _as_rows(module, value[0] if isinstance(value, list) else value).contiguous()
            weight = rk.quantize(matrix, self.format)
            if weight.values is not matrix:  # a lossless one may stay as it is
                install(module, name, weight)
                missing_keys.discard(parameter)
                del tensors[parameter]
        return tensors


def _hide(model: Any, target: str, bits: int) -> None:
    """In the parameter's place, a buffer claims its room and learns its device."""
    module, name = _owner(model, target)
    model.all_tied_weights_keys.pop(target, None)
    if target in model.all_tied_weights_keys.values():
        raise ValueError(f"{target} is quantized and another parameter is tied to it")
    hidden = module.__dict__[name] = module._parameters.pop(name).detach()
    hidden._is_hf_initialized = module._is_hf_initialized = True
    room = torch.empty(hidden.numel() * bits // 8, dtype=torch.uint8, device="meta")
    module.register_buffer(f"{name}_reserved", room)


def _load(model: Any, target: str, located: Located, fetch: checkpoints.Fetch) -> None:
    module, name = _owner(model, target)
    device, hidden = module._buffers.pop(f"{name}_reserved").device, module.__dict__[name]
    weight = located.read(lambda tensor: fetch(tensor).to(device, copy=True))
    if weight.shape != (expected := tuple(_as_rows(module, hidden).shape)):
        raise ValueError(f"the checkpoint has shape {weight.shape}, and the config {expected}")
    if _can_stay_quantized(model, target):
        install(module, name, weight, **dict(is_split=True) if located.is_split else {})
    else:
        dense = _as_rows(module, rk.dequantize(weight, dtype=hidden.dtype)).contiguous()
        del module.__dict__[name]
        module.register_parameter(name, torch.nn.Parameter(dense))
