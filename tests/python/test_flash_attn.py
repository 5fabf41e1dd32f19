"""The drop-in modules for FlashAttention 2 and 3, on dense and packed tensors."""

import inspect
import math

import pytest
import torch

from flash_rules import (
    ATTENTION,
    DIM,
    HEADS,
    assert_results,
    compiled,
    ints,
    make_tensors,
    moved,
    packed,
    randn,
    reference,
    spans,
)
from trunkline.compat import flash_attn as fa2
from trunkline.compat import flash_attn_3 as fa3


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def check_attention(module, arguments, device, function=None):
    q, k, v, offsets = (arguments.get(name) for name in ("q", "k", "v", "cu_seqlens_k"))
    used = arguments.get("seqused_k", [None] * 3)
    own = [(k[span][:n], v[span][:n]) for span, n in zip(spans(k, offsets), used, strict=True)]
    if function is None:
        function = module.flash_attn_func if offsets is None else module.flash_attn_varlen_func
    results = function(**moved(arguments, device), return_attn_probs=True)
    assert_results(results, reference(arguments, q, own), module, q.dtype)
    assert [each.numel() for each in results[2:]] == ([0] if module is fa2 else [])
    assert torch.equal(function(**moved(arguments, device)), results[0])


@pytest.mark.parametrize("layout", [dict, packed], ids=["dense", "packed"])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(device, name, layout):
    module, shapes, options = ATTENTION[name]
    check_attention(module, layout(make_tensors(**shapes) | options), device)


def test_used_lengths(device):
    used = {"seqused_q": ints(1, 2, 9), "seqused_k": ints(30, 0, 13), "causal": True}
    check_attention(fa3, packed(make_tensors()) | used, device)


@pytest.mark.parametrize("used", [{}, {"seqused_q": ints(0, 3, 2)}], ids=["all", "some"])
def test_q_may_be_padded_past_its_offsets(used):
    padded = {"cu_seqlens_q": ints(0, 1, 5, 11), "causal": True}
    check_attention(fa3, packed(make_tensors()) | padded | used, "cpu")


def test_column_major_v(device):
    tensors = make_tensors()
    tensors["v"] = tensors["v"].transpose(1, 3).contiguous().transpose(1, 3)
    check_attention(fa3, tensors, device)


@pytest.mark.parametrize("module", [fa2, fa3])
def test_k_without_tokens(device, module):
    q, k, v = moved(make_tensors(), device).values()
    out, lse, *_ = module.flash_attn_func(q, k[:, :0], v[:, :0], return_attn_probs=True)
    assert not out.any()
    assert (lse == math.inf).all()


def test_stacked_forms(device):
    qkv, offsets = randn(3, 7, 3, HEADS, DIM).to(device), ints(0, 7, 14, 21).to(device)
    (q, k, v), flat = qkv.unbind(2), qkv.flatten(0, 1)
    lengths = offsets, offsets, 7, 7
    options = {"softmax_scale": 0.3, "causal": True, "window_size": (3, 0), "softcap": 2.0}
    expected = fa3.flash_attn_func(q, k, v, **options)
    for out in (
        fa3.flash_attn_qkvpacked_func(qkv, **options),
        fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), num_heads_q=HEADS, **options),
        fa2.flash_attn_qkvpacked_func(qkv, **options),
        fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], **options),
        fa2.flash_attn_varlen_qkvpacked_func(flat, offsets, 7, **options),
        fa2.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], *lengths, **options),
    ):
        torch.testing.assert_close(out.view_as(expected), expected)


def test_fa2_varlen_takes_pages(device):
    arguments = packed(make_tensors()) | {"causal": True}
    table = torch.tensor([[0, 1, 2], [-1, -1, -1], [0, -1, -1]], dtype=torch.int32)
    k, v = arguments["k"], arguments["v"]
    expected = reference(arguments, arguments["q"], [(k[:n], v[:n]) for n in (47, 0, 13)])
    arguments |= {"k": k.unflatten(0, (3, 20)), "v": v.unflatten(0, (3, 20)), "block_table": table}
    results = fa2.flash_attn_varlen_func(**moved(arguments, device), return_attn_probs=True)
    assert_results(results, expected, fa2)


def test_combine(device):
    outs = torch.randn(3, 2, HEADS, 5, DIM, device=device).transpose(2, 3)
    lses = torch.randn(3, 2, HEADS, 5, device=device).mT
    lses[1:, 0] = -math.inf
    expected = (outs * lses.softmax(0)[..., None]).sum(0)
    out, lse = fa3.flash_attn_combine(outs, lses)
    torch.testing.assert_close((out, lse), (expected, lses.logsumexp(0)))
    assert lse.stride(1) == 1

    rounded = fa3.flash_attn_combine(outs, lses, out_dtype=torch.bfloat16)[0]
    torch.testing.assert_close(rounded, expected.bfloat16())
    given = torch.empty_like(outs[0])
    assert fa3.flash_attn_combine(outs, lses, given)[0] is given
    assert torch.equal(given, out)
    with pytest.raises(ValueError, match="lse_partial"):
        fa3.flash_attn_combine(outs, lses.mT)
    with pytest.raises(TypeError, match="out_dtype"):
        fa3.flash_attn_combine(outs, lses, given, torch.float16)


@pytest.mark.parametrize("name", ["qv", "causal_alibi"])
def test_attention_compiles(device, name):
    module, shapes, options = ATTENTION[name]
    arguments = packed(make_tensors(**shapes) | options)
    check_attention(module, arguments, device, compiled(module.flash_attn_varlen_func))


FA3_OPTIONS = (
    "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap "
    "num_splits pack_gqa deterministic sm_margin return_attn_probs"
)
FA2_OPTIONS = (
    "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic "
    "return_attn_probs"
)
VARLEN = "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
CACHE = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
PARAMETERS = {
    fa3.flash_attn_func: f"q k v {FA3_OPTIONS}",
    fa3.flash_attn_varlen_func: f"{VARLEN} seqused_q seqused_k {FA3_OPTIONS}",
    fa3.flash_attn_with_kvcache: f"q k_cache v_cache k v qv {CACHE} page_table cu_seqlens_q "
    "cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale v_descale softmax_scale "
    "causal window_size attention_chunk softcap rotary_interleaved scheduler_metadata num_splits "
    "pack_gqa sm_margin return_softmax_lse",
    fa2.flash_attn_func: f"q k v {FA2_OPTIONS}",
    fa2.flash_attn_varlen_func: f"{VARLEN} {FA2_OPTIONS} block_table",
    fa2.flash_attn_with_kvcache: f"q k_cache v_cache k v {CACHE} block_table softmax_scale causal "
    "window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse",
}


@pytest.mark.parametrize("function", PARAMETERS)
def test_parameters_are_in_the_originals_order(function):
    assert list(inspect.signature(function).parameters) == PARAMETERS[function].split()
