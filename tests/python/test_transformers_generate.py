"""Our `generate` against the model's own."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DynamicCache,
    GenerationConfig,
    TextIteratorStreamer,
)

import trunkline as tl
from models import DECODERS, assert_close, left_padded, small, tokens
from trunkline.integrations.transformers import PromptCache, _decode, _graphs, _pool, generate

DOCUMENT = tokens(37).tolist()
PROMPTS = [
    [*DOCUMENT, 5, 6, 7],
    [9],
    DOCUMENT[:20],
    [*DOCUMENT, 5, 8],
    [*DOCUMENT[:32], 3],
    [*DOCUMENT, 5, 6, 7],
]
ENDS = list(range(1, 97, 9))  # so many that rows finish at different steps
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


@pytest.fixture(scope="module")
def model():
    return small("qwen3")


@pytest.fixture
def batch():
    return left_padded(PROMPTS)


@pytest.fixture
def tight_pool(monkeypatch):
    monkeypatch.setattr(_pool, "LEAST_GROWTH_BYTES", 0)
    monkeypatch.setattr(_pool, "LEAST_GROWTH_ROW_TOKENS", 0)


@pytest.fixture
def captures(monkeypatch):
    """Runs the path of CUDA graphs on the CPU, and lists each capture's replays."""
    replays = []

    def run_and_capture(run, device):
        result = run()
        replays.append(0)

        def replay():
            replays[-1] += 1
            return result.copy_(run())

        return result, replay

    monkeypatch.setattr(_graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(_graphs, "run_and_capture", run_and_capture)
    return replays


def both_ways(model, ours_only=None, **arguments):
    """Ours, then the reference, from the same seed."""
    torch.manual_seed(1)
    ours = generate(model, **arguments, **ours_only or {})
    torch.manual_seed(1)
    return ours, model.generate(**arguments)


def assert_same_logits(model, ours_only=None, **arguments):
    ours, expected = both_ways(model, ours_only, **arguments, **EVERYTHING)
    assert torch.equal(ours.sequences, expected.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(expected.logits))


@pytest.fixture
def passes(model):
    """The number of tokens in each pass."""
    generate(model, tokens(1, 1), max_new_tokens=1)  # the first call has a pass for the shapes
    sizes = []
    hook = model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: sizes.append(inputs[0].numel())
    )
    yield sizes
    hook.remove()


@pytest.mark.parametrize("kind", DECODERS)
def test_logits_of_each_architecture(kind, batch):
    assert_same_logits(small(kind), **batch, max_new_tokens=12)


def test_a_model_that_asks_the_cache_for_positions():
    model = small("llama4_text", attn_temperature_tuning=True, floor_scale=4, attn_scale=1.0)
    prompts = torch.tensor([[*DOCUMENT, 1, 2], [*DOCUMENT, 3, 4]])
    assert_same_logits(model, input_ids=prompts, max_new_tokens=5)


def test_layers_of_two_shapes(batch, tight_pool):
    sizes = {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "sliding_window": 7}
    model = small("gemma4_text", layer_types=["sliding_attention", "full_attention"], **sizes)
    assert_same_logits(model, **batch, max_new_tokens=20, num_beams=2)


@pytest.mark.parametrize("seed", range(8))
def test_every_distinct_prefix_is_prefilled_once(seed, model, passes):
    rng = random.Random(seed)
    prompts = [[rng.randint(1, 3)]]
    for _ in range(12):
        parent = rng.choice(prompts)
        own = rng.choices([1, 2, 3], k=rng.choice([0, 1, 2, 9, 30]))
        prompts.append(parent[: rng.randint(1, len(parent))] + own)
    rng.shuffle(prompts)
    chunk = rng.choice([7, 16, 1000])
    distinct = len({tuple(p[: n + 1]) for p in prompts for n in range(len(p))})
    whole, rest = divmod(distinct, chunk)
    ours = [chunk] * whole + [rest] * bool(rest) + [len(prompts)] * 2
    assert_same_logits(
        model, {"prefill_chunk_size": chunk}, **left_padded(prompts), max_new_tokens=3
    )
    assert passes[: len(ours)] == ours


