"""A tiny random model of any family, from its default config with the sizes cut down."""

import copy

import pytest
import torch
import transformers
from packaging.version import Version

from tests.torch_support import DEVICE

needs_recent_models = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="it follows transformers 5.27's models",
)
VOCABULARY, MOST_PARAMETERS = 128, 15_000_000
HIDDEN, HEAD_DIM, WINDOW = 64, 32, 5
# Each size, and the names that families have for it. They are equal so that kernels are shared.
SIZES = {
    HIDDEN: """hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim dim
        intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim n_inner d_ff dff
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size lru_width
        dense_intermediate_size expert_ffn_hidden_size intermediate_size_mlp word_embed_proj_dim
        moe_shared_expert_intermediate_size prefix_dense_intermediate_size input_embedding_size
        output_embedding_size q_lora_rank kv_lora_rank o_lora_rank attention_hidden_size
        max_position_embeddings n_positions mlp_dim d_inner share_expert_dim
        shared_experts_intermediate_size""",
    HEAD_DIM: """head_dim d_kv v_head_dim qk_head_dim global_head_dim swa_head_dim swa_v_head_dim
        index_head_dim kv_channels attention_head_dim mamba_d_head mamba_head_dim d_head""",
    HEAD_DIM // 2: """qk_rope_head_dim qk_nope_head_dim rotary_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim hidden_size_per_layer_input mamba_d_state
        ssm_state_size state_size mamba_chunk_size chunk_size""",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size mamba_d_ssm",
    WINDOW: "sliding_window attention_chunk_size index_topk attention_window_size local_attention",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads""",
    2: """num_attention_heads num_heads n_head n_heads decoder_attention_heads num_key_value_heads
        encoder_attention_heads swa_num_attention_heads swa_num_key_value_heads index_n_heads
        linear_num_key_heads linear_num_value_heads linear_num_heads num_global_key_value_heads
        num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth
        num_decoder_layers o_groups""",
    1: """n_group topk_group first_k_dense_replace num_dense_layers mamba_n_groups n_groups
        n_shared_experts moe_layer_start_index num_expert_group index_num_heads""",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
# Every expert is chosen, since rounding would break near ties differently.
TOP_K = "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"
SIZE_OF |= dict.fromkeys(TOP_K.split(), 4)
# These are needed though their default may be None.
NEEDED = {
    "head_dim",
    "num_key_value_heads",
    "n_routed_experts",
    "n_shared_experts",
    "num_experts_per_tok",
}
MAMBA_FIRST = ["mamba", "attention"]
# With few heads, scores would often tie at 0.
INDEXER = dict(indexer_n_heads=16, indexer_kv_heads=1, indexer_head_dim=HEAD_DIM)
INDEXER |= dict(indexer_budget=4, indexer_compress_ratio=2)
WIDE_ATTENTION = dict(attention_hidden_size=2 * HIDDEN, attention_head_dim=2 * HEAD_DIM)
PARTICULAR = {
    "bamba": dict(attn_layer_indices=[1]),
    "dbrx": dict(attn_config=dict(rope_theta=1e4, clip_qkv=8.0)),
    "deepseek_v4": dict(head_dim=HEAD_DIM),
    "granitemoehybrid": dict(layer_types=MAMBA_FIRST),
    "jamba": dict(attn_layer_offset=1, attn_layer_period=2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "mamba2": dict(expand=1),
    "mimo_v2_flash": dict(num_key_value_heads=1),
    "nemotron_h": dict(layers_block_type=[*MAMBA_FIRST, "moe"]),
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": dict(block_types=["recurrent", "attention"]),
    "reformer": dict(axial_pos_embds=False, attn_layers=["local"] * 2),
    "smollm3": dict(no_rope_layers=[1, 0]),
    "xmod": dict(default_language="en_XX"),
    "zamba": dict(WIDE_ATTENTION, layers_block_type=["hybrid", "hybrid"]),
    "zamba2": WIDE_ATTENTION,
    "zaya": dict(num_experts_per_tok=1),
}


def shrunk(config):
    """The arguments that make a config like this one, but tiny."""
    defaults = {name: value for name, value in config.to_dict().items() if name[0] != "_"}
    layers = getattr(config, "num_hidden_layers", None)
    arguments = {}
    for name, value in defaults.items():
        if name in config.sub_configs and value is not None:
            arguments[name] = shrunk(getattr(config, name)) | {"model_type": value["model_type"]}
        elif name in SIZE_OF and (type(value) is int or (value is None and name in NEEDED)):
            arguments[name] = SIZE_OF[name]
        elif isinstance(value, list) and len(value) == layers:  # one of each kind
            arguments[name] = [value[0], next((v for v in value if v != value[0]), value[0])]
            if name in SIZE_OF:
                arguments[name] = [SIZE_OF[name]] * 2
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            arguments[name] = 0
        elif name == "is_decoder":
            arguments[name] = True
    if defaults.get("qk_rope_head_dim") and "head_dim" in arguments:
        arguments["head_dim"] = SIZE_OF["qk_rope_head_dim"]
    return arguments


def tiny_model(family, auto=transformers.AutoModelForCausalLM, **options):
    """In float32 with eager attention. Its values fit float16."""
    config_class = transformers.CONFIG_MAPPING[family]
    config = config_class(**shrunk(config_class()) | PARTICULAR.get(family, {}) | options)
    with torch.device("meta"):
        count = auto.from_config(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count} parameters")
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager")
    return randomized(model)


def randomized(model):
    for parameter in model.parameters():
        noise = torch.randn_like(parameter) / 8
        parameter.data = (noise + parameter if parameter.ndim == 1 else noise).half().float()
    return model.eval().to(DEVICE)


def halved(original):
    """A float16 copy whose buffers, such as rope's frequencies, stay float32, as when loaded."""
    model = copy.deepcopy(original)
    for parameter in model.parameters():
        parameter.data = parameter.data.half()
    return model
