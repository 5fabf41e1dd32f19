"""Autograd through `attention` and `merge`. The C++ tests sweep the kernels' options."""

import runpy
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import formula
import trunkline as tl
from formula import assert_near, draw, fp64
from gpu import capture, without_waiting
from trunkline import torch_ops  # noqa: F401 (registers the operators)

EXAMPLE = Path(__file__).parents[2] / "examples/train_on_completions.py"


def leaves(*shapes, **options):
    return [draw(*x, seed=i, **options).requires_grad_() for i, x in enumerate(shapes)]


def qkv(device="cpu", tokens=(2, 32), heads=(4, 2), dims=(32, 32), **options):
    shapes = [(*tokens, heads[min(i, 1)], dims[i // 2]) for i in range(3)]
    return leaves(*shapes, device=device, **options)


def gradients(results, inputs):
    """Of a loss that gives each element of each result a weight of its own."""
    results = results if isinstance(results, tuple) else (results,)
    weights = [draw(*x.shape, seed=9 + i).to(x) for i, x in enumerate(results)]
    return torch.autograd.grad(results, inputs, weights)


def by_formula(q, k, v, **options):
    states = [formula.attend(*sequence, **options) for sequence in zip(q, k, v, strict=True)]
    return tuple(map(torch.stack, zip(*states, strict=True)))


def assert_gradients(actual, expected, dtype=torch.float16):
    assert_near(tuple(actual), tuple(map(fp64, expected)), dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "window": (9, 0), "sink_tokens": 2, "scale": 0.3},
        {"attention_chunk": 12, "softcap": 2.0, "alibi_slopes": torch.linspace(0, 0.3, 4)},
    ],
    ids=["plain", "window", "scores"],
)
def test_gradients_through_the_output_and_the_lse(device, options):
    inputs = [*qkv(device, dims=(48, 32)), draw(4, device=device).requires_grad_()]
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    attend = partial(tl.attention, *inputs[:3], sink_logits=inputs[3], return_lse=True, **options)
    expected = by_formula(*inputs[:3], sink_logits=inputs[3], **options)
    assert_gradients(gradients(attend(), inputs), gradients(expected, inputs))
    results = attend()
    with torch.no_grad():
        assert_same(attend(), results)


@pytest.mark.parametrize("index", range(4), ids=["q", "k", "v", "sink_logits"])
def test_any_one_input_may_learn(index):
    inputs = [*qkv(), draw(4).requires_grad_()]
    expected = gradients(tl.attention(*inputs[:3], sink_logits=inputs[3]), inputs)[index]
    q, k, v, sinks = (x if i == index else x.detach() for i, x in enumerate(inputs))
    assert_same(gradients(tl.attention(q, k, v, sink_logits=sinks), inputs[index])[0], expected)


@pytest.mark.parametrize(("result", "softcap"), [(1, 0.0), (0, 5.0)], ids=["lse", "softcap"])
def test_no_gradient_is_dropped(device, result, softcap):
    inputs, options = qkv(device, (1, 64), dims=(128, 128)), {"causal": True, "softcap": softcap}
    ours, expected = (
        torch.autograd.grad(results[result].sum(), inputs, materialize_grads=True)
        for results in (
            tl.attention(*inputs, **options, return_lse=True),
            by_formula(*inputs, **options),
        )
    )
    assert_gradients(ours, expected)


def test_padded_and_indexed_sequences(device):
    q, k, v = inputs = leaves((4, 6, 4, 32), (3, 20, 2, 32), (3, 20, 2, 32), device=device)
    rows, pads, ends, used = [2, 0, 2, 2], [0, 3, 5, 1], np.array([20, 9, 17, 12]), [6, 6, 2, 4]
    expected = torch.zeros(q.shape, dtype=torch.float64)
    for i, row in enumerate(rows):
        keys = row, slice(pads[i], ends[i])
        expected[i, : used[i]] = formula.attend(q[i, : used[i]], k[keys], v[keys], causal=True)[0]
    batch = {"batch_index": rows, "left_pad": pads, "seqused_k": ends, "seqused_q": used}
    out = tl.attention(q, k, v, **batch, causal=True)
    ends[:] = 0  # autograd cannot see this, so it must have a copy
    assert_gradients(gradients(out, inputs), gradients(expected, inputs))


@pytest.fixture
def deterministic_algorithms():
    """Which also fills new tensors with NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic_algorithms")
def test_keys_that_no_query_sees_get_zeros(device):
    q, k, v = inputs = leaves((5, 8, 128), (16, 2, 128), (16, 2, 128), device=device)
    assert torch.empty_like(k).isnan().all()
    ours = gradients(tl.attention(*inputs, cu_seqlens_q=[0, 0, 5], cu_seqlens_k=[0, 7, 12]), inputs)
    assert_gradients(ours, gradients(formula.attend(q, k[7:12], v[7:12])[0], inputs))
    assert not any(gradient[:7].any() or gradient[12:].any() for gradient in ours[1:])


@pytest.mark.parametrize(("queries", "keys"), [(0, 4), (4, 0)])
def test_empty_tensors(device, queries, keys):
    inputs = leaves((1, queries, 4, 32), (1, keys, 2, 32), (1, keys, 2, 32), device=device)
    assert not any(gradient.any() for gradient in gradients(tl.attention(*inputs), inputs))


LAYOUTS = {
    "head_major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "token_major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "column_major": lambda x: x.mT.contiguous().mT,
    "one_row": lambda x: x[0, 0].expand(x.shape),
    "one_value": lambda x: x.flatten()[0].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_of_the_results_may_have_any_strides(device, layout):
    inputs = qkv(device, heads=(4, 1), dims=(128, 128))
    results = tl.attention(*inputs, return_lse=True, deterministic=True)
    strided = [LAYOUTS[layout](draw(*x.shape, seed=5).to(x)) for x in results]
    differentiate = partial(torch.autograd.grad, results, inputs, retain_graph=True)
    assert_same(differentiate(strided), differentiate([x.contiguous() for x in strided]))


def test_offsets_into_a_gradient_pass_32_bits(device):
    inputs, starts = qkv(device, (2100,), (1, 1), (8, 8)), [0, 2048, 2100]
    out = tl.attention(*inputs, cu_seqlens_q=starts, cu_seqlens_k=starts, window=(7, 7))
    d_out = draw(*out.shape, device=device)
    # 4.4 GB, of which the CPU touches one page for each token.
    spread = out.new_empty_strided(out.shape, (2**20, 8, 1)).copy_(d_out)
    differentiate = partial(torch.autograd.grad, out, inputs, retain_graph=True)
    assert_same(differentiate(spread), differentiate(d_out))


def repeat_bits(inputs, runs, **options):
    out, d_out = tl.attention(*inputs, causal=True, **options), draw(*inputs[0].shape).to(inputs[0])
    first = torch.autograd.grad(out, inputs, d_out, retain_graph=True)
    for run in range(runs):
        tl.set_num_threads(1 + run % 4)
        again = torch.autograd.grad(out, inputs, d_out, retain_graph=True)
        assert all(map(torch.equal, again, first))


def test_the_cpu_gives_the_same_bits_on_any_threads():
    repeat_bits(qkv(tokens=(1, 600), heads=(8, 2), dtype=torch.float32), 8)


def test_deterministic_gives_the_same_bits(cuda):
    repeat_bits(qkv(cuda, (1, 4096), (8, 2), (128, 128)), 30, deterministic=True)


@pytest.mark.usefixtures("deterministic_algorithms")
def test_pytorchs_switch_gives_the_same_bits(cuda):
    repeat_bits(qkv(cuda, (1, 4096), (8, 2), (128, 128)), 30)


def test_both_switches_reach_the_extension(monkeypatch, request):
    flags, backward, inputs = [], tl._core.attention_backward, qkv()

    def record(*arguments):
        flags.append(arguments[-2])
        backward(*arguments)

    monkeypatch.setattr(tl._core, "attention_backward", record)
    gradients(tl.attention(*inputs), inputs)
    gradients(tl.attention(*inputs, deterministic=True), inputs)
    request.getfixturevalue("deterministic_algorithms")
    gradients(tl.attention(*inputs), inputs)
    assert flags == [False, True, True]


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def showing_the_mask(device):
    """A step whose output is its weights: q is 0 and V the identity."""
    q, k, _ = qkv(device, (2, 128), (2, 2), (16, 16))
    v = torch.eye(128).to(q)[None, :, None].repeat(2, 1, 2, 1)
    inputs = [(0 * q).detach().requires_grad_(), k, v.requires_grad_()]
    return inputs, draw(2, 128, 2, 128, device=device)


def check_mask(out, ours, inputs, d_out):
    kept = out > 0
    assert torch.equal(out, kept * out.new_tensor(1 / 96))
    assert abs(kept.float().mean() - 0.75) < 0.01  # six deviations
    q, k, v = map(fp64, inputs)
    weights = (torch.einsum("bqhd,bkhd->bqhk", q, k) / 4).softmax(-1) * fp64(kept) / 0.75
    expected = torch.einsum("bqhk,bkhd->bqhd", weights, v)
    assert_gradients(ours, torch.autograd.grad(expected, inputs, fp64(d_out)))
    return kept


def check_masks(step, inputs, d_out):
    masks = []
    for seed in (1, None, 1):
        if seed is not None:
            torch.manual_seed(seed)
        masks.append(check_mask(*step(), inputs, d_out))
    assert torch.equal(masks[0], masks[2]) and not torch.equal(masks[0], masks[1])


def dropout_step(attend, inputs, d_out):
    out = attend(*inputs, dropout=0.25)
    return out.detach(), torch.autograd.grad(out, inputs, d_out)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_dropout_follows_pytorchs_generator(device, wrap):
    arguments = showing_the_mask(device)
    check_masks(partial(dropout_step, wrap(tl.attention), *arguments), *arguments)


def test_each_replay_of_a_training_step_draws_a_mask(cuda):
    inputs, d_out = showing_the_mask(cuda)

    def step():
        # Leaves of its own, since autograd ties each to the stream that first used it.
        return dropout_step(tl.attention, [x.detach().requires_grad_() for x in inputs], d_out)

    without_waiting(step)
    check_masks(capture(step), inputs, d_out)


def test_a_key_gives_one_mask_by_every_route(device):
    inputs, key = qkv(device), (2**64 - 3, 7)
    attend = partial(tl.attention, *inputs, dropout=0.5)
    expected = attend(dropout_key=key)
    assert not torch.equal(attend(dropout_key=(key[0], 8)), expected)
    assert_same(attend(dropout_key=torch.tensor([-3, 7], device=device)), expected)
    with torch.no_grad():
        assert_same(attend(dropout_key=list(key)), expected)
        assert_same(compiled(attend)(dropout_key=key), expected)
        assert not torch.equal(tl.attention(*inputs, dropout_key=key), expected)


def test_the_gpu_drops_what_the_cpu_drops(cuda):
    cpu, gpu = (
        tl.attention(*showing_the_mask(device)[0], dropout=0.25, dropout_key=(1, 2))
        for device in ("cpu", cuda)
    )
    assert torch.equal(cpu > 0, gpu.cpu() > 0)


@pytest.mark.parametrize("mode", ["reentrant", "plain", "selective"])
def test_checkpointing_repeats_the_mask(device, mode):
    options = {"use_reentrant": mode == "reentrant"}
    if mode == "selective":
        kept = [torch.ops.trunkline.attention_forward.default]
        options["context_fn"] = partial(checkpoint.create_selective_checkpoint_contexts, kept)

    def layer(q, k, v):
        return tl.attention(2 * q, k, v, causal=True, dropout=0.3).square()

    def results(function):
        torch.manual_seed(0)
        inputs = qkv(device)
        function(*inputs).sum().backward()
        return [x.grad for x in inputs]

    assert_same(results(partial(checkpoint.checkpoint, layer, **options)), results(layer))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_autocast_converts_the_inputs(device, wrap):
    q, k, v = inputs = qkv(device, dtype=torch.float32)
    expected = tl.attention(*(x.bfloat16() for x in inputs))
    with torch.autocast(device, torch.bfloat16):
        out = wrap(tl.attention)(q, k, v.bfloat16())
        with torch.no_grad():
            assert_same(tl.attention(q, k, v), expected)
    assert_same((out, gradients(out, inputs)), (expected, gradients(expected, inputs)))


def test_autocast_leaves_out_and_a_wide_latent_alone(device):
    q, k = (draw(2, 5, 1, 576, seed=seed, device=device) for seed in range(2))
    narrow, latent = [x[..., :32] for x in (q, k, k)], (q, k, k[..., :512])
    expected = tl.attention(*narrow), tl.attention(*latent)
    with torch.autocast(device, torch.bfloat16):
        out = tl.attention(*narrow, out=torch.empty_like(expected[0]))
        assert_same((out, tl.attention(*latent)), expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_step_gives_the_values_and_strides_of_eager_code(device, backend):
    def layer(q, k, v, sinks):
        q = q.transpose(1, 2)
        first = tl.attention(q, k[:, :9], v[:, :9], sink_logits=sinks, return_lse=True)
        rest = tl.attention(q, k[:, 9:], v[:, 9:], seqused_k=[5, 11], causal=True, return_lse=True)
        return *first, *tl.merge(*zip(first, rest, strict=True))

    inputs = leaves((2, 4, 6, 192), (2, 20, 2, 192), (2, 20, 2, 128), (4,), device=device)
    results, expected = compiled(layer, backend)(*inputs), layer(*inputs)
    assert_same(results, expected)
    ours, eager = gradients(results, inputs), gradients(expected, inputs)
    assert [x.stride() for x in ours] == [x.stride() for x in eager]
    assert_gradients(ours, eager)  # Inductor keeps fused sums in float32


def test_one_graph_serves_any_length_and_offset():
    def layer(q, k, v, offset):
        return tl.attention(q, k, v, causal=True, dropout=0.1, dropout_key=(5, offset))

    function = compiled(layer, dynamic=True)
    for tokens in (9, 21):
        inputs = qkv(tokens=(3, tokens))
        with torch._dynamo.config.patch(error_on_recompile=True):
            ours = gradients(function(*inputs, tokens + 50), inputs)
        assert_same(ours, gradients(layer(*inputs, tokens + 50), inputs))


@pytest.mark.parametrize("name", ["attention_forward", "attention_backward", "merge_forward"])
def test_operators_pass_opcheck(device, name):
    inputs = [*qkv(device, (2, 5)), draw(4, device=device).requires_grad_()]
    options = None, None, None, None, True, [-1, -1], True, 0, False, 0, None
    plain = [x.detach() for x in inputs]
    state = torch.ops.trunkline.attention_forward(*plain, *options)
    arguments = {
        "attention_forward": (*inputs, *options),
        "attention_backward": (*state, *state, *plain, *options),
        "merge_forward": [x.clone().requires_grad_() for x in state],
    }
    report = torch.library.opcheck(getattr(torch.ops.trunkline, name).default, arguments[name])
    assert set(report.values()) == {"SUCCESS"}


def test_attention_backward_gives_what_autograd_gives():
    *inputs, sinks = tensors = [*qkv(), draw(4).requires_grad_()]
    options = {"causal": True, "softcap": 3.0, "dropout": 0.2, "dropout_key": (1, 2)}
    results = tl.attention(*inputs, sink_logits=sinks, return_lse=True, **options)
    upstream = [draw(*x.shape).to(x) for x in results]
    expected = torch.autograd.grad(results, tensors, upstream)
    arguments = [x.detach() for x in (*inputs, *results, *upstream, sinks)]

    def backward(*arrays):
        return tl.attention_backward(*arrays[:-1], sink_logits=arrays[-1], **options)

    assert_same(compiled(backward)(*arguments), expected)
    assert_same(tuple(map(torch.from_numpy, backward(*(x.numpy() for x in arguments)))), expected)
    assert len(tl.attention_backward(*arguments[:6])) == 3
    with pytest.raises(ValueError, match="dropout_key is None"):
        tl.attention_backward(*arguments[:6], dropout=0.2)
    with pytest.raises(ValueError, match="needs a dropout_key"):
        tl.attention(*(x.numpy() for x in arguments[:3]), dropout=0.2)


Q, K, V = qkv()
WIDE = draw(2, 32, 2, 264)
REFUSED = [
    ("out", {"out": torch.empty_like(Q)}),
    ("lse", {"lse": torch.empty(Q.shape[:-1])}),
    ("tree_mask", {"tree_mask": torch.ones(2, 32, 32, dtype=torch.bool)}),
    ("k", {"k": K.detach().to(torch.float8_e4m3fn), "v": V.detach().to(torch.float8_e4m3fn)}),
    ("k", {"q": Q.float()}),
    ("k", {"k": K.detach().numpy()}),
    ("v", {"v": WIDE}),
    ("q_rope", {"v": K, "q_rope": Q, "k_rope": K}),
    ("v_scale", {"v_scale": 2.0}),
    ("k_scale", {"k_scale": torch.ones(2)}),
    ("alibi_slopes", {"alibi_slopes": torch.ones(4, requires_grad=True)}),
    ("scale", {"scale": torch.ones((), requires_grad=True)}),
    ("softcap", {"softcap": None}),
    ("causal", {"causal": None}),
    ("seqused_k", {"seqused_k": [1, 33]}),
    ("dropout", {"dropout": 1.0}),
    ("dropout_key", {"dropout": 0.1, "dropout_key": (1, -1)}),
    ("dropout_key", {"dropout": 0.1, "dropout_key": (1, 0.5)}),
    ("dropout_key", {"dropout": 0.1, "dropout_key": torch.ones(2)}),
]


@pytest.mark.parametrize(("name", "changes"), REFUSED, ids=[name for name, _ in REFUSED])
def test_what_has_no_gradient_is_refused_by_the_forward_call(name, changes):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        tl.attention(**{"q": Q, "k": K, "v": V} | changes)


def call_by_route(route, **option):
    layer = q, k, v = [x.detach() for x in (Q, K, V)]
    tl.force_fallback(route.startswith("fallback"))
    plan = tl.plan(*layer, None, None)
    calls = {
        "attention": partial(tl.attention, *layer),
        "training": partial(tl.attention, Q, k, v),
        "backward": partial(tl.attention_backward, *layer, q, q[..., 0].float(), q),
        "paged": partial(tl.paged_attention, *layer, None, None),
        "run": partial(plan.run, *layer),
        "run_into": partial(plan.run, *layer, out=torch.empty_like(q)),
        "sequence": partial(tl.SequenceCache(2, 32).attend, q[0], k[0], v[0]),
    }
    call = calls[route.removeprefix("fallback_").removeprefix("exported_")]
    if not route.startswith("exported"):
        return call(**option)

    class Model(torch.nn.Module):
        def forward(self, option):
            return call(**option)

    return torch.export.export(Model(), (option,), strict=False)


EAGER_ROUTES = [
    *("attention", "training", "backward", "paged", "run", "run_into", "sequence"),
    *("fallback_paged", "fallback_run_into"),
]


@pytest.mark.parametrize("name", ["scale", "softcap", "alibi_slopes"])
@pytest.mark.parametrize("route", [*EAGER_ROUTES, "exported_paged", "exported_backward"])
def test_an_option_that_requires_grad_is_refused(route, name):
    with pytest.raises(ValueError, match=f"{name} requires grad"):
        call_by_route(route, **{name: torch.ones((), requires_grad=True)})


@pytest.mark.parametrize("name", ["scale", "sink_logits"])
@pytest.mark.parametrize("route", EAGER_ROUTES)
def test_an_option_with_a_tangent_is_refused(route, name):
    with forward_ad.dual_level(), pytest.raises(ValueError, match=f"{name} has a tangent"):
        call_by_route(route, **{name: forward_ad.make_dual(*torch.ones(2))})


@pytest.mark.parametrize("route", ["attention", "training", "backward"])
def test_a_dropout_that_requires_grad_is_refused(route):
    dropout = torch.tensor(0.5, requires_grad=True)
    with pytest.raises(ValueError, match="dropout requires grad"):
        call_by_route(route, dropout=dropout, dropout_key=(1, 2))


def test_only_calls_that_something_watches_go_through_the_dispatcher(device):
    def operators(context):
        inputs = qkv(device)
        with torch.autograd.profiler.profile() as profile, context:
            found = gradients(tl.attention(*inputs), inputs)
        return found, {x.name for x in profile.function_events if x.name.startswith("trunkline::")}

    direct, watched = operators(nullcontext()), operators(FlopCounterMode(display=False))
    assert direct[1] == set()
    assert watched[1] == {"trunkline::attention_forward", "trunkline::attention_backward"}
    assert_gradients(direct[0], watched[0])


def test_gradients_of_the_results_may_be_batched_or_negated_lazily():
    out, d_outs = tl.attention(Q, K, V), draw(2, *Q.shape)
    differentiate = partial(torch.autograd.grad, out, Q, retain_graph=True)
    expected = torch.stack([differentiate(d_out)[0] for d_out in d_outs])
    assert_same(differentiate(d_outs, is_grads_batched=True)[0], expected)
    assert_same(differentiate(torch._neg_view(-d_outs[0]))[0], expected[0])


@pytest.mark.parametrize("name", ["scale", "window"])
def test_an_option_that_changes_after_the_call_keeps_its_value(name):
    option = torch.tensor([0.5]) if name == "scale" else [3, 3]
    expected = gradients(tl.attention(Q, K, V, **{name: option}), Q)
    out = tl.attention(Q, K, V, **{name: option})
    option[0] = 1
    assert_same(gradients(out, Q), expected)


def test_deterministic_may_be_none_as_flash_attentions_callers_pass_it():
    expected = gradients(tl.attention(Q, K, V), Q)
    assert_same(gradients(tl.attention(Q, K, V, deterministic=None), Q), expected)


def test_the_fallback_refuses_gradients_and_dropout():
    tl.force_fallback()
    with pytest.raises(ValueError, match=r"fallback.*requires grad"):
        tl.attention(Q, K, V)
    with torch.no_grad(), pytest.raises(ValueError, match="dropout is not covered"):
        tl.attention(Q, K, V, dropout=0.1)


def test_double_backward_is_refused():
    (d_q,) = torch.autograd.grad(tl.attention(Q, K, V).sum(), Q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no double backward"):
        torch.autograd.grad(d_q.sum(), K)


@pytest.mark.parametrize("k", [K, K.detach()], ids=["with_backward", "alone"])
def test_forward_mode_is_refused(k):
    q, v = Q.detach(), V.detach()
    with forward_ad.dual_level():
        assert tl.attention(q, k, v).requires_grad == k.requires_grad
        with pytest.raises(ValueError, match="v has a tangent"):
            tl.attention(q, k, forward_ad.make_dual(v, v.clone()))


def test_a_changed_input_is_noticed():
    k = K.clone()
    out = tl.attention(Q, k, V)
    k.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        gradients(out, Q)


def test_merged_parts_have_the_gradients_of_the_whole(device):
    q, k, v = inputs = qkv(device)
    cuts = slice(5), slice(5, 5), slice(5, None)
    parts = [tl.attention(q, k[:, cut], v[:, cut], return_lse=True) for cut in cuts]
    merged = tl.merge(*zip(*parts, strict=True))
    assert_gradients(gradients(merged, inputs), gradients(by_formula(*inputs), inputs))


def test_empty_parts_get_zero_gradients(device):
    outs, lses = draw(3, 2, 4, 8, device=device), draw(3, 2, 4, device=device, dtype=torch.float32)
    outs[1:, 0] = outs[:, 1] = torch.nan
    lses[1, 0], lses[2, 0], lses[:, 1] = -torch.inf, torch.inf, -torch.inf
    parts = outs.requires_grad_(), lses.requires_grad_()
    upstream = [torch.ones_like(part[0]) for part in parts]
    for gradient in upstream:
        gradient[1] = torch.nan  # as a loss would give for an LSE of -inf
    for gradient in torch.autograd.grad(tl.merge(*parts), parts, upstream):
        expected = torch.zeros_like(gradient)
        expected[0, 0] = 1
        assert_same(gradient, expected)
    with pytest.raises(ValueError, match="out is given"):
        tl.merge(*parts, out=torch.empty_like(outs[0]))


@pytest.mark.parametrize("kind", [torch.Tensor.numpy, torch.Tensor.detach], ids=["numpy", "torch"])
def test_merge_takes_lists_of_batches(kind):
    outs, lses = draw(3, 2, 5, 4, 8), draw(3, 2, 5, 4, dtype=torch.float32)
    expected = [x.unflatten(0, (2, 5)) for x in tl.merge(outs.flatten(1, 2), lses.flatten(1, 2))]
    outs, lses = list(kind(outs)), list(kind(lses))
    for out in (None, kind(draw(2, 5, 4, 8)), kind(draw(5, 2, 4, 8).transpose(0, 1))):
        results = tl.merge(outs, lses, out=out)
        assert out is None or results[0] is out
        assert all(map(np.array_equal, results, expected))
    with pytest.raises(ValueError, match="lses has shape"):
        tl.merge(outs, [lse.swapaxes(0, 1) for lse in lses])
    with pytest.raises(TypeError, match="outs is a list"):
        tl.merge([outs[0], outs[1][:1]], lses)


def test_a_shared_prompt_has_the_gradients_of_its_copies(device, capsys):
    example, starts = runpy.run_path(str(EXAMPLE)), [0, 40, 47, 47, 80, 81]
    dtype = torch.float32 if device == "cpu" else torch.float16
    inputs = qkv(device, (81,), dtype=dtype)
    tokens, copies_start = example["copy_prompt"](starts)
    shared = example["attend"](*inputs, 40, starts)[tokens]
    copied = example["attend_to_copies"](*(x[tokens] for x in inputs), copies_start)
    ours, expected = ((out, *gradients(out, inputs)) for out in (shared, copied))
    for actual, wanted in zip(ours, expected, strict=True):
        assert (actual - wanted).norm() < 4 * torch.finfo(dtype).eps * wanted.norm()
    example["compare"](64, [16] * 4, (4, 2, 32), device, rounds=1)
    assert "Copies:" in capsys.readouterr().out