SEARCHES = {
    "greedy": {},
    "end_tokens": {"eos_token_id": ENDS},
    "samples": {"do_sample": True, "top_p": 0.9, "num_return_sequences": 3, "eos_token_id": ENDS},
    "processors": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
    "guidance": {"guidance_scale": 1.5},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "beams_that_end": {"num_beams": 3, "eos_token_id": ENDS, "length_penalty": 0.5},
    "beams_that_stop_early": {
        "num_beams": 2,
        "eos_token_id": ENDS,
        "early_stopping": True,
        "length_penalty": 3.0,
    },
    "sampled_beams": {"num_beams": 2, "do_sample": True},
    "rows_that_stop_without_an_end_token": {"stopping_criteria": [lambda ids, _: ids[:, -1] < 30]},
}


@pytest.mark.parametrize("name", SEARCHES)
@pytest.mark.parametrize("path", ["eager", "replayed"])
def test_searches(name, path, model, batch, tight_pool, request):
    replays = request.getfixturevalue("captures") if path == "replayed" else [1]
    ours, expected = both_ways(model, **batch, **SEARCHES[name], max_new_tokens=20, **EVERYTHING)
    assert type(ours) is type(expected)
    assert torch.equal(ours.sequences, expected.sequences)
    if "num_beams" in SEARCHES[name]:
        assert torch.equal(ours.beam_indices, expected.beam_indices)
        assert_close(ours.sequences_scores, expected.sequences_scores)
    assert sum(replays) > 0


def test_other_ways_to_call(model):
    ids, holes = tokens(2, 6), torch.tensor([[1, 0, 0, 1, 1, 1], [0, 1, 1, 0, 1, 1]])
    config = GenerationConfig(max_length=11, use_cache=False)
    assert torch.equal(generate(model, ids, config), model.generate(ids, config))
    assert_same_logits(model, inputs=ids, attention_mask=holes, max_new_tokens=3)
    assert_same_logits(model, bos_token_id=4, max_new_tokens=3)
    assert_same_logits(model, inputs=ids, position_ids=torch.arange(6)[None], max_new_tokens=1)


@pytest.mark.parametrize("search", ["end_tokens", "beams_that_end", "beams_that_stop_early"])
def test_finished_rows_leave_the_passes(search, model, batch, passes):
    generate(model, **batch, **SEARCHES[search], max_new_tokens=40)
    assert passes[-1] <= passes[1] // 2


def test_memory_follows_the_tokens(model, tight_pool):
    cache = PromptCache()
    prompts = torch.cat([tokens(1, 320).expand(8, -1), tokens(8, 16)], 1)
    stop = [lambda ids, _: torch.full((8,), ids.shape[1] == 336 + 33)]
    generate(model, prompts, max_new_tokens=10**9, stopping_criteria=stop, cache=cache)
    assert cache.token_bytes == 2 * 2 * (16 + 16) * 4
    assert cache.peak_bytes == (320 + 8 * (16 + 32)) * cache.token_bytes
    assert cache.reserved_bytes <= 1.3 * cache.peak_bytes


def test_a_step_has_one_plan_for_each_mask_and_shares_the_document(monkeypatch):
    model, made, plan = small("gemma2", num_hidden_layers=4), [], tl.plan
    monkeypatch.setattr(tl, "plan", lambda *a, **k: made.append(plan(*a, **k)) or made[-1])
    generate(model, tokens(1, 512), do_sample=True, num_return_sequences=8, max_new_tokens=5)
    _, _, _, full = made  # windowed and full, for the prefill and then for all steps
    assert full.stats.kv_bytes_saved == 7 * 512 * 2 * (16 + 16) * 4


def test_a_prompt_cache_outlives_calls(model, batch, tight_pool):
    cache = PromptCache()
    generate(model, torch.tensor([[*DOCUMENT, 1]]), max_new_tokens=2, cache=cache)
    assert cache.prefilled_tokens == 38
    assert_same_logits(model, {"cache": cache}, **batch, max_new_tokens=4)
    assert cache.prefilled_tokens == 38 + 1 + 4 + 1 + 9  # all past the document's whole pages
    reserved = cache.reserved_bytes
    for seed in range(1, 5):
        other = tokens(1, 60, seed=seed)
        assert_same_logits(model, {"cache": cache}, inputs=other, max_new_tokens=2)
    assert cache.reserved_bytes == reserved
    assert generate(model, **batch, max_new_tokens=1, cache=cache, **EVERYTHING).cache is cache
    with pytest.raises(ValueError, match="another model"):
        generate(small("qwen3"), **batch, max_new_tokens=1, cache=cache)


