"""Our kernels inside a Hugging Face model. torch and transformers load on first use."""

import importlib
import sys
from typing import Any, TypeVar

from rtkernels.transformers._report import Report

__all__ = ["Report", "load", "patch", "report", "unpatch"]

_OLDEST = (5, 17)
Model = TypeVar("Model")


def load(name: Any, *, quantize: Any = None, **options: Any) -> Any:
    """A patched model of transformers on the GPU, whose quantized weights stay quantized.

    docs/transformers.md lists the formats. A method, key or tensor that is not implemented raises
    a `ValueError` that names it, before any weight is read.

    Args:
        name: A name on the Hugging Face hub, a folder, or a GGUF file.
        quantize: For a 16-bit model, a `Format` to round its layers' matrices to, or "fp8", "int8",
            "int4", "nvfp4" or "mxfp4". "lossless" keeps every bit of bfloat16 in less memory.
        options: For `from_pretrained`, such as `dtype`, `device_map`, `revision` and `gguf_file`.
    """
    return _load("_loading").load(name, quantize, options)


def patch(model: Model) -> Model:
    """Put our kernels into a loaded model, in place, wherever a probe shows that they fit.

    Its parameters keep their names and values, hooks and adapters keep their effect, and what is
    not recognised stays as it is. It cannot be trained until `unpatch`.

    Args:
        model: Any model of transformers 5.17 or later, or a module that holds one. Attention and
            products are replaced only in float16 and bfloat16.

    Returns:
        `model`.

    Example:
        >>> import torch, transformers
        >>> sizes = dict(hidden_size=128, num_attention_heads=2, num_hidden_layers=1, vocab_size=9)
        >>> model = transformers.LlamaModel(transformers.LlamaConfig(**sizes)).bfloat16()
        >>> rk.transformers.report(rk.transformers.patch(model)).replaced["layers.0"]
        'a fused decoder layer'
    """
    _load("_patching").patch(model)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place. Weights that `load` kept quantized stay so.

    Returns:
        `model`.
    """
    _load("_patching").unpatch(model)
    return model


def report(model: Any) -> Report:
    """Which of a model's modules run our kernels, and why the others do not."""
    result = Report({}, {})
    for name, is_ours, note in _load("_patching").outcomes(model):
        (result.replaced if is_ours else result.left)[name] = note
    return result


def _is_recent(version: str) -> bool:
    return tuple(map(int, version.split(".")[:2])) >= _OLDEST


def _load(name: str) -> Any:
    try:
        version = importlib.import_module("transformers").__version__
        importlib.import_module("torch")
    except ImportError as error:
        raise ImportError(f"{error}; install rtkernels[transformers]") from None
    if not _is_recent(version):
        raise ImportError(f"transformers is {version}; expected {_OLDEST[0]}.{_OLDEST[1]} or later")
    importlib.import_module("transformers.modeling_utils")  # which calls _register
    return importlib.import_module(f"{__name__}.{name}")


def _register() -> None:
    """Runs when transformers' models are first imported, or with this package if that is later."""
    if _is_recent(sys.modules["transformers"].__version__):
        importlib.import_module(f"{__name__}._interfaces")
