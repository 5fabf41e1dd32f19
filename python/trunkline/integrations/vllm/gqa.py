"""The back end TRUNKLINE, for multi-head and grouped-query attention."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

import trunkline as tl
from trunkline.integrations.vllm._planner import Capacity, Mask, Planner, Tables, reserve_workspace
from trunkline.integrations.vllm._support import FP8_CACHES, CommonBackend, typed


class TrunklineBackend(CommonBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "TRUNKLINE"

    @staticmethod
    def get_impl_cls() -> type["TrunklineImpl"]:
        return TrunklineImpl

    @staticmethod
    def get_builder_cls() -> type["TrunklineMetadataBuilder"]:
        return TrunklineMetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, 513, 8))

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return bool(cls.supports_head_size(head_size_v))

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (
            AttentionType.DECODER,
            AttentionType.ENCODER_ONLY,
            AttentionType.ENCODER_DECODER,
        )

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


@dataclass
class TrunklineMetadata:
    planner: Planner
    tables: Tables
    causal: bool
    # vLLM's own layers read these two from any back end's metadata.
    num_actual_tokens: int
    slot_mapping: torch.Tensor


class TrunklineMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.planner = Planner(Capacity.of_engine(vllm_config))

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> TrunklineMetadata:
        step = common_attn_metadata
        if isinstance(step.causal, torch.Tensor):
            raise NotImplementedError(
                "causal is a tensor, but TRUNKLINE has one mask for all requests of a batch. "
                "Choose another attention back end for this model."
            )
        requests = step.num_reqs
        tables = Tables(
            step.block_table_tensor[:requests],
            step.seq_lens[:requests],
            step.query_start_loc[: requests + 1],
        )
        return TrunklineMetadata(
            self.planner, tables, step.causal, step.num_actual_tokens, step.slot_mapping
        )

    def update_draft_decode_metadata(self, metadata: TrunklineMetadata) -> None:
        """There is nothing to refresh, since each forward pass plans from vLLM's buffers."""


class TrunklineImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = float(logits_soft_cap or 0)
        self.sinks = sinks
        # vLLM builds a model with its device as the default one.
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )
        reach = -1 if sliding_window is None else sliding_window - 1
        self.sliding_window = (reach, reach)
        self._masks = {causal: Mask(causal, self.sliding_window) for causal in (False, True)}
        self._has_cache = attn_type != AttentionType.ENCODER_ONLY
        self._is_fp8 = kv_cache_dtype in FP8_CACHES
        self._config = get_current_vllm_config()
        self._has_reserved = False

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache.numel() == 0:  # an encoder, or a profiling run
            return
        tokens = slot_mapping.shape[0]
        if key.shape[0] != tokens:
            key, value = key[:tokens], value[:tokens]
        k_cache, v_cache = self._split(kv_cache)
        k_scale, v_scale = self._scales(layer)
        tl.append(key, value, k_cache, v_cache, slot_mapping, k_scale=k_scale, v_scale=v_scale)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: TrunklineMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Fills `output`, with zeros for the rows of padding.

        vLLM gives the two output scales only if `fused_output_quant_supported`, which is false.
        """
        if attn_metadata is None:
            self._reserve(query, output)
            return output.zero_()
        if not self._has_cache:
            return self._encode(query, key, value, attn_metadata, output)

        k_cache, v_cache = self._split(kv_cache)
        k_scale, v_scale = self._scales(layer)
        plan = attn_metadata.planner.plan_for(
            self, attn_metadata.tables, self._masks[attn_metadata.causal], (query, k_cache, v_cache)
        )
        plan.run(
            query,
            k_cache,
            v_cache,
            scale=self.scale,
            softcap=self.logits_soft_cap,
            alibi_slopes=self.alibi_slopes,
            sink_logits=self.sinks,
            k_scale=k_scale,
            v_scale=v_scale,
            out=output,
        )
        return output

    def _encode(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        metadata: TrunklineMetadata,
        output: torch.Tensor,
    ) -> torch.Tensor:
        tokens, starts = metadata.num_actual_tokens, metadata.tables.query_start_loc
        tl.attention(
            query[:tokens],
            key[:tokens],
            value[:tokens],
            cu_seqlens_q=starts,
            cu_seqlens_k=starts,
            window=self.sliding_window,
            scale=self.scale,
            softcap=self.logits_soft_cap,
            alibi_slopes=self.alibi_slopes,
            sink_logits=self.sinks,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            out=output[:tokens],
        )
        output[tokens:].zero_()
        return output

    def _reserve(self, query: torch.Tensor, output: torch.Tensor) -> None:
        if self._has_cache and not self._has_reserved:
            # A layer that shares another's cache may be given no key and no value.
            heads = self.num_kv_heads
            reserve_workspace((query, query[:, :heads], output[:, :heads]), self._config)
            self._has_reserved = True

    def _split(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """K and V as views of [blocks, kv_heads, block_size, K then V], in any physical order."""
        widths = self.head_size, kv_cache.shape[3] - self.head_size
        return typed(kv_cache).transpose(1, 2).split_with_sizes(widths, 3)

    def _scales(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
        return (layer._k_scale, layer._v_scale) if self._is_fp8 else (None, None)
