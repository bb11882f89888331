"""The attention backend for multi-head latent attention."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention import backend as interface

import rtkernels as rk
from rtkernels.engines import latent, rehearsal
from rtkernels.engines.batch import Batch
from rtkernels.engines.layers import Operand, scaled_cache
from rtkernels.engines.takeover import first
from rtkernels.engines.vllm import attention
from rtkernels.engines.vllm.attention import CACHE_ELEMENTS

PACKED = "fp8_ds_mla"  # rows of 656 bytes, with their scales


class Metadata(latent.Split):
    @property
    def num_decode_tokens(self) -> int:
        return self.short.tokens if self.short else 0


class Builder(interface.AttentionMetadataBuilder):
    _cudagraph_support = interface.AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        """vLLM sorts a batch by length, so the requests with few tokens come first."""
        step, count = common_attn_metadata, common_attn_metadata.num_reqs
        pages = step.block_table_tensor[:count], step.seq_lens[:count]
        sizes = step.num_actual_tokens, step.max_query_len
        batch = Batch.of(*pages, step.query_start_loc[: count + 1], *sizes)
        if step.max_query_len <= latent.MAX_ABSORBED_TOKENS:
            return Metadata(batch)
        starts = step.query_start_loc_cpu[: count + 1]
        long = (starts.diff() > latent.MAX_ABSORBED_TOKENS).tolist()
        split = Metadata.around(
            range(long.index(True) if any(long) else count, count),
            batch,
            starts.tolist(),
            step.seq_lens_cpu_upper_bound[:count].tolist(),  # exact for a prompt
            self.kv_cache_spec.block_size,
        )
        is_packed = self.vllm_config.cache_config.cache_dtype == PACKED
        cannot_expand = is_packed and split.prompts and split.prompts.earlier
        return Metadata(batch) if cannot_expand else split


class Impl(interface.MLAAttentionImpl):
    """Writes the cache. `Layer` attends, since the products around attention are ours too."""

    supports_pcp = False

    def __init__(
        self, num_heads: int, head_size: int, scale: float, kv_cache_dtype: str, **_: Any
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype = kv_cache_dtype

    def cache(self, kv_cache: Tensor, scale: Tensor) -> Operand:
        return scaled_cache(kv_cache, scale, CACHE_ELEMENTS.get(self.kv_cache_dtype))

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            tokens = min(len(k_pe), len(slot_mapping))
            cache, slots = self.cache(kv_cache, k_scale), slot_mapping[:tokens]
            rk.write_mla_cache(kv_c_normed[:tokens], k_pe[:tokens, 0], cache, slots)

    def forward_mqa(self, *args: Any) -> None:
        raise NotImplementedError("rtkernels serves MLA only through MLAAttention.forward")

    def rehearse(self, layer: Any, table: Tensor, plan: rehearsal.Rehearsal, config: Any) -> None:
        most = config.scheduler_config.max_num_batched_tokens
        cached = 0 if self.kv_cache_dtype == PACKED else config.model_config.max_model_len
        run = functools.partial(self.run_on_stand_ins, layer, plan, layer.kv_cache)
        traits = layer.kv_cache, vars(self), layer.kv_b_proj.quant_method.__class__
        latent.rehearse(plan, run, table, most, cached, *traits)

    def run_on_stand_ins(
        self, layer: Any, plan: rehearsal.Rehearsal, read: Tensor, tokens: int, split: latent.Split
    ) -> None:
        """`read` is the cache as attention sees it."""

        def rows(*shape: int) -> Tensor:
            return plan.empty(tokens, *shape, dtype=layer.act_dtype)

        new, scale = (rows(layer.kv_lora_rank), rows(1, layer.qk_rope_head_dim)), layer._k_scale
        slots = plan.empty(tokens, dtype=torch.int64)
        self.do_kv_cache_update(*new, layer.kv_cache, slots, self.kv_cache_dtype, scale)
        q, out = (rows(self.num_heads, dim) for dim in (layer.qk_head_dim, layer.v_head_dim))
        layer.attend(q, *new, self.cache(read, scale), split, out)


class Layer:
    """Overrides for `MLAAttention`."""

    def process_weights_after_loading(self: Any) -> None:
        super().process_weights_after_loading()  # type: ignore[misc]
        self.prepare()

    def prepare(self: Any) -> None:
        """The products want both matrices transposed."""
        k_up, v_up = (weight.data.transpose(1, 2) for weight in (self.W_UK_T, self.W_UV))
        if attend := getattr(self, "attend", None):  # new weights, under graphs that are captured
            attend.k_up.copy_(k_up)
            attend.v_up.copy_(v_up)
        else:
            projection = self.kv_b_proj
            self.attend = latent.LatentAttention(
                k_up.contiguous(),
                v_up.contiguous(),
                lambda rows: projection.quant_method.apply(projection, rows),
                self.impl.scale,
            )

    def forward_impl(
        self: Any,
        q: Tensor,
        k_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        attn_metadata: latent.Split | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring its memory: take what a long prompt would
            width = self.qk_nope_head_dim + self.qk_head_dim + 2 * self.v_head_dim
            expanded = max(latent.CHUNK_KEYS, len(q)) * width
            q.new_empty(self.num_heads, max(expanded, len(q) * 2 * self.kv_lora_rank))
            return output.zero_()
        cache = self.impl.cache(kv_cache, self._k_scale)
        out = output.view(len(output), self.num_heads, -1)
        self.attend(q, k_c_normed, k_pe, cache, attn_metadata, out)
        return output


class Backend(attention.Backend):
    supported_kv_cache_dtypes = [*attention.Backend.supported_kv_cache_dtypes, PACKED]

    @staticmethod
    def get_name() -> str:
        return "RTKERNELS_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        text = get_current_vllm_config().model_config.hf_text_config
        latent_dim = getattr(text, "kv_lora_rank", 0)
        pe_dim = head_size - latent_dim
        return 0 < latent_dim <= 512 and 0 < pe_dim <= 128 and latent_dim % 8 == pe_dim % 8 == 0

    @classmethod
    def supports_sink(cls) -> bool:
        return False

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return False

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: Any, kv_cache_dtype: Any, *_: Any
    ) -> str | None:
        fuses = get_current_vllm_config().compilation_config.pass_config
        is_fused = fuses.fuse_attn_quant or fuses.fuse_rope_kvcache_cat_mla
        return first(
            (is_fused, "a compile pass of vLLM's fuses this layer"),
            (kv_cache_dtype == PACKED and head_size != 512 + 64, "its rows do not fill 656 bytes"),
        )
