"""A GGUF model as a config and tensors of transformers. The gguf package parses its files."""

import functools
import re
from typing import Any

import gguf
import numpy as np
import torch
import transformers

import rtkernels as rk
from rtkernels.checkpoints import StoredWeight, gguf_blocks
from rtkernels.transformers._quantizer import Source

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3moe": "Qwen3MoeForCausalLM",
}
SETTINGS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "vocab_size": "vocab_size",
}
EXPERT_SETTINGS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
LLAMA3_ROPE = dict(low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192)
MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.experts.all.{x}_proj" for x in ("gate", "up", "down")},
}
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
EMBEDDING = "model.embed_tokens.weight"


class GgufModel:
    def __init__(self, paths: list[str]) -> None:
        readers, path = list(map(_open, paths)), paths[0]
        self._fields = readers[0].fields
        self._architecture = self._field("general.architecture")
        if self._architecture not in ARCHITECTURES:
            known = ", ".join(ARCHITECTURES)
            raise ValueError(f"{path} has the architecture {self._architecture}; expected {known}")
        if (count := self._field("split.count") or 1) != len(paths):
            raise ValueError(f"{path} is one of {count} parts; expected the names that they had")
        tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self._rope_divisors = tensors.pop("rope_freqs.weight", None)
        self._tensors = {_parameter_name(tensor): tensor for tensor in tensors.values()}
        self.config = self._read_config()

    def _field(self, key: str) -> Any:
        return self._fields[key].contents() if key in self._fields else None

    def _read_config(self) -> Any:
        prefix, has_experts = f"{self._architecture}.", self._architecture == "qwen3moe"
        found = {
            k.removeprefix(prefix): self._field(k) for k in self._fields if k.startswith(prefix)
        }
        names = SETTINGS | (EXPERT_SETTINGS if has_experts else {})
        for key, value in found.items():
            if value and key not in (*names, *HEAD_SIZES, *ROPE):
                raise ValueError(f"the file has {prefix}{key} = {value}, which is not implemented")
        sizes = {name: found[key] for key, name in names.items() if key in found}
        head_dims = {found[key] for key in HEAD_SIZES if key in found}
        if len(head_dims) > 1:
            raise ValueError(f"the file's {', '.join(HEAD_SIZES)} differ; expected one size")
        head_dim = min(head_dims, default=sizes["hidden_size"] // sizes["num_attention_heads"])
        sizes.setdefault("num_key_value_heads", sizes["num_attention_heads"])
        sizes["vocab_size"] = int(self._tensors[EMBEDDING].shape[-1])
        stops = [self._field(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
        model = ARCHITECTURES[self._architecture]
        return getattr(transformers, model).config_class(
            **sizes,
            **dict(norm_topk_prob=True) if has_experts else {},
            architectures=[model],
            head_dim=head_dim,
            rope_parameters=self._rope(found, head_dim),
            tie_word_embeddings="lm_head.weight" not in self._tensors,
            attention_bias="model.layers.0.self_attn.o_proj.bias" in self._tensors,
            bos_token_id=self._field("tokenizer.ggml.bos_token_id"),
            eos_token_id=[token for token in stops if token is not None] or None,
        )

    def _rope(self, found: dict[str, Any], head_dim: int) -> dict[str, Any]:
        rope = {"rope_theta": 1e4} | {
            name: found[key] for key, name in ROPE.items() if key in found
        }
        if rope.setdefault("rope_type", "none") not in ("none", "linear", "yarn"):
            raise ValueError(f"the file has rope.scaling.type = {rope['rope_type']}")
        if rope["rope_type"] == "none":
            rope = dict(rope_type="default", rope_theta=rope["rope_theta"])
        if self._rope_divisors is None:
            return rope
        divisors, theta = self._rope_divisors.data, rope["rope_theta"]
        llama3 = rope | LLAMA3_ROPE | dict(rope_type="llama3", factor=float(divisors.max()))
        stretched = rk.rope_frequencies(head_dim, theta=theta, scaling=llama3)
        if not np.allclose(rk.rope_frequencies(head_dim, theta=theta) / stretched, divisors, 1e-4):
            raise ValueError("the file's rope_freqs.weight is not Llama 3's, the only one known")
        return llama3

    def _fetch(self, name: str) -> torch.Tensor:
        """Floats, or rows of bytes. Llama's rows of q and k are put back in transformers' order."""
        tensor = self._tensors[name]
        data = torch.from_numpy(np.array(tensor.data))
        data = data.view(FLOATS.get(tensor.tensor_type.name, torch.uint8))
        if self._architecture == "llama" and re.search(r"\.[qk]_proj\.", name):
            data = (
                data.unflatten(0, (-1, self.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            )
        return data

    def _read(self, name: str, fetch: Any) -> rk.Quantized:
        return gguf_blocks.read_blocks(fetch(name), self._tensors[name].tensor_type.name)

    def source(self) -> Source:
        weights = {
            name: StoredWeight((name,), blocks[1], functools.partial(self._read, name))
            for name, tensor in self._tensors.items()
            if (blocks := gguf_blocks.TYPES.get(tensor.tensor_type.name)) and name != EMBEDDING
        }
        return Source(weights, self._fetch)

    def dense_tensors(self, dtype: torch.dtype, device: torch.device) -> dict[str, torch.Tensor]:
        """Those that are not quantized, and the embedding, whose rows are only looked up."""
        tensors = {
            n: self._fetch(n) for n, t in self._tensors.items() if t.tensor_type.name in FLOATS
        }
        if experts := [name for name in tensors if ".experts.all." in name]:
            raise ValueError(f"{experts[0]} is not quantized; load the model's safetensors instead")
        if EMBEDDING not in tensors:
            embedding = self._read(EMBEDDING, lambda name: self._fetch(name).to(device))
            tensors[EMBEDDING] = rk.dequantize(embedding, dtype=dtype)
        return tensors


def _open(path: str) -> Any:
    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError) as error:
        message = f"cannot read {path} ({error}); is it cut short, or a Git LFS pointer?"
        raise ValueError(message) from None


def _parameter_name(tensor: Any) -> str:
    found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", tensor.name)
    if found is None or found[2] not in MODULES:
        raise ValueError(f"the file has the tensor {tensor.name}, which is not implemented")
    if tensor.tensor_type.name not in (*FLOATS, *gguf_blocks.TYPES):
        known = ", ".join([*gguf_blocks.TYPES, *FLOATS])
        raise ValueError(f"{tensor.name} is {tensor.tensor_type.name}; expected {known}")
    layer = "" if found[1] is None else f"model.layers.{found[1]}."
    return f"{layer}{MODULES[found[2]]}.{found[3]}"
