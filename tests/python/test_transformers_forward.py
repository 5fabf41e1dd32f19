"""`attn_implementation="trunkline"` against transformers' plain attention."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, CompileConfig

import trunkline as tl
import trunkline.integrations.transformers
from models import DECODERS, assert_close, small, tokens

PADDINGS = {
    "none": ["11111111111111111111"] * 2,
    "left": ["00000111111111111111", "11111111111111111111", "00000000000000000001"],
    "right": ["11111111111111100000", "11111111111111111111", "10000000000000000000"],
    "both": ["00011111111111111000", "01111111111111111111"],
    "holes": ["00111100011111101111", "11111111111111111111", "10101111111100111100"],
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def padding(name, device="cpu"):
    return torch.tensor([list(map(int, row)) for row in PADDINGS[name]], device=device)


def both_ways(model, call):
    """Ours, then the reference."""
    model.set_attn_implementation("eager")
    expected = call()
    model.set_attn_implementation("trunkline")
    return call(), expected


def assert_same_output(model, real=..., **inputs):
    ours, expected = both_ways(model, lambda: model(**inputs)[0])
    assert ours.isfinite().all()
    assert_close(ours[real], expected[real])


@pytest.mark.parametrize("kind", DECODERS)
def test_decoders_with_any_padding(kind, device):
    model = small(kind, device)
    for name in PADDINGS:
        mask = padding(name, device)
        ids = tokens(*mask.shape).to(device)
        assert_same_output(model, mask.bool(), input_ids=ids, attention_mask=mask)


@pytest.mark.parametrize(
    ("kind", "changes"), [("bert", {}), ("modernbert", {"local_attention": 6})]
)
def test_encoders_with_any_padding(kind, changes, device):
    model = small(kind, device, AutoModel, head_dim=8, **changes)
    for name in PADDINGS:
        mask = padding(name, device)
        ids = tokens(*mask.shape).to(device)
        assert_same_output(model, mask.bool(), input_ids=ids, attention_mask=mask)


def test_a_model_whose_other_layers_read_the_padding_agrees_with_sdpa():
    """A query that sees no key gives zeros in both, but the mean of V in eager attention."""
    model = small("recurrent_gemma", num_hidden_layers=4, lru_width=32, head_dim=8)
    for weight in model.parameters():
        weight.normal_(std=0.3)  # its own are too small to carry much
    mask, states = padding("left"), {}
    for name in ("eager", "sdpa", "trunkline"):
        model.set_attn_implementation(name)
        states[name] = model.model(tokens(3, 20), attention_mask=mask)[0][mask.bool()]
    assert_close(states["trunkline"], states["sdpa"])
    assert (states["eager"] - states["sdpa"]).abs().max() > 1e-3 * states["sdpa"].abs().max()


def test_cross_attention():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.3}
    model = small("bart", auto=AutoModelForSeq2SeqLM, **sizes)
    inputs = {"input_ids": tokens(3, 20), "decoder_input_ids": tokens(3, 5)}
    assert_same_output(model, **inputs)
    for name in ("right", "holes"):
        assert_same_output(model, **inputs, attention_mask=padding(name))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "llama4_text"])
def test_stock_generate(kind, cache):
    model = small(kind)
    options = {"cache_implementation": cache, "max_new_tokens": 9, "output_logits": True}
    for mask in (padding("none"), padding("left"), padding("holes")[:2]):
        inputs = {"input_ids": tokens(*mask.shape), "attention_mask": mask, **options}
        ours, expected = both_ways(
            model, lambda inputs=inputs: model.generate(**inputs, return_dict_in_generate=True)
        )
        assert_close(torch.stack(ours.logits), torch.stack(expected.logits))


def test_stock_generate_compiles_its_step_with_a_static_cache():
    model, mask = small("qwen3", num_hidden_layers=1), padding("left")
    inputs = {"input_ids": tokens(*mask.shape), "attention_mask": mask, "max_new_tokens": 6}
    expected, graphs = model.generate(**inputs), []
    compiling = CompileConfig(backend=lambda graph, *_, **__: graphs.append(graph) or graph)
    compiling._compile_all_devices = True  # as it does by itself on a GPU
    model.set_attn_implementation("trunkline")
    ours = model.generate(**inputs, cache_implementation="static", compile_config=compiling)
    assert torch.equal(ours, expected)
    assert 1 <= len(graphs) <= 2


def test_layers_that_get_no_mask():
    model = small("vit", auto=AutoModel, image_size=8, patch_size=2, head_dim=8)
    assert_same_output(model, pixel_values=torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "llama4_text"])
def test_packed_sequences_do_not_see_each_other(kind, device):
    model, ids = small(kind, device), tokens(1, 20).to(device)
    expected = torch.cat([model(part).logits for part in ids.split([3, 17], 1)], 1)
    model.set_attn_implementation("trunkline")
    positions = torch.tensor([[*range(3), *range(17)]], device=device)
    two_rows = model(ids.expand(2, -1), position_ids=positions, use_cache=False).logits
    assert_close(two_rows, expected)
    starts = torch.tensor([0, 3, 20], dtype=torch.int32, device=device)
    offsets = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    assert_close(model(ids, position_ids=positions, **offsets).logits, expected)


def test_a_written_out_mask(device):
    model = small("qwen3", device)
    visible = torch.ones(1, 1, 12, 12, dtype=torch.bool, device=device).tril()
    visible[..., :5, :5] = True  # a prefix that sees all of itself
    visible[..., 7] = False
    additive = torch.where(visible, 0, -torch.inf).to(model.dtype)
    ids = tokens(2, 12).to(device)
    assert_same_output(model, input_ids=ids, attention_mask=additive)
    assert torch.equal(*(model(ids, attention_mask=mask).logits for mask in (visible, additive)))


def test_padded_batches_are_read_in_place(monkeypatch):
    model, seen, attention = small("qwen3"), [], tl.attention
    model.set_attn_implementation("trunkline")

    def spy(q, k, v, **options):
        seen.append(k.data_ptr())
        return attention(q, k, v, **options)

    monkeypatch.setattr(tl, "attention", spy)
    cache = model(tokens(2, 20), attention_mask=padding("both")).cache
    assert seen == [layer.keys.data_ptr() for layer in cache.layers]


def test_autocast():
    model = small("mistral")
    with torch.autocast("cpu", torch.bfloat16):
        ours, expected = both_ways(model, lambda: model(tokens(2, 9)).logits.float())
    assert (ours - expected).norm() < 0.05 * expected.norm()


def test_what_cannot_be_honoured_is_refused():
    model, ids = small("qwen3"), tokens(1, 4)
    model.set_attn_implementation("trunkline")
    gap = torch.ones(1, 1, 4, 4, dtype=torch.bool)
    gap[..., 3, 1] = False
    for mask, words in [
        (gap, "not adjacent"),
        (torch.rand(1, 1, 4, 4), "holds a bias"),
        (torch.zeros(1, 1, 4, 4, requires_grad=True), "attention_mask requires grad"),
        (gap.expand(1, 4, 4, 4), r"as \[1, 4, 4, 4\]"),
    ]:
        with pytest.raises(ValueError, match=words), torch.enable_grad():
            model(ids, attention_mask=mask)
    with pytest.raises(ValueError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="cu_seq_lens_q cannot be combined"):
        model(ids, torch.tensor([[0, 1, 1, 1]]), cu_seq_lens_q=torch.tensor([0, 4]))


def test_models_that_would_lose_their_bias_or_mask_are_refused():
    ids = tokens(1, 4)
    t5 = small("t5", auto=AutoModelForSeq2SeqLM, d_ff=16, num_decoder_layers=1)
    t5.set_attn_implementation("trunkline")
    with pytest.raises(ValueError, match="T5Attention passes position_bias"):
        t5(ids, decoder_input_ids=ids)
    bloom = AutoModelForCausalLM.from_config(small("bloom").config, attn_implementation="trunkline")
    with pytest.raises(ValueError, match="outside transformers' attention interface"):
        bloom(ids)
