"""Writes a quantized folder with the tool that its format comes from.

    python make.py NAME [--source MODEL] [--out FOLDER]

Run it where that tool is installed. Without a source it takes a tiny random model. Beside the
tool's files goes expected.safetensors: the logits of a float32 model that holds the tool's own
dequantization, and each of its linear layers times two random vectors. GGUF needs llama.cpp's
llama-quantize on the PATH, and for a source its convert_hf_to_gguf.py too.
"""

import argparse
import copy
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = torch.tensor([[3, 9, 4, 1, 15, 7]])
TEXT = "The capital of France is Paris"
TINY = dict(vocab_size=16, hidden_size=64, intermediate_size=64, num_hidden_layers=1, head_dim=32)
TINY |= dict(num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1)
EXPERTS = dict(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=32)
GROUP = 32
KEPT = (
    "config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "model.safetensors",
    "model.gguf",
)


def load(folder, dtype="auto"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def samples(model):
    return [torch.randint(model.config.vocab_size, (1, 128)) for _ in range(4)]


def llm_compressor(source, out, scheme, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model, group = load(source), preset_name_to_scheme(scheme, ["Linear"])
    group.weights = group.weights.model_copy(update=changes)
    ignore = ["lm_head", "re:.*mlp.gate$", "re:.*o_proj"]
    rows = [dict(input_ids=x[0], attention_mask=torch.ones_like(x[0])) for x in samples(model)]
    oneshot(
        model=model,
        processor=tokenizer(),
        dataset=torch.utils.data.DataLoader(rows),
        recipe=QuantizationModifier(config_groups={"group_0": group}, ignore=ignore),
        num_calibration_samples=len(rows),
    )
    model.save_pretrained(out, save_compressed=True)
    config = QuantizationConfig(**transformers.AutoConfig.from_pretrained(out).quantization_config)
    compressor = BaseCompressor.get_value_from_registry(config.format)
    return {
        name: compressor.decompress(tensors, config.config_groups["group_0"])["weight"]
        for name, tensors in by_module(out).items()
        if "weight_scale" in tensors
    }


def gptqmodel(source, out, **options):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # with two cores it takes one, and fails
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    if not (source / "tokenizer.json").exists():
        tokenizer().save_pretrained(source)
    config = QuantizeConfig(group_size=GROUP, offload_to_disk=False, device="cpu", **options)
    model = GPTQModel.load(str(source), config)
    model.quantize([dict(input_ids=x, attention_mask=torch.ones_like(x)) for x in samples(model)])
    model.save(str(out))
    model = GPTQModel.load(str(out), backend=BACKEND.TORCH, device="cpu").model
    modules = model.named_modules()
    return {name: m.dequantize_weight().T for name, m in modules if hasattr(m, "qweight")}


def autoawq(source, out):
    transformers.activations.PytorchGELUTanh = transformers.activations.GELUTanh  # its old name
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, weights = load(source, torch.float16), {}
    config = AwqConfig(q_group_size=GROUP, modules_to_not_convert=["o_proj"])
    quantizer = object.__new__(AwqQuantizer)  # its rounding and packing, without its search
    vars(quantizer).update(w_bit=4, group_size=GROUP, zero_point=True)
    for name, linear in list(model.model.named_modules(prefix="model")):
        if isinstance(linear, torch.nn.Linear) and "o_proj" not in name:
            linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(linear.weight.data)
            packed = WQLinear_GEMM.from_linear(
                linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
            )
            model.set_submodule(name, packed)
            weights[name] = dequantize_gemm(
                packed.qweight, packed.qzeros, packed.scales, 4, GROUP
            ).T
    model.config.quantization_config = config.to_transformers_dict()
    model.save_pretrained(out)
    return weights


def modelopt(source, out, recipe, **exceptions):
    """`exceptions` gives the projections that match a pattern another recipe."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    model, config = load(source), copy.deepcopy(getattr(mtq, recipe))
    for name, other in exceptions.items():
        for rule in getattr(mtq, other)["quant_cfg"][1:3]:  # for weights and for inputs
            config["quant_cfg"].append(
                rule | dict(quantizer_name=f"*{name}{rule['quantizer_name']}")
            )
    mtq.quantize(model, config, lambda model: [model(x) for x in samples(model)])
    export_hf_checkpoint(model, export_dir=out)

    def dequantized(tensors):
        codes, scale = tensors["weight"], tensors["weight_scale"]
        if "weight_scale_2" in tensors:
            shape = torch.Size([len(codes), 2 * codes.shape[1]])
            return NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
            )
        if scale.dtype == torch.uint8:
            return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        if scale.ndim == 4:
            blocks = dict(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(**blocks)
        return from_quantized_weight(codes, scale.view(-1, 1), "fp8", torch.float32)

    return {name: dequantized(t) for name, t in by_module(out).items() if "weight_scale" in t}


def fp8_blocks(source, out):
    """By transformers' own two conversions, since its loader quantizes only on a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = transformers.AutoConfig.from_pretrained(source)
    config.quantization_config = transformers.FineGrainedFP8Config(weight_block_size=(GROUP, GROUP))
    quantizer, weights = FineGrainedFP8HfQuantizer(config.quantization_config), {}
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= Fp8Quantize(quantizer).convert({name: [tensors[name]]})
        stored = tensors[name], tensors[f"{name}_scale_inv"]
        weights[name.removesuffix(".weight")] = Fp8Dequantize(quantizer)._dequantize_one(*stored)
    config.save_pretrained(out)
    save_file(tensors, out / "model.safetensors")
    return weights


def mxfp4(source, out):
    """gpt-oss's layout: rounded by ModelOpt, and read back by transformers."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config, weights = transformers.AutoConfig.from_pretrained(source), {}
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config.quantization_config = dict(quant_method="mxfp4", modules_to_not_convert=skipped)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        matrices = tensors.pop(name).mT.contiguous()
        codes, scales = MXFP4QTensor.quantize(matrices, GROUP)
        blocks = codes._quantized_data.view(*matrices.shape[:2], -1, GROUP // 2)
        scales = scales.view(blocks.shape[:-1])
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weights[name] = convert_moe_packed_tensors(blocks, scales)
    config.save_pretrained(out)
    save_file(tensors, out / "model.safetensors")
    return weights


def write_tiny_gguf(path, architecture, config, tensors):
    """llama.cpp's converter would want a real tokenizer."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(1)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if architecture == "qwen3moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.squeeze(0).float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(source, out, types):
    """Rounded by llama-quantize, a type to each matrix, and read back by the gguf package."""
    import gguf

    config = transformers.AutoConfig.from_pretrained(source)
    architecture = config.model_type.replace("_", "")
    names = gguf.get_tensor_name_map(
        {v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[architecture], config.num_hidden_layers
    )
    tensors, groups, orders = load_file(source / "model.safetensors"), {}, {}
    for name in sorted(tensors):
        ours = names.get_name(re.sub(r"experts\.\d+", "experts", name), try_suffixes=[".weight"])
        groups.setdefault(ours, []).append(name)
        orders[name] = torch.arange(len(tensors[name]))
        if architecture == "llama" and re.search("[qk]_proj", name):  # rope pairs neighbours there
            orders[name] = orders[name].view(-1, 2, config.head_dim // 2).mT.flatten()
    files = source / "exact.gguf", out / "model.gguf"
    if (source / "tokenizer.json").exists():
        subprocess.run(["convert_hf_to_gguf.py", source, "--outfile", files[0]], check=True)
        types = " ".join(f"blk.{i}.ffn_down=q{i}_k" for i in range(2, 7)) + " " + PLAIN_TYPES
    else:
        stacks = {k: torch.stack([tensors[n][orders[n]] for n in v]) for k, v in groups.items()}
        write_tiny_gguf(files[0], architecture, config, stacks)

    out.mkdir()
    choices = [word for pair in types.split() for word in ("--tensor-type", pair)]
    subprocess.run(["llama-quantize", *choices, *files, "Q4_K_M", "1"], check=True)
    weights = {}
    for tensor in gguf.GGUFReader(files[1]).tensors:
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for name, matrix in zip(
            groups[tensor.name],
            values.view(-1, *tensors[groups[tensor.name][0]].shape),
            strict=True,
        ):
            weights[name.removesuffix(".weight")] = matrix[orders[name].argsort()]
    return weights


DENSE_TYPES = "attn_q=q2_k attn_k=q3_k attn_v=q5_k attn_output=q5_0 ffn_up=q4_0 ffn_down=q8_0"
SPARSE_TYPES = "attn_v=q4_k attn_output=q4_1 ffn_down=q5_1"
# A real model's other matrices may have rows that no K-quant fits.
PLAIN_TYPES = "attn_q=q4_0 attn_k=q4_1 attn_v=q5_0 attn_output=q5_1 ffn_up=q8_0"

# The family of the tiny model, the tool and its options.
MIXED = {
    "[qkv]_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "o_proj": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "down_proj": "MXFP8_DEFAULT_CFG",
}
RECIPES = {
    "awq": ("qwen2", autoawq, {}),
    "gptq-v1": ("llama", gptqmodel, dict(sym=False, dynamic={"+:.*down_proj": dict(bits=8)})),
    "gptq-v2": ("llama", gptqmodel, dict(sym=False, format="gptq_v2", dynamic={"-:.*k_proj": {}})),
    "gptq-act-order": ("qwen3_moe", gptqmodel, dict(desc_act=True, act_group_aware=False)),
    "ct-w4a16": ("qwen3_moe", llm_compressor, dict(scheme="W4A16_ASYM", group_size=GROUP)),
    "ct-w8a8": ("llama", llm_compressor, dict(scheme="W8A8")),
    "ct-fp8": ("llama", llm_compressor, dict(scheme="FP8")),
    "ct-nvfp4": ("qwen3_moe", llm_compressor, dict(scheme="NVFP4")),
    "ct-mxfp4": ("llama", llm_compressor, dict(scheme="MXFP4A16")),
    "modelopt-fp8": ("llama", modelopt, dict(recipe="FP8_DEFAULT_CFG")),
    "modelopt-nvfp4": ("qwen3_moe", modelopt, dict(recipe="NVFP4_DEFAULT_CFG")),
    "modelopt-mixed": ("llama", modelopt, dict(recipe="NVFP4_DEFAULT_CFG", **MIXED)),
    "fp8-blocks": ("qwen3_moe", fp8_blocks, {}),
    "mxfp4": ("gpt_oss", mxfp4, {}),
    "gguf": ("llama", gguf_file, dict(types=DENSE_TYPES)),
    "gguf-experts": ("qwen3_moe", gguf_file, dict(types=SPARSE_TYPES)),
}


def tokenizer():
    """The tools want one, though they are given tokens."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")


def by_module(folder):
    modules = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        module, _, name = key.rpartition(".")
        modules.setdefault(module, {})[name] = tensor
    return modules


def source_model(family, source, is_gguf):
    if source:
        return transformers.AutoModelForCausalLM.from_pretrained(source)
    extra = {"qwen3_moe": EXPERTS, "gpt_oss": dict(num_local_experts=2, num_experts_per_tok=2)}
    config = transformers.AutoConfig.for_model(family, **TINY, **extra.get(family, {}))
    if is_gguf:  # a K-quant's block is 256 wide, and GGUF's Qwen3 renormalizes
        config.update(dict(hidden_size=256, intermediate_size=32, norm_topk_prob=True))
    config.bos_token_id = config.eos_token_id = None
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def write_expected(source, out, is_real):
    model, tokens = load(source, torch.float32), TOKENS
    if is_real:
        tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt")
        tokens = tokens["input_ids"]
    expected = dict(tokens=tokens, logits=model(tokens).logits[..., :64])
    for dtype in (torch.float16, torch.bfloat16) if is_real else ():  # rounding grows with depth
        expected[str(dtype)] = load(source, dtype)(tokens).logits[..., :64].float()
    for name, matrix in model.named_parameters():
        if name.endswith("_proj.weight") and "experts" not in name:
            vectors = expected.setdefault(f"x{matrix.shape[-1]}", torch.randn(2, matrix.shape[-1]))
            vectors.copy_(vectors.half())
            expected[name] = vectors @ matrix.mT
    save_file({k: v.contiguous() for k, v in expected.items()}, out / "expected.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("--source")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    (family, tool, options), out = RECIPES[arguments.name], arguments.out / arguments.name
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        source, written = Path(scratch, "source"), Path(scratch, "written")
        source_model(family, arguments.source, tool is gguf_file).save_pretrained(source)
        if arguments.source:
            transformers.AutoTokenizer.from_pretrained(arguments.source).save_pretrained(source)
        weights = tool(source, written, **options)
        out.mkdir(parents=True, exist_ok=True)
        for name in KEPT:
            if (written / name).exists():
                shutil.copy(written / name, out)

        tensors = load_file(source / "model.safetensors")
        stored = {} if tool is gguf_file else load_file(written / "model.safetensors")
        for name in tensors:
            module = name.removesuffix(".weight")
            tensors[name] = (
                weights.pop(module) if module in weights else stored[name]
            ).contiguous()
        assert not weights, list(weights)
        save_file(tensors, source / "model.safetensors")
        write_expected(source, out, bool(arguments.source))


if __name__ == "__main__":
    main()
