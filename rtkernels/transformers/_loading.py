"""`load`: finds out what a folder holds, and has transformers load it."""

import copy
import functools
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file, is_accelerate_available

import rtkernels as rk
from rtkernels import checkpoints
from rtkernels.transformers._quantizer import Settings, Source
from rtkernels.transformers._replacement import HALVES

FORMATS = {
    "lossless": rk.LOSSLESS,
    "fp8": rk.FP8_ROW,
    "int8": rk.INT8_ROW,
    "int4": rk.Format("int4", (1, 64), "float16", zero_point=True),
    "nvfp4": rk.NVFP4,
    "mxfp4": rk.MXFP4,
}
# Files in which older releases of the tools kept their settings, and the method of each.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "force_download")
_OWN_OPTIONS = ("quantization_config", "output_loading_info", "state_dict")
_SCALE_WORDS = ("weight_scale", "qweight", "weight_packed")


def locate(name: Any, gguf_file: str | None = None) -> tuple[str, str | None]:
    """A folder or a name on the hub, and the GGUF file in it that is meant, if any."""
    path, gguf_file = Path(name).expanduser(), gguf_file and _gguf_parts(gguf_file)[0]
    if path.is_file():
        if path.suffix != ".gguf":
            raise ValueError(f"{path} is a file; expected a folder, a GGUF file or a name")
        return str(path.parent), _gguf_parts(path.name)[0]
    if not path.is_dir():
        if path.is_absolute() or str(name).startswith("."):
            raise FileNotFoundError(f"there is no {path}")
        return str(name), gguf_file
    files = sorted({_gguf_parts(file.name)[0] for file in path.glob("*.gguf")})
    if gguf_file is None and files and not any(path.glob("model*.safetensors")):
        if len(files) > 1:
            raise ValueError(f"{path} holds {', '.join(files)}; name one of them")
        gguf_file = files[0]
    return str(path), gguf_file


def _gguf_parts(file: str) -> list[str]:
    """All files of a split model, from the name of any. The first has the settings."""
    if not (found := re.fullmatch(r"(.+)-\d{5}-of-(\d{5})\.gguf", file)):
        return [file]
    return [f"{found[1]}-{part + 1:05}-of-{found[2]}.gguf" for part in range(int(found[2]) or 1)]


def load(name: Any, quantize: Any, options: dict[str, Any]) -> Any:
    if not isinstance(quantize, rk.Format | None) and quantize not in list(FORMATS):
        raise ValueError(f"quantize is {quantize!r}; expected a Format or {', '.join(FORMATS)}")
    if refused := [key for key in _OWN_OPTIONS if options.pop(key, None)]:
        raise ValueError(f"load does not take {refused[0]}; use from_pretrained and patch")
    folder, gguf_file = locate(name, options.pop("gguf_file", None))
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    device = (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
    source: Any
    if gguf_file is None:
        config = _config(folder, options, hub)
        stored = _take_quantization_config(config, folder, hub)
        source = stored and functools.partial(_open_safetensors, checkpoints.read_config(stored))
    else:
        from rtkernels.transformers._gguf import GgufModel

        file = GgufModel([cached_file(folder, part, **hub) for part in _gguf_parts(gguf_file)])
        config, source = copy.deepcopy(options.pop("config", file.config)), lambda _: file.source()
    if source and quantize is not None:
        raise ValueError(f"quantize is {quantize!r}, but {name} is quantized already")
    dtype = _dtype(options.pop("dtype", options.pop("torch_dtype", None)), config)
    format = FORMATS.get(quantize, quantize)
    if format == rk.LOSSLESS and dtype != torch.bfloat16:
        raise ValueError(f"the model is {dtype}; lossless weights need bfloat16")
    config.update({key: options.pop(key) for key in list(options) if hasattr(config, key)})
    options["dtype"] = dtype
    if source or quantize is not None:
        options["quantization_config"] = Settings(device, source or None, format)
    elif is_accelerate_available():
        options.setdefault("device_map", device)
    if gguf_file is not None:
        options["state_dict"] = file.dense_tensors(dtype, device)
        options["generation_config"] = transformers.GenerationConfig.from_model_config(config)

    model = _from_pretrained(None if gguf_file else folder, config, options)
    is_placed = "quantization_config" in options or "device_map" in options
    model = rk.transformers.patch(model if is_placed else model.to(device))
    if attention := options.get("attn_implementation"):
        model.set_attn_implementation(attention)
    if experts := options.get("experts_implementation"):
        model.set_experts_implementation(experts)
    return model


def _config(folder: str, options: dict[str, Any], hub: dict[str, Any]) -> Any:
    given = options.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given)
    trust = options.get("trust_remote_code", False)
    return transformers.AutoConfig.from_pretrained(given or folder, trust_remote_code=trust, **hub)


