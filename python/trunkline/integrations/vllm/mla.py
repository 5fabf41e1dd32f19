"""The back end TRUNKLINE_MLA, for latent attention.

vLLM's layer splits a batch. Requests with few queries attend to the latent cache itself, through a
plan. For the others it expands the latent to K and V, which `_mla_prefill` attends to.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

import trunkline as tl
from trunkline.integrations.vllm._mla_prefill import TrunklinePrefillBackend
from trunkline.integrations.vllm._planner import Capacity, Mask, Planner, Tables, reserve_workspace
from trunkline.integrations.vllm._support import FP8_CACHES, CommonBackend, typed

# With DeepSeek's dimensions, a key costs each head 2,176 FLOPs a query in the latent. Expanded, it
# costs 640 a query and 262,144 once. The two meet at 170 queries.
MAX_LATENT_QUERIES = 128

_CAUSAL = Mask()


class TrunklineMLABackend(CommonBackend, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "TRUNKLINE_MLA"

    @staticmethod
    def get_impl_cls() -> type["TrunklineMLAImpl"]:
        return TrunklineMLAImpl

    @staticmethod
    def get_builder_cls() -> type["TrunklineMLAMetadataBuilder"]:
        return TrunklineMLAMetadataBuilder


@dataclass
class TrunklineMLADecodeMetadata(MLACommonDecodeMetadata):
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    dcp_tot_seq_lens: None
    planner: Planner
    tables: Tables


class TrunklineMLAMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = MAX_LATENT_QUERIES

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        layers = [vllm_config.compilation_config.static_forward_context[n] for n in layer_names]
        options = vllm_config.attention_config
        if device.type == "cpu" or not (
            options.mla_prefill_backend or options.use_prefill_query_quantization
        ):
            for layer in layers:
                layer.prefill_backend = TrunklinePrefillBackend.like(layer.prefill_backend)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.planner = Planner(Capacity.of_engine(vllm_config, self.reorder_batch_threshold))
        self._first_layer = layers[0]

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return MAX_LATENT_QUERIES

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        cache = self._first_layer.kv_cache
        if cache.is_cpu and (cache.dtype == torch.uint8 or not cache.is_contiguous()):
            # vLLM cannot expand such a cache on the CPU, so prefills stay in the latent too.
            self.reorder_batch_threshold = self.vllm_config.scheduler_config.max_num_batched_tokens
        return super().build(common_prefix_len, common_attn_metadata, fast_build)

    def _build_decode(
        self,
        *,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        **_for_host_planners: Any,
    ) -> TrunklineMLADecodeMetadata:
        tables = Tables(block_table_tensor, seq_lens_device, query_start_loc_device)
        return TrunklineMLADecodeMetadata(
            block_table_tensor, seq_lens_device, None, self.planner, tables
        )

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """There is nothing to refresh, since each forward pass plans from vLLM's buffers."""


class TrunklineMLAImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.supports_quant_query_input = False  # the kernel widens an FP8 cache to q's dtype
        self._widths = self.kv_lora_rank, self.qk_rope_head_dim
        self._config = get_current_vllm_config()
        self._like_q = torch.empty(0)  # vLLM sets the default dtype and device to the model's

    def reserve_workspace(self) -> None:
        q = self._like_q.new_empty(1, self.num_heads, self.head_size)
        arrays = q, q[:, :1], q[:, :1, : self.kv_lora_rank]
        reserve_workspace(arrays, self._config, MAX_LATENT_QUERIES)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:  # a profiling run
            return
        slots = slot_mapping.flatten()
        latent_cache, rope_cache = self._split(kv_cache)
        latent, rope = kv_c_normed[: len(slots), None], k_pe[: len(slots)]
        scale = k_scale if kv_cache_dtype in FP8_CACHES else None
        if self.qk_rope_head_dim:
            tl.append(latent, rope, latent_cache, rope_cache, slots, k_scale=scale, v_scale=scale)
        else:
            tl.append(latent, latent, latent_cache, latent_cache, slots, k_scale=scale)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, ...],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        q_latent, q_rope = q if isinstance(q, tuple) else q.split_with_sizes(self._widths, 2)
        latent_cache, rope_cache = self._split(kv_c_and_k_pe_cache)
        arrays = q_latent, latent_cache, latent_cache
        rope: dict[str, Any] = (
            {"q_rope": q_rope, "k_rope_cache": rope_cache} if self.qk_rope_head_dim else {}
        )
        scale = layer._k_scale if self.kv_cache_dtype in FP8_CACHES else None
        decode = attn_metadata.decode
        plan = decode.planner.plan_for(self, decode.tables, _CAUSAL, arrays, **rope)
        out = q_latent.new_empty(q_latent.shape)
        plan.run(*arrays, **rope, scale=self.scale, k_scale=scale, v_scale=scale, out=out)
        return out, None

    def _split(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The latent and the rotary part, as views of [blocks, block_size, both]."""
        return typed(kv_cache).unsqueeze(2).split_with_sizes(self._widths, 3)
