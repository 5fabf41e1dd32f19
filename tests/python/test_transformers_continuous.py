"""`generate_batch` on our kernel, against transformers' plain `generate`."""

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import initialization, model_runner

import trunkline as tl
import trunkline.integrations.transformers
from models import small, tokens

NEW_TOKENS = 7
RAGGED = [tokens(1, 40)[0, start:].tolist() for start in (0, 11, 26, 39)]


@pytest.fixture
def stats(monkeypatch):
    """Of every plan that is made."""
    seen, plan = [], tl.plan

    def recording(*arguments, **options):
        made = plan(*arguments, **options)
        seen.append(made.stats)
        return made

    monkeypatch.setattr(tl, "plan", recording)
    return seen


def generate_batch(model, prompts, attention="trunkline", **batching):
    model.set_attn_implementation(attention)
    sizes = {"page_size": 8, "num_blocks": 64, "max_batch_tokens": 32}
    results = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(**sizes | batching),
        warmup=False,
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return [result.generated_tokens for result in results.values()]


def one_by_one(model, prompts):
    model.set_attn_implementation("eager")
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    ids = [torch.tensor([prompt], device=model.device) for prompt in prompts]
    outputs = [model.generate(x, attention_mask=torch.ones_like(x), **options) for x in ids]
    return [output[0, -NEW_TOKENS:].tolist() for output in outputs]


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_tokens_equal_those_of_plain_attention(kind, stats):
    """The longest prompt is cut in two, so that some steps mix prefill with decode."""
    model = small(kind)
    assert generate_batch(model, RAGGED) == one_by_one(model, RAGGED)
    assert stats


def test_padded_steps(monkeypatch, stats):
    """As transformers makes them for a compiled model."""
    monkeypatch.setattr(
        model_runner.ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), False
    )
    model = small("gemma2")
    prompts = RAGGED[:3]
    assert generate_batch(model, prompts, max_requests_per_batch=4) == one_by_one(model, prompts)
    assert any(each.requests > each.query_tokens for each in stats)


def test_shared_blocks_are_read_once_by_one_plan_a_step(stats):
    model, document = small("qwen3", max_position_embeddings=2048), tokens(1, 1024)[0].tolist()
    prompts = [document + prompt[-3:] + [index] for index, prompt in enumerate(RAGGED)]
    steps = []
    with model.register_forward_pre_hook(lambda *_: steps.append(None)):
        ours = generate_batch(model, prompts, page_size=64, num_blocks=80, max_batch_tokens=1028)
    assert ours == one_by_one(model, prompts)
    assert len(stats) == len(steps) - 1  # the first only finds out the cache's shapes
    config = model.config
    document_bytes = 1024 * config.num_key_value_heads * 2 * config.head_dim * 4
    assert max(each.kv_bytes_saved for each in stats) == 3 * document_bytes


def test_half_precision_keeps_our_attention(device, stats):
    model = small("qwen3", device).half()
    assert generate_batch(model, RAGGED[2:]) == one_by_one(model, RAGGED[2:])
    assert stats


def test_other_models_are_left_alone(stats):
    model = small("qwen3")
    assert generate_batch(model, RAGGED[2:], "sdpa") == one_by_one(model, RAGGED[2:])
    assert not stats


def test_graphs_are_refused(monkeypatch):
    monkeypatch.setattr(initialization, "get_accelerator_graph_name", lambda: "cuda")
    with pytest.raises(ValueError, match="use_cuda_graph"):
        generate_batch(small("qwen3"), RAGGED, use_cuda_graph=True)