def _take_quantization_config(config: Any, folder: str, hub: Any) -> dict[str, Any] | None:
    """Removes it, lest transformers look for the package that wrote it."""
    holders = config, config.get_text_config(decoder=True)
    found = [
        vars(c).pop(key, None)
        for c in holders
        for key in ("quantization_config", "compression_config")
    ]
    if stored := next(filter(None, found), None):
        return {"quant_method": "modelopt"} | stored if "quant_algo" in stored else stored
    for name, method in SIDE_FILES.items():
        if path := cached_file(folder, name, _raise_exceptions_for_missing_entries=False, **hub):
            try:
                return {"quant_method": method} | json.loads(Path(path).read_bytes())
            except ValueError as error:
                raise ValueError(f"cannot read {path}: {error}") from None
    return None


def _dtype(asked: Any, config: Any) -> torch.dtype:
    if asked in (None, "auto"):
        return config.dtype if config.dtype in HALVES else torch.bfloat16
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if dtype not in HALVES:
        raise ValueError(f"dtype is {asked!r}; expected float16 or bfloat16")
    return dtype


def _open_safetensors(scheme: Any, paths: list[str]) -> Source:
    file_of: dict[str, Any] = {}
    for path in paths:
        if not path.endswith(".safetensors"):
            raise ValueError(f"quantized weights are in {path}; expected safetensors files")
        file = safe_open(path, "pt")
        file_of |= dict.fromkeys(file.keys(), file)
    weights = checkpoints.find_weights(scheme, file_of)
    read = {tensor for stored in weights.values() for tensor in stored.tensors}
    for name in file_of.keys() - read:
        if (dtype := file_of[name].get_slice(name).get_dtype()).startswith(("F8", "F4", "I8")):
            raise ValueError(f"{name} is {dtype}, but has no scales that rtkernels reads")
    return Source(weights, lambda name: file_of[name].get_tensor(name))


def _from_pretrained(folder: str | None, config: Any, options: dict[str, Any]) -> Any:
    named = getattr(transformers, (config.architectures or [""])[0], None)
    is_custom = options.get("trust_remote_code") and getattr(config, "auto_map", None)
    loader = transformers.AutoModelForCausalLM if named is None or is_custom else named
    options = dict(use_kernels=False, output_loading_info=True) | options
    try:
        model, info = loader.from_pretrained(folder, config=config, **options)
    except (SafetensorError, json.JSONDecodeError) as error:
        damaged = next(filter(_is_damaged, Path(folder or "").glob("*.safetensors*")), folder)
        message = f"cannot read {damaged} ({error}); is it cut short, or a Git LFS pointer?"
        raise ValueError(message) from None
    if missing := sorted(info["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
    unread = [key for key in info["unexpected_keys"] if any(w in key for w in _SCALE_WORDS)]
    if unread:
        raise ValueError(f"the checkpoint has {min(unread)}, but no quantization_config for it")
    return model


def _is_damaged(path: Path) -> bool:
    try:
        json.loads(path.read_bytes()) if path.suffix == ".json" else safe_open(path, "pt")
    except (SafetensorError, ValueError):
        return True
    return False
