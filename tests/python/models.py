"""Small transformers models with random weights, and batches for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,  # or attention would be nearly uniform, and hide a wrong mask
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
DECODERS = {
    "qwen3": {},
    "mistral": {"sliding_window": 7},
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {
        "attention_chunk_size": 6,
        "no_rope_layers": [1, 0],
        "attn_temperature_tuning": False,
        "moe_layers": [],
        "intermediate_size_mlp": 48,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
}


def small(kind, device="cpu", auto=AutoModelForCausalLM, **changes):
    """With transformers' plain attention; in float32 on the CPU, and in float16 on a GPU."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | DECODERS.get(kind, {}) | changes)
    model = auto.from_config(config, attn_implementation="eager").eval()
    return model if device == "cpu" else model.to(device, torch.float16)


def tokens(*shape, seed=0):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(prompts, device="cpu"):
    ids = torch.zeros(len(prompts), max(map(len, prompts)), dtype=torch.long)
    for row, prompt in zip(ids, prompts, strict=True):
        row[len(row) - len(prompt) :] = torch.as_tensor(prompt)
    return {"input_ids": ids.to(device), "attention_mask": (ids != 0).long().to(device)}


def assert_close(actual, expected):
    """On a GPU both sides have float16's rounding in every layer."""
    limit = 5e-2 if expected.is_cuda else 1e-4
    assert (actual - expected).abs().max() <= limit * expected.abs().max()