def test_a_prompt_cache_forgets_when_the_model_is_trained(batch):
    model, cache = small("qwen3"), PromptCache()
    generate(model, **batch, max_new_tokens=1, cache=cache)
    model(**batch, labels=batch["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert_same_logits(model, {"cache": cache}, **batch, max_new_tokens=3)


def test_a_model_that_was_loaded_in_inference_mode(batch):
    with torch.inference_mode():
        assert_same_logits(small("qwen3"), **batch, max_new_tokens=3)


def test_an_interrupted_call_leaves_the_model_as_it_was_and_the_cache_usable(batch):
    model, cache = small("qwen3"), PromptCache()
    generate(model, tokens(1, 2), max_new_tokens=1)
    before = model.config.to_dict(), set(vars(model))

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate(model, **batch, max_new_tokens=3, cache=cache)
    hook.remove()
    assert model.config._attn_implementation == "eager"
    assert (model.config.to_dict(), set(vars(model))) == before
    assert_same_logits(model, {"cache": cache}, **batch, max_new_tokens=3)


def test_calls_from_several_threads(model, batch):
    expected = model.generate(**batch, max_new_tokens=10)
    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(generate, model, **batch, max_new_tokens=10) for _ in range(3)]
    assert all(torch.equal(call.result(), expected) for call in calls)
    assert model.config._attn_implementation == "eager"


def test_a_model_that_changes_its_dtype(batch):
    model = small("qwen3")
    options = {"max_new_tokens": 1, **EVERYTHING}
    exact = generate(model, **batch, **options).logits[0]
    with torch.autocast("cpu", torch.bfloat16):
        mixed = generate(model, **batch, **options).logits[0]
    rounded = generate(model.bfloat16(), **batch, **options).logits[0]
    assert all(0 < (logits - exact).norm() < 0.05 * exact.norm() for logits in (mixed, rounded))


def test_a_graph_is_captured_again_only_when_it_no_longer_fits(model, captures, monkeypatch):
    assert_same_logits(model, inputs=tokens(3, 5), max_new_tokens=40)
    assert captures == [38]
    assert_same_logits(model, inputs=tokens(3, 5), max_new_tokens=9, disable_compile=True)
    assert captures == [38]
    monkeypatch.setattr(_decode, "SPARE_TABLE_PAGES", 0)
    assert_same_logits(model, inputs=tokens(3, 5), max_new_tokens=40)
    assert captures[1:] == [10, 27]
    monkeypatch.setattr(_decode, "ROWS_THAT_COST_NOTHING", 1)
    ends = {"eos_token_id": list(range(1, 97, 4)), "max_new_tokens": 25}
    assert torch.equal(*both_ways(model, inputs=tokens(9, 5), **ends))
    assert len(captures) > 4


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "gpt2"])
def test_a_step_takes_no_value_to_or_from_the_host(kind, batch, monkeypatch):
    """A graph would replay the value of the step that it captured."""
    operators = set()

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*arguments, **keywords or {})

    def run_and_list(run, _):
        result = run()
        with Listing():
            run()
        return result, None

    monkeypatch.setattr(_graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(_graphs, "run_and_capture", run_and_list)
    generate(small(kind), **batch, max_new_tokens=6)
    assert "embedding" in operators
    assert not operators & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "lift_fresh"}


def test_a_step_that_cannot_be_captured_runs_eagerly(model, batch, tight_pool, monkeypatch):
    attempts = []
    monkeypatch.setattr(_graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(_graphs, "run_and_capture", lambda run, _: (run(), attempts.append(1)))
    assert_same_logits(model, **batch, max_new_tokens=40)
    assert attempts == [1]


@pytest.mark.parametrize("kind", DECODERS)
def test_on_a_gpu(kind, cuda):
    """Rounding may change a choice, so the model's own pass reads the tokens that we chose."""
    model, batch = small(kind, cuda), left_padded(PROMPTS, cuda)
    passes = []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    ours = generate(model, **batch, max_new_tokens=20, **EVERYTHING)
    if kind in ("qwen3", "mistral", "gemma2"):
        assert len(passes) == 4  # the shapes, the prefill, one step, and its capture
    ids = ours.sequences[:, :-1]
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 19), value=1)
    with torch.no_grad():
        expected = model(ids, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, -20:]
    assert_close(torch.stack(ours.logits, 1), expected.float())


