"""MLA's prefill, over the K and V that vLLM has expanded from the latent."""

from typing import Any

import torch
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import trunkline as tl


class TrunklinePrefillBackend(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "TRUNKLINE"

    @classmethod
    def like(cls, other: Any) -> "TrunklinePrefillBackend":
        dims = other.kv_lora_rank, other.qk_nope_head_dim, other.qk_rope_head_dim, other.v_head_dim
        return cls(other.num_heads, other.scale, *dims, other.vllm_config)

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        return_softmax_lse: bool,
        out: torch.Tensor | None = None,
        output_scale: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """vLLM gives `output_scale` only if `supports_quant_output`, which is false."""
        starts = self._prefill_metadata.query_start_loc
        state = self._attend(
            q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts, causal=True, out=out
        )
        return state if return_softmax_lse else state[0]

    def run_prefill_context_chunk(
        self,
        chunk: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._attend(
            q, k, v, cu_seqlens_q=chunk.query_start_loc, cu_seqlens_k=chunk.cu_seq_lens, out=out
        )

    def _attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        lse = q.new_empty((self.num_heads, len(q)), dtype=torch.float32)  # heads first, for vLLM
        out, _ = tl.attention(q, k, v, scale=self.scale, lse=lse.T, **options)
        return out, lse
