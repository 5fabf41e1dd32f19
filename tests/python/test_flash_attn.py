"""The drop-in modules for FlashAttention 2 and 3, against their rules written out in float64."""

import inspect
import math

import pytest
import torch

from formula import assert_near
from gpu import capture, without_waiting
from trunkline.compat import flash_attn as fa2
from trunkline.compat import flash_attn_3 as fa3

FP8 = torch.float8_e4m3fn
HEADS, KV_HEADS, DIM = 4, 2, 32


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def moved(arguments, device):
    """Copies, since a call may write to its caches. A tensor that is given twice stays one."""
    copies = {id(x): x.to(device, copy=True) for x in arguments.values() if torch.is_tensor(x)}
    return {name: copies.get(id(value), value) for name, value in arguments.items()}


def spans(tokens, offsets):
    """What indexes each request's tokens."""
    if offsets is None:
        return list(range(len(tokens)))
    return [slice(*pair) for pair in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)]


def attend_one(q, k, v, qv, request, arguments):
    """One request's output, and its LSE as (heads, queries)."""
    get = arguments.get

    def true_values(tensor, name):
        values = tensor.double().repeat_interleave(HEADS // tensor.shape[1], 1)
        if get(name) is None or tensor.dtype != FP8:
            return values
        return values * get(name)[request].repeat_interleave(HEADS // KV_HEADS)[:, None]

    q, k, v = true_values(q, "q_descale"), true_values(k, "k_descale"), true_values(v, "v_descale")
    if qv is not None:
        q, k = torch.cat([q, qv.double()], -1), torch.cat([k, v], -1)
    scores = torch.einsum("ihd,jhd->hij", q, k) * get("softmax_scale", q.shape[-1] ** -0.5)
    if cap := get("softcap"):
        scores = cap * torch.tanh(scores / cap)

    p, j = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
    left, right = get("window_size", (-1, -1))
    right = 0 if get("causal") else right
    if get("alibi_slopes") is not None:
        slopes = get("alibi_slopes")
        bias = j if (left, right) == (-1, 0) else -(p - j).abs()
        scores = scores + (slopes[request] if slopes.ndim == 2 else slopes)[:, None, None] * bias
    hidden = ((j < p - left) & (left >= 0)) | ((j > p + right) & (right >= 0))
    if chunk := get("attention_chunk"):
        hidden |= j // chunk != p // chunk
    scores = scores.masked_fill(hidden, -math.inf)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)


def reference(arguments, q, keys_and_values):
    out = torch.zeros(*q.shape[:-1], keys_and_values[0][1].shape[-1], dtype=torch.float64)
    lse = torch.full(q.shape[:-1], -math.inf, dtype=torch.float64)
    qv, used = arguments.get("qv"), arguments.get("seqused_q")
    for request, span in enumerate(spans(q, arguments.get("cu_seqlens_q"))):
        real = slice(None if used is None else used[request])
        own_qv = None if qv is None else qv[span][real]
        own = attend_one(q[span][real], *keys_and_values[request], own_qv, request, arguments)
        out[span][real], lse[span][real] = own[0], own[1].T
    return out, lse.mT


def assert_results(results, expected, module, dtype=torch.float16):
    (out, lse, *_), (expected_out, expected_lse) = results, expected
    assert (out.dtype, lse.dtype) == (torch.bfloat16 if dtype == FP8 else dtype, torch.float32)
    assert lse.is_contiguous()
    if module is fa2:
        expected_lse = expected_lse.nan_to_num(neginf=math.inf)
    # Rounding of the output, and on a GPU also of the weights, to q's dtype.
    eps = torch.finfo(dtype if out.is_cuda else out.dtype).eps
    torch.testing.assert_close(out.cpu().double(), expected_out, atol=2 * eps, rtol=eps)
    torch.testing.assert_close(lse.cpu().double(), expected_lse, atol=2e-3, rtol=0)


def descales():
    return {f"{name}_descale": torch.rand(3, KV_HEADS) + 0.5 for name in "qkv"}


def slopes(*shape):
    return {"alibi_slopes": torch.linspace(0.05, 0.6, math.prod(shape)).view(shape)}


# The module, how the tensors are made, and the options.
ATTENTION = {
    "fa3": (fa3, {}, {}),
    "causal_with_empty_rows": (fa3, {"queries": 25}, {"causal": True, "softmax_scale": 0.1}),
    "window_and_softcap": (fa3, {}, {"window_size": (4, 2), "softcap": 1.5, "num_splits": 3}),
    "chunks": (fa3, {}, {"attention_chunk": 8, "pack_gqa": False}),
    "narrower_v": (fa3, {"dim": 192, "v_dim": 128}, {}),
    "wide_v": (fa3, {"dim": 64, "v_dim": 512}, {"causal": True}),
    "qv": (fa3, {"dim": 64, "v_dim": 256, "has_qv": True}, {"causal": True}),
    "fp8": (fa3, {"dtype": FP8, "is_scaled": True}, {"softcap": 4.0}),
    "descales_are_ignored_in_fp16": (fa3, {"is_scaled": True}, {}),
    "fa2_with_empty_rows": (fa2, {"queries": 25}, {"causal": True}),
    "odd_dim": (fa2, {"dim": 59, "v_dim": 59}, {}),
    "alibi": (fa2, {}, {"softcap": 2.0, **slopes(HEADS)}),
    "causal_alibi": (fa2, {"queries": 25}, {"causal": True, **slopes(3, HEADS)}),
    "causal_alibi_by_head": (fa2, {}, {"window_size": (-1, 0), **slopes(HEADS)}),
    "alibi_in_a_window": (fa2, {}, {"causal": True, "window_size": (3, 5), **slopes(HEADS)}),
}


def make_tensors(queries=6, dim=DIM, v_dim=DIM, dtype=torch.float16, has_qv=False, is_scaled=False):
    tensors = {
        "q": randn(3, queries, HEADS, dim, dtype=dtype),
        "k": randn(3, 20, KV_HEADS, dim, dtype=dtype),
        "v": randn(3, 20, KV_HEADS, v_dim, dtype=dtype),
    }
    if has_qv:
        tensors["qv"] = randn(3, queries, HEADS, v_dim, dtype=dtype)
    return tensors | (descales() if is_scaled else {})


def packed(arguments):
    """The same tokens, as requests of unequal lengths, one of them without keys."""
    total = 3 * arguments["q"].shape[1]
    flat = {n: arguments[n].flatten(0, 1) for n in ("q", "k", "v", "qv") if n in arguments}
    offsets = {"cu_seqlens_q": ints(0, 1, 5, total), "cu_seqlens_k": ints(0, 47, 47, 60)}
    return arguments | flat | offsets | {"max_seqlen_q": total - 5, "max_seqlen_k": 47}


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


def make_step(queries=3, new=3, is_paged=False, has_rotary=False, dim=DIM, v_dim=DIM, **others):
    """Three requests in a cache with room for 32 tokens each. A tuple is offsets, not a count."""
    dtype, has_qv = others.pop("dtype", torch.float16), others.pop("has_qv", False)

    def tokens(count, *shape):
        leading = (count[-1],) if isinstance(count, tuple) else (3, count)
        return randn(*leading, *shape, dtype=dtype)

    rows = 4 if "cache_batch_idx" in others else 3
    pool = (12, 8) if is_paged else (rows, 32)
    step = {
        "q": tokens(queries, HEADS, dim),
        "k_cache": randn(*pool, KV_HEADS, dim, dtype=dtype),
        "v_cache": randn(*pool, KV_HEADS, v_dim, dtype=dtype),
        "cache_seqlens": ints(22, 16, 9),
    }
    if is_paged:
        table = [[5, 1, 7, 2], [5, 1, 0, 9], [5, 3, 4, 6], [5, 8, 10, 11]]
        step["page_table"] = torch.tensor(table[:rows], dtype=torch.int32)
    if has_qv:
        step["qv"] = tokens(queries, HEADS, v_dim)
    if new:
        step |= {"k": tokens(new, KV_HEADS, dim), "v": tokens(new, KV_HEADS, v_dim)}
    if isinstance(queries, tuple):
        step["cu_seqlens_q"] = ints(*queries)
    if isinstance(new, tuple):
        step["cu_seqlens_k_new"] = step["cu_seqlens_q"] if new == queries else ints(*new)
    if has_rotary:  # quarter turns are exact in every dtype
        angles = torch.randint(4, (32, 8)) * math.pi / 2
        step["rotary_cos"] = angles.cos().round().to(dtype)
        step["rotary_sin"] = angles.sin().round().to(dtype)
    return step | (descales() if dtype == FP8 else {}) | others


def turned(tokens, positions, step):
    if "rotary_cos" not in step:
        return tokens
    cos, sin = (step[name].double()[positions, None] for name in ("rotary_cos", "rotary_sin"))
    pairs = torch.arange(8)
    x, y = (
        (2 * pairs, 2 * pairs + 1) if step.get("rotary_interleaved", True) else (pairs, pairs + 8)
    )
    old, new = tokens.double(), tokens.double()
    new[..., x] = old[..., x] * cos - old[..., y] * sin
    new[..., y] = old[..., y] * cos + old[..., x] * sin
    return new.to(tokens.dtype)


def step_reference(step):
    """The results, and the caches afterwards."""
    q, caches = step["q"].clone(), [step[name].double() for name in ("k_cache", "v_cache")]
    table = step.get("page_table", torch.arange(4)[:, None]).long()
    page_size, length = caches[0].shape[1], step["cache_seqlens"]
    lengths = length.tolist() if torch.is_tensor(length) else [32 if length is None else length] * 3
    is_masked = any(name in step for name in ("causal", "window_size", "attention_chunk"))
    own = []
    for request, span in enumerate(spans(q, step.get("cu_seqlens_q"))):
        pages = table[step.get("cache_batch_idx", range(3))[request]]
        end, base = lengths[request], step.get("rotary_seqlens", lengths)[request]
        q[span] = turned(q[span], base + torch.arange(len(q[span])) * is_masked, step)
        if "k" in step:
            new = spans(step["k"], step.get("cu_seqlens_k_new"))[request]
            k, v = step["k"][new], step["v"][new]
            index = torch.arange(len(k))
            places = pages[(end + index) // page_size], (end + index) % page_size
            caches[0][places], caches[1][places] = (
                turned(k, base + index, step).double(),
                v.double(),
            )
            end += len(k)
        begin = step.get("cache_leftpad", [0] * 3)[request]
        own.append([cache[pages].flatten(0, 1)[begin:end].to(q.dtype) for cache in caches])
    return reference(step, q, own), caches


def check_step(module, step, device, wrap=lambda function: function):
    expected, caches = step_reference(step)
    given = moved(step, device)
    if module is fa2:
        given["block_table"] = given.pop("page_table", None)
    results = wrap(module.flash_attn_with_kvcache)(**given, return_softmax_lse=True)
    assert len(results) == (2 if module is fa2 else 4)
    assert_results(results, expected, module, step["q"].dtype)
    for name, after in (("q", step["q"]), ("k_cache", caches[0]), ("v_cache", caches[1])):
        assert torch.equal(given[name].cpu().double(), after.double()), name


ROTARY = {"has_rotary": True, "causal": True}
MOVED = {"cache_leftpad": ints(7, 0, 9), "cache_batch_idx": ints(3, 0, 2)}
MLA = {"has_qv": True, "dim": 64, "v_dim": 256}
STEPS = {
    "whole_cache": (fa3, {"new": 0, "cache_seqlens": None}),
    "one_length": (fa3, {"cache_seqlens": 17, "num_splits": 1}),
    "decode": (fa3, {"queries": 1, "new": 1, "has_rotary": True}),
    "halves": (fa3, {**ROTARY, "rotary_interleaved": False}),
    "unmasked_queries_share_a_position": (fa3, {"has_rotary": True}),
    "chunked_queries_do_not": (fa3, {"has_rotary": True, "attention_chunk": 12, "new": 2}),
    "left_padding": (fa3, ROTARY | MOVED),
    "rotary_seqlens": (fa3, {**ROTARY, "rotary_seqlens": ints(2, 29, 0)}),
    "more_new_tokens": (fa3, {**ROTARY, **MOVED, "new": 10, "rotary_seqlens": ints(2, 20, 0)}),
    "packed_alike": (fa3, {**ROTARY, **MOVED, "queries": (0, 4, 4, 9), "new": (0, 4, 4, 9)}),
    "packed_unlike": (fa3, {**ROTARY, "queries": (0, 4, 4, 9), "new": (0, 0, 3, 9)}),
    "only_new_tokens_packed": (fa3, {"has_rotary": True, "new": (0, 5, 5, 6)}),
    "qv": (fa3, ROTARY | MLA),
    "qv_with_fewer_new_tokens": (fa3, {**ROTARY, **MLA, "new": 1}),
    "fp8_tokens_are_stored_as_given": (fa3, {**ROTARY, "dtype": FP8}),
    "fa2": (fa2, {**ROTARY, **MOVED, **slopes(3, HEADS)}),
    "fa2_whole_cache": (fa2, {"new": 0, "cache_seqlens": None, "causal": True, **slopes(HEADS)}),
    "fa2_empty_request": (fa2, {"new": 0, "cache_seqlens": ints(5, 0, 32)}),
    "fa2_odd_dim": (fa2, {**ROTARY, "dim": 59, "v_dim": 59}),
}


@pytest.mark.parametrize("is_paged", [False, True], ids=["dense", "paged"])
@pytest.mark.parametrize("name", STEPS)
def test_kvcache(device, name, is_paged):
    module, options = STEPS[name]
    check_step(module, make_step(is_paged=is_paged, **options), device)


@pytest.mark.parametrize("new", [(0, 4, 4, 9), (0, 1, 3, 9)], ids=["alike", "unlike"])
def test_padding_past_the_offsets_is_not_appended(new):
    step = make_step((0, 4, 4, 9), new, **ROTARY, **MOVED)
    step["cu_seqlens_q"][-1] = step["cu_seqlens_k_new"][-1] = 6
    check_step(fa3, step, "cpu")


@pytest.mark.parametrize("new", [3, 2])
def test_latent_and_rotary_part_in_one_pool(device, new):
    step = make_step(new=new, is_paged=True, **ROTARY, **MLA)
    expected, (k_cache, v_cache) = step_reference(step)
    pool = torch.cat([step["v_cache"], step["k_cache"]], -1).to(device)
    given = moved(step, device) | {"v_cache": pool[..., :256], "k_cache": pool[..., 256:]}
    assert_results(fa3.flash_attn_with_kvcache(**given, return_softmax_lse=True), expected, fa3)
    assert torch.equal(pool.cpu().double(), torch.cat([v_cache, k_cache], -1))


def test_one_split_gives_bits_that_do_not_depend_on_the_batch(device):
    q, k, v = (randn(*shape).to(device) for shape in ((8, 1, 8, 64), *[(40, 64, 1, 64)] * 2))
    table = torch.cat([torch.arange(32).expand(8, 32), torch.arange(32, 40)[:, None]], 1).to(device)

    def first(n):
        return fa3.flash_attn_with_kvcache(
            q[:n], k, v, page_table=table[:n], num_splits=1, return_softmax_lse=True
        )

    for alone, among_sharers in zip(first(1)[:2], first(8)[:2], strict=True):
        assert torch.equal(alone[0], among_sharers[0])


def test_scheduler_metadata(device):
    step = make_step()
    metadata = fa3.get_scheduler_metadata(
        3, 3, 32, HEADS, KV_HEADS, DIM, step["cache_seqlens"].to(device)
    )
    assert (metadata.shape, metadata.dtype, metadata.device.type) == ((1,), torch.int32, device)
    check_step(fa3, step | {"scheduler_metadata": metadata}, device)


def bad_table(column, page):
    table = make_step(is_paged=True)["page_table"]
    table[0, column] = page
    return {"page_table": table}


# What replaces good arguments, and the error.
BAD_STEPS = [
    ({"cache_seqlens": ints(22, 31, 9)}, ValueError, "seq_?lens"),
    ({"cache_seqlens": ints(22, -1, 9)}, ValueError, "cache_seqlens holds -1"),
    ({"cache_seqlens": ints(22, 9)}, ValueError, "cache_seqlens has shape"),
    ({"cache_seqlens": torch.ones(3)}, TypeError, "cache_seqlens has dtype"),
    ({"cache_seqlens": [22, 16, 9]}, TypeError, "cache_seqlens is of type list"),
    ({"cu_seqlens_q": [0, 3, 6, 9]}, TypeError, "cu_seqlens_q is of type list"),
    ({"cache_seqlens": None}, ValueError, "k is given without cache_seqlens"),
    ({"v": None}, ValueError, "k is given without v"),
    ({"k": None, "v": None}, ValueError, "rotary_cos is given without k"),
    ({"rotary_sin": None}, ValueError, "without rotary_sin"),
    ({"rotary_seqlens": ints(0, 0, 31)}, ValueError, "rotary_cos has 32 rows"),
    ({"cache_batch_idx": ints(0, 1, 3)}, ValueError, "batch_i"),
    ({"cache_leftpad": ints(0, 0, 30)}, ValueError, "left_pad"),
    (bad_table(2, -1), ValueError, "table"),
    (bad_table(0, 12), ValueError, "table"),
    ({"q": randn(3, 3, 3, DIM)}, ValueError, "3 heads"),
    ({"q": randn(3, 3, HEADS, DIM - 1)}, ValueError, "q has head dim 31"),
    ({"q": randn(9, HEADS, DIM)}, ValueError, "cu_seqlens_q"),
    ({"k": randn(2, 3, 2, DIM), "v": randn(2, 3, 2, DIM)}, ValueError, "3 requests"),
    ({"k": torch.ones(3, 2, 2, DIM), "v": torch.ones(3, 2, 2, DIM)}, TypeError, "k has dtype"),
    ({"v_cache": randn(12, 8, DIM, KV_HEADS).mT}, ValueError, "v_cache has shape"),
    ({"softmax_scale": math.inf}, ValueError, "scale is inf"),
]


@pytest.mark.parametrize("new", [3, 2], ids=["one_call", "append_first"])
@pytest.mark.parametrize(("changes", "error", "message"), BAD_STEPS)
def test_an_error_leaves_the_caches_unchanged(changes, error, message, new):
    step = make_step(new=new, is_paged=True, **ROTARY) | changes
    given = moved(step, "cpu")
    with pytest.raises(error, match=message):
        fa3.flash_attn_with_kvcache(**given)
    assert all(torch.equal(given[name], step[name]) for name in ("k_cache", "v_cache"))


@pytest.mark.parametrize("offsets", [(1, 2, 3, 6), (0, 4, 3, 6), (0, 2, 3, 7)], ids=str)
def test_bad_offsets_of_new_tokens(offsets):
    step = make_step(new=(0, 2, 3, 6), cu_seqlens_k_new=ints(*offsets))
    with pytest.raises(ValueError, match="cu_seqlens_k_new is"):
        fa3.flash_attn_with_kvcache(**step)


@pytest.mark.parametrize("queries", [2, 1], ids=["one_call", "append_first"])
def test_a_dense_cache_fills_up_and_does_not_spill_into_the_next_row(queries):
    check_step(fa3, make_step(queries, 2, cache_seqlens=30), "cpu")
    step = make_step(queries, 2, cache_seqlens=ints(31, 0, 0))
    before = step["k_cache"].clone()
    with pytest.raises(ValueError, match="32"):
        fa3.flash_attn_with_kvcache(**step)
    assert torch.equal(step["k_cache"], before)


@pytest.mark.parametrize("queries", [2, 1], ids=["one_call", "append_first"])
def test_version_2_uses_the_first_rows_of_a_larger_cache(device, queries):
    step = make_step(queries, 2, **ROTARY)
    step |= {name: randn(5, 32, KV_HEADS, DIM) for name in ("k_cache", "v_cache")}
    check_step(fa2, step, device)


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


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("name", ["qv", "causal_alibi"])
def test_attention_compiles(device, name):
    module, shapes, options = ATTENTION[name]
    arguments = packed(make_tensors(**shapes) | options)
    check_attention(module, arguments, device, compiled(module.flash_attn_varlen_func))


@pytest.mark.parametrize("name", ["fa2", "qv", "packed_unlike"])
def test_kvcache_compiles(device, name):
    module, options = STEPS[name]
    check_step(module, make_step(is_paged=True, **options), device, compiled)


@pytest.mark.parametrize("name", ["left_padding", "packed_unlike"])
def test_kvcache_in_a_graph(cuda, name):
    step = make_step(is_paged=True, **STEPS[name][1])
    given = moved(step, cuda)

    def call():
        return fa3.flash_attn_with_kvcache(**given, return_softmax_lse=True)

    without_waiting(call)
    replay = capture(call)
    step["cache_seqlens"] += 2
    for changed in ("cache_seqlens", "k_cache", "v_cache"):
        given[changed].copy_(step[changed])
    assert_results(replay(), step_reference(step)[0], fa3)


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


@pytest.mark.parametrize("result", [0, 1], ids=["out", "lse"])
@pytest.mark.parametrize("source", ["q", "k", "v_cache", "rotary_cos", "alibi_slopes"])
def test_forward_works_in_grad_mode_and_backward_is_refused(source, result):
    step = moved(make_step(new=2, **ROTARY, **slopes(HEADS)), "cpu")
    expected = step_reference(step)[0]
    step[source].requires_grad_()
    results = fa2.flash_attn_with_kvcache(**step, return_softmax_lse=True)
    assert_results(results, expected, fa2)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        results[result].mul_(2).sum().backward()


def test_compiled_backward_is_refused_only_when_it_runs():
    q, k, v = make_tensors().values()
    out = compiled(fa3.flash_attn_with_kvcache)(q.requires_grad_(), k, v)
    assert torch.equal(out, fa3.flash_attn_with_kvcache(q, k, v))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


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
