"""Our kernels inside a Hugging Face model. torch and transformers load on first use."""

from typing import Any

__all__ = ["patch"]


def patch(model: Any) -> Any:
    """Put our attention, norms, rope, gated activation and experts into a loaded model, in place.

    Its `state_dict` stays as it was, and other models are not affected. It can no longer be
    trained. A model that cannot be patched raises `ValueError` and is left unchanged.

    Args:
        model: A float16 or bfloat16 model of transformers 5.17 or later, on one device. Its
            `model_type` is llama, mistral, mixtral, qwen2, qwen3, qwen3_moe, gemma2 or gpt_oss.

    Returns:
        `model`.

    Example:
        >>> import torch, transformers
        >>> sizes = dict(hidden_size=128, num_attention_heads=2, num_hidden_layers=1, vocab_size=9)
        >>> model = transformers.LlamaModel(transformers.LlamaConfig(**sizes)).bfloat16()
        >>> rk.transformers.patch(model).config._attn_implementation
        'rtkernels'
    """
    from rtkernels.transformers import _patching

    _patching.patch(model)
    return model
