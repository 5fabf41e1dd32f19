"""vLLM's whole engine, with prefix caching and chunked prefill, against transformers."""

import contextlib

import pytest
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import models
from rig import DEVICE

ON_CPU = DEVICE.type == "cpu"
PREFIX, TAILS, NEW_TOKENS = 512, (3, 20, 150), 5
ELEMENT_BYTES = 4 if ON_CPU else 2
BACKENDS = {"gemma": "TRUNKLINE", "deepseek": "TRUNKLINE_MLA"}
ROW_ELEMENTS = {"gemma": 2 * (32 + 32), "deepseek": 576}  # of a token in one layer's cache

slow = pytest.mark.slow


@contextlib.contextmanager
def engine(model, backend, **arguments):
    defaults = {
        "dtype": "float32" if ON_CPU else "bfloat16",
        "enforce_eager": ON_CPU,
        "compilation_config": {"custom_ops": ["none"]} if ON_CPU else {},  # PyTorch's instead
        "enable_prefix_caching": True,
        "block_size": 16,
        "max_model_len": 1024,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 256,
        "kv_cache_memory_bytes": 1 << 27,
        "skip_tokenizer_init": True,
        "worker_extension_cls": "probe.Probe",
    }
    llm = LLM(model, attention_backend=backend, **defaults | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def random_prompts():
    seeded = torch.Generator().manual_seed(0)
    prefix, *tails = (
        torch.randint(3, models.VOCABULARY, (length,), generator=seeded).tolist()
        for length in (PREFIX, *TAILS)
    )
    return [prefix + tail for tail in tails]


def generate(llm, prompts, new_tokens):
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0)
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)
    return [result.outputs[0] for result in results]


def log_probabilities(model, dtype, prompts, outputs):
    """By transformers, over the vocabulary, at the place of each generated token."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, attn_implementation="eager"
    ).requires_grad_(False)
    logits = [
        reference(torch.tensor([[*prompt, *tokens[:-1]]]), logits_to_keep=len(tokens)).logits[0]
        for prompt, tokens in zip(prompts, (output.token_ids for output in outputs), strict=True)
    ]
    return torch.cat(logits).float().log_softmax(1)


def check_against_transformers(llm, model, prompts, new_tokens=NEW_TOKENS):
    generate(llm, prompts[:1], 1)  # leaves the prefix in the cache
    outputs = generate(llm, prompts, new_tokens)
    tokens = [token for output in outputs for token in output.token_ids]
    steps = [step for output in outputs for step in output.logprobs]
    ours = torch.tensor([step[token].logprob for step, token in zip(steps, tokens, strict=True)])
    exact = log_probabilities(model, torch.float32, prompts, outputs)
    if llm.model_config.dtype == torch.float32:
        assert tokens == exact.argmax(1).tolist()
        tolerance = 1e-4
    else:
        rounded = log_probabilities(model, llm.model_config.dtype, prompts, outputs)
        tolerance = 2 * (rounded - exact).abs().max().item()
    torch.testing.assert_close(ours, exact[range(len(tokens)), tokens], rtol=0, atol=tolerance)


def bytes_saved(llm):
    """By each rank's best plan, for a layer of the last step."""
    return [max(saved) for saved in llm.collective_rpc("kv_bytes_saved")]


def two_prefixes(name):
    """What three requests save if their prefix is read once."""
    return 2 * PREFIX * ROW_ELEMENTS[name] * ELEMENT_BYTES


@pytest.mark.parametrize("name", BACKENDS)
def test_one_rank(folders, name):
    with engine(folders[name], BACKENDS[name]) as llm:
        check_against_transformers(llm, folders[name], random_prompts())
        assert bytes_saved(llm) == [two_prefixes(name)]


@slow
@pytest.mark.parametrize("name", BACKENDS)
def test_bfloat16(folders, name):
    with engine(folders[name], BACKENDS[name], dtype="bfloat16") as llm:
        check_against_transformers(llm, folders[name], random_prompts())


@slow
@pytest.mark.parametrize("name", BACKENDS)
def test_traced_model(folders, name):
    traced = {"enforce_eager": False, "kernel_config": {"enable_jit_warmup": False}}
    if ON_CPU:  # compiling the other layers would take minutes
        traced["compilation_config"] = {"backend": "eager", "custom_ops": ["none"]}
    with engine(folders[name], BACKENDS[name], **traced) as llm:
        check_against_transformers(llm, folders[name], random_prompts())


def speculate(model, backend, /, **drafter):
    """Returns how many tokens were drafted, and how many of them were accepted."""
    drafter |= {"num_speculative_tokens": 3, "attention_backend": backend}
    with engine(model, backend, speculative_config=drafter, disable_log_stats=False) as llm:
        check_against_transformers(llm, model, random_prompts()[:2], 9)
        metrics = {metric.name: metric for metric in llm.get_metrics()}
    return [metrics[f"vllm:spec_decode_num_{kind}_tokens"].value for kind in ("draft", "accepted")]


def test_model_drafts_for_itself(folders):
    model = folders["gemma"]
    drafted, accepted = speculate(model, "TRUNKLINE", method="draft_model", model=model)
    assert drafted > 0
    assert accepted >= (drafted if ON_CPU else 1)  # in bf16, a near tie may go the other way


@slow
def test_latent_model_rejects_the_drafts_of_a_random_head(folders):
    head = {"method": "mtp", "draft_load_config": {"load_format": "dummy"}}
    drafted, accepted = speculate(folders["deepseek"], "TRUNKLINE_MLA", **head)
    assert accepted < drafted


@slow
@pytest.mark.parametrize(
    ("name", "parallel", "shares"),
    [
        ("gemma", "tensor_parallel_size", [0.5, 0.5]),  # a KV head each
        ("gemma", "pipeline_parallel_size", [0, 1]),  # the first layer has a window
        ("deepseek", "tensor_parallel_size", [1, 1]),
        ("deepseek", "pipeline_parallel_size", [1, 1]),
    ],
)
def test_two_ranks_save_their_shares_of_the_prefix(folders, name, parallel, shares):
    if not ON_CPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with engine(folders[name], BACKENDS[name], **{parallel: 2}) as llm:
        check_against_transformers(llm, folders[name], random_prompts())
        assert bytes_saved(llm) == [share * two_prefixes(name) for share in shares]


@slow
def test_questions_on_a_document(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # vLLM's default
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    facts = " ".join(f"Locker {n} holds {n * 7 % 23} books." for n in range(60))
    document = tokenizer(facts).input_ids[:PREFIX]
    questions = ["\nWhat is this list about?", "\nHow many lockers are there?", "\nLocker 3 holds"]
    prompts = [document + tokenizer(question).input_ids for question in questions]
    with engine(model, "TRUNKLINE") as llm:
        check_against_transformers(llm, model, prompts, 24)
        assert bytes_saved(llm) == [2 * PREFIX * 3 * (64 + 64) * ELEMENT_BYTES]
