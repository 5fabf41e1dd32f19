"""The accuracy rule against PyTorch itself, on random data and on a real model's."""

import ml_dtypes
import numpy as np
import pytest
import torch

import trunkline as tl
from batches import Batch, make_batch, make_latent_batch, problems, reference
from tensors import to_numpy, to_torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_PROMPT = " ".join(
    f"Rule {number}: parcels for depot {number * 7 % 23} leave from platform {number % 5 + 1}."
    for number in range(1, 25)
)
QUESTIONS = [
    "Which platform serves depot 14?",
    "How many rules are there?",
    "A parcel for depot 5 was left on platform 1 overnight. Say whether that was right, and why.",
    "Thanks!",
]


@pytest.fixture(params=[ml_dtypes.bfloat16, np.float16, np.float32])
def dtype(request, device):
    if device == "cuda" and request.param == np.float32:
        pytest.skip("GPUs take 16-bit inputs")
    return request.param


def plain_pytorch(batch, device, **mask):
    outs = []
    for arrays in problems(batch, **mask):
        q, k, v = (to_torch(array, device) for array in arrays)
        outs.append((torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v)[:, 0])
    return to_numpy(torch.stack(outs))


def assert_accurate(batch, device, **mask):
    """At most twice PyTorch's error, plus one rounding of the largest output, token by token."""
    expected, expected_lse = reference(batch, **mask)

    def errors(out):
        return np.abs(out.astype(np.float64) - expected).max(axis=(1, 2))

    rounding = float(ml_dtypes.finfo(batch.q.dtype).eps) / 2 + 1e-6
    floor = rounding * np.abs(expected).max(axis=(1, 2))
    allowed = 2 * errors(plain_pytorch(batch, device, **mask)) + floor

    tensors = to_torch(batch, device)
    for isa in tl.info().isas if device == "cpu" else [""]:
        tl.set_isa(isa)
        plan = tl.plan(*tensors, **mask)
        out, lse = plan.run(*tensors.layer, return_lse=True)
        assert plan.stats.shared_nodes > 0
        assert (errors(to_numpy(out)) <= allowed).all(), isa
        np.testing.assert_allclose(to_numpy(lse), expected_lse, rtol=5e-6, atol=5e-6, err_msg=isa)


def test_random_decode(device, dtype):
    assert_accurate(make_batch(2048, range(1, 200, 9), dtype=dtype, dim=128), device)


def test_latent_with_several_query_tokens(device, dtype):
    batch = make_latent_batch(2048, range(3, 200, 17), tokens=15, heads=(2, 1), dtype=dtype)
    assert_accurate(batch, device, cu_seqlens_q=[0, 3, *range(5, 16)])


@pytest.fixture(scope="module")
def real_layer():
    """For each prompt: its ids, and a middle layer's Q, K, V and output as [tokens, heads, dim]."""
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    recorded = []

    def attend_and_record(module, q, k, v, *_mask, **_options):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        if module.layer_idx == 12:
            recorded.append([each[0].transpose(0, 1).numpy() for each in (q, k, v, out)])
        return out.transpose(1, 2), None

    AttentionInterface.register("recording", attend_and_record)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, attn_implementation="recording", dtype=torch.float32
    ).model
    model.layers = model.layers[:13]

    prompts = []
    for question in QUESTIONS:
        chat = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]
        prompts.append(tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"])
        with torch.no_grad():
            model(torch.tensor([prompts[-1]]), use_cache=False)
    return list(zip(prompts, recorded, strict=True))


def paged(real_layer, dtype, queries):
    """Caches the prompts as an engine does: a page is reused if all tokens up to its end match."""
    page_of_prefix = {}
    table = np.full((len(real_layer), 64), -1)
    caches = np.full((2, table.size, 16, 3, 64), np.nan, dtype)
    for row, (ids, (_, k, v, _)) in zip(table, real_layer, strict=True):
        for column, start in enumerate(range(0, len(ids), 16)):
            row[column] = page_of_prefix.setdefault(tuple(ids[: start + 16]), len(page_of_prefix))
        positions = np.arange(len(ids))
        tl.append(k, v, *caches, row[positions // 16] * 16 + positions % 16)
    q = np.concatenate([q[-queries:] for _, (q, *_) in real_layer]).astype(dtype)
    return Batch(q, *caches, table, np.array([len(ids) for ids, _ in real_layer]))


@pytest.mark.parametrize("queries", [1, 6])
def test_real_layer(real_layer, device, dtype, queries):
    offsets = np.arange(len(QUESTIONS) + 1) * queries
    assert_accurate(paged(real_layer, dtype, queries), device, cu_seqlens_q=offsets)


def test_real_layer_gives_what_the_model_computed(real_layer):
    expected = [out[-1] for _, (*_, out) in real_layer]
    out = tl.paged_attention(*paged(real_layer, np.float32, 1))
    np.testing.assert_allclose(out, expected, rtol=0, atol=2e-5, equal_nan=False)
