"""Builds a model from a Hugging Face checkpoint, or from its config alone."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open

import rtkernels as rk

from .arrays import finish_queued_work, upload
from .model import Array, Layer, Model, Weight

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
FORMATS = {
    "fp8": rk.FP8_ROW,
    "int4": rk.Format("int4", (1, 64), "float16", zero_point=True),
    "nvfp4": rk.NVFP4,
}
PLAIN_ROPE = {"rope_type": "default"}

Config = dict[str, Any]
Reader = Callable[[str, tuple[int, ...]], np.ndarray]
"""Gives the tensor of a name and shape."""


def find(name: str, *, with_weights: bool = True) -> Path:
    """A folder as it is, or the folder that a model of the hub was downloaded to."""
    if Path(name).is_dir():
        return Path(name)
    patterns = ["*config.json", "tokenizer.json", "*.jinja"] + with_weights * ["model*.safetensors"]
    return Path(snapshot_download(name, allow_patterns=patterns))


def read_config(folder: Path) -> Config:
    config = json.loads((folder / "config.json").read_text("utf-8"))
    if config.get("model_type") not in FAMILIES:
        raise ValueError(f"model_type is {config.get('model_type')}; expected one of {FAMILIES}")
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"hidden_act is {config['hidden_act']}; expected silu")
    for feature in ("use_sliding_window", "quantization_config"):
        if config.get(feature):
            raise ValueError(f"the config has {feature}, which this example does not support")
    return config


def file_reader(folder: Path) -> Reader:
    files = [safe_open(path, "numpy") for path in folder.glob("*.safetensors")]
    file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in file_of or tuple(file_of[name].get_slice(name).get_shape()) != shape:
            raise ValueError(f"no safetensors file in {folder} holds {name} of shape {shape}")
        return file_of[name].get_tensor(name)

    return read


def random_reader(seed: int = 0) -> Reader:
    """Weights of a size that keeps the activations near 1."""
    rng = np.random.default_rng(seed)

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape, "float32") * shape[-1] ** -0.5 + ("norm" in name)

    return read


def load(config: Config, read: Reader, quantize: str | None = None) -> Model:
    """`quantize` names a format for the layers' matrices. Activations keep their 16 bits."""
    dtype = "float16" if config.get("dtype", config.get("torch_dtype")) == "float16" else "bfloat16"
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_dim = config.get("head_dim") or hidden // heads
    experts = config.get("num_experts") or config.get("num_local_experts", 0)
    attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)

    def tensor(name: str, *shape: int) -> Array:
        return upload(read(f"{name}.weight", shape), dtype)

    def rounded(weight: Array) -> Weight:
        return rk.prepare_weight(rk.quantize(weight, FORMATS[quantize])) if quantize else weight

    def stack(prefix: str, width: int, has_bias: bool, **rows: int) -> tuple[Weight, Array | None]:
        """The projections that `rows` names, one above the other, and their bias."""

        def joined(kind: str, *shape: int) -> Array:
            parts = [read(f"{prefix}.{name}_proj.{kind}", (n, *shape)) for name, n in rows.items()]
            return upload(np.concatenate(parts), dtype)

        return rounded(joined("weight", width)), joined("bias") if has_bias else None

    def each_expert(prefix: str, shape: tuple[int, int], *names: str) -> Weight:
        """As `stack`, with an axis of experts in front."""
        paths = [
            f"{prefix}.experts.{e}.{name}_proj.weight" for e in range(experts) for name in names
        ]
        matrices = upload([read(path, shape) for path in paths], dtype)
        return rounded(matrices.reshape(experts, -1, shape[1]))

    def has_experts(index: int) -> bool:
        is_dense = index in (config.get("mlp_only_layers") or ())
        return (
            experts > 0 and not is_dense and (index + 1) % config.get("decoder_sparse_step", 1) == 0
        )

    def load_layer(index: int) -> Layer:
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        q, kv = heads * head_dim, kv_heads * head_dim
        has_qkv_bias = attention_bias or config["model_type"] == "qwen2"
        qkv, qkv_bias = stack(attention, hidden, has_qkv_bias, q=q, k=kv, v=kv)
        output, output_bias = stack(attention, q, attention_bias, o=hidden)
        router = gate_up_bias = down_bias = None
        if has_experts(index):
            router, width = tensor(f"{mlp}.gate", experts, hidden), config["moe_intermediate_size"]
            gate_up = each_expert(mlp, (width, hidden), "gate", "up")
            down = each_expert(mlp, (hidden, width), "down")
        else:
            gate_up, gate_up_bias = stack(mlp, hidden, mlp_bias, gate=inner, up=inner)
            down, down_bias = stack(mlp, inner, mlp_bias, down=hidden)
        layer = Layer(
            *(tensor(f"{prefix}.input_layernorm", hidden), qkv, output),
            *(tensor(f"{prefix}.post_attention_layernorm", hidden), gate_up, down),
            *(qkv_bias, output_bias, gate_up_bias, down_bias),
            router=router,
        )
        if config["model_type"].startswith("qwen3"):
            layer.q_norm = tensor(f"{attention}.q_norm", head_dim)
            layer.k_norm = tensor(f"{attention}.k_norm", head_dim)
        return layer

    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or PLAIN_ROPE)
    inv_freq = rk.rope_frequencies(head_dim, theta=rope.get("rope_theta", 10_000.0), scaling=rope)
    embedding = tensor("model.embed_tokens", config["vocab_size"], hidden)
    model = Model(
        embedding=embedding,
        layers=[load_layer(i) for i in range(config["num_hidden_layers"])],
        final_norm=tensor("model.norm", hidden),
        head=embedding
        if config.get("tie_word_embeddings")
        else tensor("lm_head", *embedding.shape),
        inv_freq=upload(inv_freq, "float64"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=config.get("rms_norm_eps", 1e-6),
        rope_magnitude=rk.rope_magnitude(rope),
        experts_per_token=config.get("num_experts_per_tok", 0),
        renormalize=config.get("norm_topk_prob", False),
    )
    finish_queued_work()  # from here on, the weights are constant
    return model