REFUSED_ARGUMENTS = {
    "inputs_embeds": {"inputs_embeds": torch.zeros(1, 4, 32)},
    "output_hidden_states": {"output_hidden_states": True},
    "output_attentions": {"output_attentions": True},
    "DynamicCache": {"cache": DynamicCache()},
    "quantized": {"cache_implementation": "quantized"},
    "paged": {"cache_implementation": "paged"},
    "assisted generation": {"prompt_lookup_num_tokens": 2},
    "assistant_model": {"assistant_model": object()},
    "contrastive search": {"penalty_alpha": 0.5, "top_k": 4},
    "custom_generate": {"custom_generate": print},
    "synced_gpus": {"synced_gpus": True},
    "token_healing": {"token_healing": True},
    "right padding": {"attention_mask": torch.tensor([[1, 1, 1, 0]])},
    "attention_mask is": {"attention_mask": torch.tensor([[0, 1, 1]])},
    "position_ids": {"position_ids": torch.tensor([[3, 4, 5, 6]])},
    "prefill_chunk_size": {"prefill_chunk_size": -1},
    "max_tokens": {"max_tokens": 3},
}


@pytest.mark.parametrize("words", REFUSED_ARGUMENTS)
def test_refused_arguments(words, model):
    with pytest.raises(ValueError, match=words):
        generate(model, tokens(1, 4), max_new_tokens=2, **REFUSED_ARGUMENTS[words])


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
    "factor": 2.0,
    "original_max_position_embeddings": 4,
}
REFUSED_MODELS = {
    "encoder-decoder": lambda: small("t5", auto=AutoModelForSeq2SeqLM, d_ff=8),
    "MambaForCausalLM": lambda: small("mamba"),
    "type 'conv'": lambda: small("lfm2", layer_types=["conv", "full_attention"]),
    "attention interface": lambda: small("bloom"),
    "not causal": lambda: small("qwen3", is_causal=False),
    "longrope": lambda: small("llama", rope_parameters=LONG_ROPE),
    "sliding_window": lambda: small("llama", sliding_window=4),
    "holes": lambda: small("mistral"),
    "not a transformers model": lambda: torch.nn.Linear(1, 1),
}


@pytest.mark.parametrize("words", REFUSED_MODELS)
def test_refused_models(words):
    model, mask = REFUSED_MODELS[words](), torch.tensor([[1, 0, 1, 1, 1]])
    with pytest.raises((ValueError, TypeError), match=words):
        generate(model, tokens(1, 5), attention_mask=mask, max_new_tokens=2)


def test_a_generate_from_the_models_repository_is_refused_but_ours_may_take_its_place(batch):
    model = small("qwen3")
    expected = model.generate(**batch, max_new_tokens=3)
    model.generate = partial(lambda model, **_: None, model=model)  # as `from_pretrained` does
    with pytest.raises(ValueError, match="generate method of its own"):
        generate(model, **batch, max_new_tokens=3)
    model.generate = partial(generate, model)
    assert torch.equal(model.generate(**batch, max_new_tokens=3), expected)


STORY = "The lighthouse at Kell Point was built in 1871. Its keeper, Mara, had two cats. "
QUESTIONS = ["Q: Who was the keeper? A:", "Q: When was it built, and where? A:", "In short,"]


@pytest.fixture(
    scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
)
def pretrained(request):
    tokenizer = AutoTokenizer.from_pretrained(request.param, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32), tokenizer


@pytest.mark.parametrize("beams", [1, 3])
def test_pretrained_models_give_the_same_tokens(pretrained, beams):
    model, tokenizer = pretrained
    batch = tokenizer([STORY + each for each in QUESTIONS], padding=True, return_tensors="pt")
    assert torch.equal(*both_ways(model, **batch, num_beams=beams, max_new_tokens=8))


def test_streaming_up_to_a_stop_string(pretrained):
    model, tokenizer = pretrained
    arguments = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt")
    arguments.update(stop_strings="Friday", tokenizer=tokenizer, max_new_tokens=9)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    with ThreadPoolExecutor() as threads:
        threads.submit(generate, model, **arguments, streamer=streamer)
        assert "".join(streamer) == " Thursday, Friday"
