"""Builds a model from a Hugging Face checkpoint, or from its config alone."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub.errors import StrictDataclassError

import rtkernels as rk

from .arrays import finish_queued_work, upload
from .folder import find, open_tensors, read_json
from .model import Array, Layer, Model, Weight

__all__ = ["FORMATS", "TINY", "file_reader", "find", "load", "random_reader", "read_config"]

TINY = Path(__file__).parent / "tiny"
FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
FORMATS = {
    "lossless": rk.LOSSLESS,
    "fp8": rk.FP8_ROW,
    "int4": rk.Format("int4", (1, 64), "float16", zero_point=True),
    "nvfp4": rk.NVFP4,
}
# Keys that change the model, and the one value of each that the forward pass computes.
SUPPORTED = {
    "hidden_act": "silu",
    "is_causal": True,
    "use_sliding_window": False,
    "quantization_config": None,
    "transformers_weights": None,
}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
ROPE_CHANGES_PAST = {
    "dynamic": "max_position_embeddings",
    "longrope": "original_max_position_embeddings",
}

Config = dict[str, Any]
Reader = Callable[[str, tuple[int, ...]], np.ndarray]
"""Gives the tensor of a name and shape."""


class MissingTensorError(ValueError):
    pass


def read_config(folder: Path) -> Config:
    """With transformers' defaults for the keys that the file leaves out."""
    config = read_json(folder / "config.json")
    if folder == TINY:  # which needs no defaults, and so no transformers
        return config
    if config.get("model_type") not in FAMILIES:
        raise ValueError(f"model_type is {config.get('model_type')}; expected one of {FAMILIES}")
    for key, supported in SUPPORTED.items():
        if config.get(key) not in (None, supported):
            raise ValueError(f"the config has {key} = {config[key]}, which this example lacks")

    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder).to_dict()
    except StrictDataclassError as error:
        raise ValueError(f"{folder / 'config.json'}: {error}") from None
    if config["rope_parameters"].get("partial_rotary_factor", 1) != 1:
        raise ValueError("the config has a partial_rotary_factor, which this example lacks")
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise ValueError("the config has layer_types other than full_attention")
    return config


def file_reader(folder: Path) -> Reader:
    file_of = open_tensors(folder)

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        stored = name if name in file_of else name.removeprefix("model.")  # a model with no head
        if stored not in file_of:
            raise MissingTensorError(f"the weights in {folder} lack {name}")
        tensor = file_of[stored].get_slice(stored)
        if tuple(tensor.get_shape()) != shape or tensor.get_dtype() not in ("F16", "BF16", "F32"):
            found = f"{tensor.get_dtype()} {tensor.get_shape()}"
            raise ValueError(f"{name} in {folder} is {found}; expected floats of {list(shape)}")
        return file_of[stored].get_tensor(stored)

    return read


def random_reader(seed: int = 0) -> Reader:
    """Weights of a size that keeps the activations near 1."""
    rng = np.random.default_rng(seed)

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape, "float32") * shape[-1] ** -0.5 + ("norm" in name)

    return read


def load(config: Config, read: Reader, quantize: str | None = None) -> Model:
    """`quantize` names a format for the layers' matrices. Activations keep their 16 bits."""
    dtype = "float16" if config.get("dtype") == "float16" else "bfloat16"
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_dim = config.get("head_dim") or hidden // heads
    experts = config.get("num_local_experts") or config.get("num_experts", 0)
    family = config["model_type"]
    attention_bias = family != "qwen2" and config.get("attention_bias", False)
    mlp_bias = family == "llama" and config.get("mlp_bias", False)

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
        is_its_turn = (index + 1) % config.get("decoder_sparse_step", 1) == 0
        return family == "qwen3_moe" and experts > 0 and is_its_turn and not is_dense

    def load_layer(index: int) -> Layer:
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        q, kv = heads * head_dim, kv_heads * head_dim
        has_qkv_bias = attention_bias or family == "qwen2"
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
        if family.startswith("qwen3"):
            layer.q_norm = tensor(f"{attention}.q_norm", head_dim)
            layer.k_norm = tensor(f"{attention}.k_norm", head_dim)
        return layer

    def embedding_and_head() -> tuple[Array, Array]:
        """Where they are tied, one stands in for the other only if that is missing."""
        names, shape = ("model.embed_tokens", "lm_head"), (config["vocab_size"], hidden)
        found = []
        for name in names if config.get("tie_word_embeddings") else ():
            with contextlib.suppress(MissingTensorError):
                found.append(tensor(name, *shape))
        found = found or [tensor(name, *shape) for name in names]
        return found[0], found[-1]

    rope = {"max_position_embeddings": config.get("max_position_embeddings")}
    rope |= config.get("rope_parameters", PLAIN_ROPE)
    inv_freq = rk.rope_frequencies(head_dim, theta=rope["rope_theta"], scaling=rope)
    embedding, head = embedding_and_head()
    model = Model(
        embedding=embedding,
        layers=[load_layer(i) for i in range(config["num_hidden_layers"])],
        final_norm=tensor("model.norm", hidden),
        head=rounded(head) if quantize == "lossless" else head,
        inv_freq=upload(inv_freq, "float64"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=config.get("rms_norm_eps", 1e-6),
        rope_magnitude=rk.rope_magnitude(rope),
        max_length=rope.get(ROPE_CHANGES_PAST.get(rope["rope_type"])),
        experts_per_token=config.get("num_experts_per_tok", 0),
        renormalize=config.get("norm_topk_prob", False),
    )
    finish_queued_work()  # from here on, the weights are constant
    return model
