"""vLLM's MLA decoding operator for CPUs, with its signature. Importing this imports PyTorch."""

import torch
from torch import Tensor

import trunkline as tl

__all__ = ["mla_decode_kvcache", "mla_decode_kvcache_cpu"]


def mla_decode_kvcache(
    out: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
) -> None:
    """`torch.ops._C.mla_decode_kvcache`, reading the blocks that sequences share only once.

    Args:
        out: (num_seqs, num_heads, v_head_dim), which is written. V is the first `v_head_dim`
            columns of `kv_cache`.
        query: (num_seqs, num_heads, head_dim).
        kv_cache: (num_blocks, block_size, head_dim).
        scale: Multiplies the scores.
        block_tables: (num_seqs, max_blocks).
        seq_lens: (num_seqs), including the query token.
    """
    if kv_cache.ndim != 3:
        raise ValueError(
            f"kv_cache has shape {list(kv_cache.shape)}. Give (num_blocks, block_size, head_dim)."
        )
    latent = kv_cache.unsqueeze(2)
    arguments = latent, latent[..., : out.shape[-1]], block_tables, seq_lens
    if query.is_cpu and query.dtype == kv_cache.dtype == out.dtype == torch.bfloat16:
        # vLLM keeps the softmax weights in fp32, which bf16 dot instructions would round.
        wide = torch.empty_like(out, dtype=torch.float32)
        out.copy_(tl.paged_attention(query.float(), *arguments, scale=scale, out=wide))
    else:
        tl.paged_attention(query, *arguments, scale=scale, out=out)


mla_decode_kvcache_cpu = mla_decode_kvcache
"""Its name in `vllm._custom_ops`."""
