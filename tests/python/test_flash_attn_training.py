"""Gradients and dropout of the drop-in modules for FlashAttention."""

import pytest
import torch

from flash_rules import (
    ATTENTION,
    DIM,
    HEADS,
    KV_HEADS,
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
from formula import assert_near
from trunkline.compat import flash_attn as fa2
from trunkline.compat import flash_attn_3 as fa3


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_gradients(results, expected, inputs):
    """Of a loss on each of the results."""
    weights = [randn(*result.shape) for result in results]
    ours, wanted = (
        torch.autograd.grad(each, inputs, [w.to(x) for w, x in zip(weights, each, strict=True)])
        for each in (results, expected)
    )
    assert_near(ours, tuple(gradient.double() for gradient in wanted))


def learning(arguments):
    return [arguments[name].requires_grad_() for name in "qkv"]


@pytest.mark.parametrize("layout", [dict, packed], ids=["dense", "packed"])
@pytest.mark.parametrize("name", ["window_and_softcap", "narrower_v", "odd_dim", "alibi"])
def test_backward(device, name, layout):
    module, shapes, options = ATTENTION[name]
    arguments = layout(make_tensors(**shapes) | options | {"deterministic": True})
    if layout is packed:  # the reference's gradient is NaN where a query sees no key
        arguments["cu_seqlens_k"] = ints(0, 30, 40, 60)
    q, k, v = inputs = learning(arguments)
    function = module.flash_attn_func if layout is dict else module.flash_attn_varlen_func
    results = function(**moved(arguments, device), return_attn_probs=True)[:2]
    own = [(k[span], v[span]) for span in spans(k, arguments.get("cu_seqlens_k"))]
    expected = reference(arguments, q, own)
    assert_results(results, expected, module)
    assert_gradients(results, expected, inputs)


@pytest.mark.parametrize("module", [fa2, fa3])
def test_compiled_backward_of_packed_qkv(device, module):
    qkv = randn(3, 7, 3, HEADS, DIM).requires_grad_()
    out = compiled(module.flash_attn_qkvpacked_func)(qkv.to(device), causal=True)
    q, k, v = qkv.unbind(2)
    expected, _ = reference({"causal": True}, q, list(zip(k, v, strict=True)))
    assert_gradients([out], [expected], qkv)


@pytest.mark.parametrize("layout", [dict, packed], ids=["dense", "packed"])
def test_dropout_and_its_gradients_fit_the_mask_that_is_returned(device, layout):
    arguments = make_tensors(queries=40) | {"dropout_p": 0.25}
    arguments |= {name: randn(3, 150, KV_HEADS, DIM) for name in "kv"}
    if layout is packed:
        arguments = packed(arguments) | {
            "cu_seqlens_k": ints(0, 200, 250, 450),
            "max_seqlen_k": 200,
        }
    q, k, v = inputs = learning(arguments)
    function = fa2.flash_attn_func if layout is dict else fa2.flash_attn_varlen_func
    out, _, signed = function(**moved(arguments, device), return_attn_probs=True)
    assert signed.shape == (3, HEADS, 128, 256)
    assert abs((signed < 0).sum() / (signed != 0).sum() - 0.25) < 0.01

    expected = torch.zeros(out.shape, dtype=torch.float64)
    requests = spans(q, arguments.get("cu_seqlens_q")), spans(k, arguments.get("cu_seqlens_k"))
    for shown, queries, keys in zip(signed.cpu(), *requests, strict=True):
        own_k, own_v = (x[keys].double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
        weights = (torch.einsum("ihd,jhd->hij", q[queries].double(), own_k) / DIM**0.5).softmax(-1)
        shown = shown[:, : weights.shape[1], : weights.shape[2]]
        assert_near(shown.abs(), weights)
        expected[queries] = torch.einsum("hij,jhd->ihd", weights * (shown >= 0) / 0.75, own_v)
    assert_near(out, expected)
    assert_gradients([out], [expected], inputs)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_is_ignored(device, is_compiled):
    qkv = randn(2, 9, 3, HEADS, DIM).to(device).requires_grad_()

    def results(function):
        torch.manual_seed(0)
        return function(qkv, dropout_p=0.2, return_attn_probs=True)

    function = fa2.flash_attn_qkvpacked_func
    expected = results(function)
    if is_compiled:
        function = torch.compile(function, backend="eager", fullgraph=True)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(results(function), expected, rtol=0, atol=0)


def test_dropout_over_pages_is_refused():
    with pytest.raises(NotImplementedError, match=r"dropout_p is 0\.1"):
        fa2.flash_attn_varlen_func(**packed(make_tensors()), dropout_p=0.1, block_table=ints([0]))


@pytest.mark.parametrize("name", ["wide_v", "qv", "fp8"])
def test_what_has_no_backward_still_runs_forward_in_grad_mode(name):
    _, shapes, options = ATTENTION[name]
    tensors = make_tensors(**shapes)
    learning(tensors)
    out = fa3.flash_attn_func(**tensors, **options)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()
