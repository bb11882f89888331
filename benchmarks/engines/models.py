"""The shapes of the models that are timed, and the workloads of the rows."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Its cache has a fixed size, so that several servers fit on one GPU."""

    name: str
    config: dict[str, Any]
    cache_gib: float
    has_fp8_cache: bool = False
    is_lossless: bool = False

    @property
    def cache_tokens(self) -> int:
        """Those that fill the cache of a model with GQA."""
        layers, heads = self.config["num_hidden_layers"], self.config["num_key_value_heads"]
        width = self.config["hidden_size"] // self.config["num_attention_heads"]
        codes = 2 * layers * heads * self.config.get("head_dim", width)
        return int(self.cache_gib * 2**30) // (codes if self.has_fp8_cache else 2 * codes)

    def save(self, folder: Path) -> Path:
        """A model folder without weights, whose tokens are numbers."""
        folder.mkdir(exist_ok=True)
        common = dict(dtype="bfloat16", hidden_act="silu", tie_word_embeddings=False)
        (folder / "config.json").write_text(json.dumps(common | self.config))
        words = {str(token): token for token in range(self.config["vocab_size"])}
        tokenizer = Tokenizer(models.WordLevel(words, unk_token="0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = dict(tokenizer_class="PreTrainedTokenizerFast")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder


_LLAMA = dict(
    architectures=["LlamaForCausalLM"],
    model_type="llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    rope_theta=500000.0,
    rope_scaling=dict(
        rope_type="llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=8192,
    ),
)
_AWQ = dict(quant_method="awq", bits=4, group_size=128, zero_point=True, version="gemm")
_FP8_CODES = dict(num_bits=8, type="float")
_FP8 = dict(
    quant_method="compressed-tensors",
    format="float-quantized",
    ignore=["lm_head"],
    config_groups=dict(
        all=dict(
            targets=["Linear"],
            weights=dict(_FP8_CODES, strategy="channel"),
            input_activations=dict(_FP8_CODES, strategy="token", dynamic=True),
        )
    ),
)
_QWEN = dict(
    architectures=["Qwen3MoeForCausalLM"],
    model_type="qwen3_moe",
    vocab_size=151936,
    hidden_size=2048,
    moe_intermediate_size=768,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
    max_position_embeddings=40960,
    rope_theta=1e6,
)
_DEEPSEEK = dict(
    architectures=["DeepseekV2ForCausalLM"],
    model_type="deepseek_v2",
    vocab_size=102400,
    hidden_size=2048,
    intermediate_size=10944,
    moe_intermediate_size=1408,
    num_hidden_layers=27,
    num_attention_heads=16,
    num_key_value_heads=16,
    q_lora_rank=None,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    n_routed_experts=64,
    n_shared_experts=2,
    num_experts_per_tok=6,
    first_k_dense_replace=1,
    n_group=1,
    topk_group=1,
    norm_topk_prob=False,
    max_position_embeddings=163840,
    rope_theta=10000.0,
    rope_scaling=dict(
        type="yarn",
        factor=40.0,
        beta_fast=32.0,
        beta_slow=1.0,
        mscale=0.707,
        mscale_all_dim=0.707,
        original_max_position_embeddings=4096,
    ),
)

LLAMA = Model("llama8b", _LLAMA, 12)
LLAMA_AWQ = Model("llama8b-awq", dict(_LLAMA, dtype="float16", quantization_config=_AWQ), 1.1)
LLAMA_FP8 = Model("llama8b-fp8", dict(_LLAMA, quantization_config=_FP8), 1.5, has_fp8_cache=True)
LLAMA_LOSSLESS = Model("llama8b-lossless", _LLAMA, 1.1, is_lossless=True)
QWEN = Model("qwen3-30b", _QWEN, 9)
DEEPSEEK = Model("deepseek-lite", _DEEPSEEK, 4.5)


@dataclasses.dataclass(frozen=True)
class Row:
    """All requests arrive at once. With `spread`, lengths vary by that share of these."""

    id: str
    min_speedup: float
    model: Model
    requests: int
    prompt_tokens: int = 1024
    new_tokens: int = 256
    spread: float = 0.0

    @property
    def engine(self) -> str:
        return self.id.partition("/")[0]

    @property
    def figure(self) -> str:
        """The median time between tokens leaves out the steps that other requests' prompts fill."""
        return "duration" if self.spread else "median_itl_ms"


ROWS = [
    Row("vllm/llama8b-b1", 1.23, LLAMA, 1),
    Row("vllm/llama8b-b64", 1.15, LLAMA, 64, new_tokens=128),
    Row("vllm/llama8b-serve", 1.08, LLAMA, 500, spread=0.5),
    Row("vllm/llama8b-awq-b1", 1.3, LLAMA_AWQ, 1),
    Row("vllm/llama8b-fp8-b16", 1.15, LLAMA_FP8, 16, new_tokens=128),
    Row("vllm/qwen3-30b-b1", 1.3, QWEN, 1),
    Row("vllm/qwen3-30b-serve", 1.15, QWEN, 500, spread=0.5),
    Row("vllm/deepseek-lite-b32", 1.1, DEEPSEEK, 32, prompt_tokens=4096, new_tokens=128),
    Row("vllm/llama8b-lossless-b1", 1.48, LLAMA_LOSSLESS, 1),
    Row("sglang/llama8b-b1", 1.15, LLAMA, 1),
    Row("sglang/llama8b-serve", 1.08, LLAMA, 500, spread=0.5),
    Row("sglang/qwen3-30b-serve", 1.15, QWEN, 500, spread=0.5),
]
START = Row("vllm/start", 1.0, LLAMA, 1)
