"""`flash_attn_with_kvcache` of both versions."""

import math

import pytest
import torch

from flash_rules import (
    DIM,
    FP8,
    HEADS,
    KV_HEADS,
    assert_results,
    compiled,
    descales,
    ints,
    make_tensors,
    moved,
    randn,
    reference,
    slopes,
    spans,
)
from gpu import capture, without_waiting
from trunkline.compat import flash_attn as fa2
from trunkline.compat import flash_attn_3 as fa3


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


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
