"""Small random models, saved where vLLM can load them."""

import torch
import transformers
from vllm import ModelRegistry
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.model_executor.models.gemma2 import Gemma2ForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

# Given only a name, vLLM would inspect each class in a new process, importing itself again.
for architecture in (DeepseekV3ForCausalLM, Gemma2ForCausalLM, Qwen3ForCausalLM):
    ModelRegistry.register_model(architecture.__name__, architecture)

VOCABULARY = 256
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # so that attention is far from uniform
}


def qwen():
    return transformers.Qwen3Config(
        **SIZES, architectures=["Qwen3ForCausalLM"], num_key_value_heads=2, head_dim=32
    )


def gemma():
    """Grouped heads and a softcap, with a window in every other layer."""
    return transformers.Gemma2Config(
        **SIZES,
        architectures=["Gemma2ForCausalLM"],
        num_key_value_heads=2,
        head_dim=32,
        query_pre_attn_scalar=32,
        sliding_window=40,
        attn_logit_softcapping=5.0,
    )


def deepseek():
    """DeepSeek-V3's latent, and no experts."""
    return transformers.DeepseekV3Config(
        **SIZES,
        architectures=["DeepseekV3ForCausalLM"],
        num_key_value_heads=4,
        first_k_dense_replace=3,  # the third is the head for multi-token prediction
        q_lora_rank=32,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=32,
        v_head_dim=32,
    )


def save(config, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
