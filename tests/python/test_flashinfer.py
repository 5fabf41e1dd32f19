"""The FlashInfer wrappers, against the formula as FlashInfer applies it to each level."""

import math
from typing import NamedTuple

import pytest
import torch

import trunkline as tl
from gpu import capture, without_waiting
from trunkline.compat import flashinfer
from trunkline.compat.flashinfer._alibi import alibi_slopes

HEADS, KV_HEADS, DIM, PAGE_SIZE, PAGES = 8, 2, 64, 16, 128
SHAPE = HEADS, KV_HEADS, DIM, PAGE_SIZE


class Level(NamedTuple):
    qo_indptr: torch.Tensor
    indptr: torch.Tensor
    indices: torch.Tensor
    last_page_len: torch.Tensor


def make_level(queries, lengths, device, seed=0):
    pages = [math.ceil(length / PAGE_SIZE) for length in lengths]
    indices = torch.randperm(PAGES, generator=torch.Generator().manual_seed(seed))[: sum(pages)]
    # An empty request gets a last page of PAGE_SIZE, which must not count.
    last = torch.tensor([(length - 1) % PAGE_SIZE + 1 for length in lengths])
    offsets = (torch.tensor([0, *counts]).cumsum(0) for counts in (queries, pages))
    return Level(*(array.to(device, torch.int32) for array in (*offsets, indices, last)))


def make_levels(levels, device):
    return [make_level(*level, device, seed) for seed, level in enumerate(levels)]


def make_layer(tokens, device, dtype=torch.float16):
    torch.manual_seed(tokens)
    q, cache = torch.randn(tokens, HEADS, DIM), torch.randn(PAGES, 2, PAGE_SIZE, KV_HEADS, DIM)
    return q.to(device, dtype), cache.to(device, dtype)


def workspace(device, size=32 << 20):
    return torch.empty(size, dtype=torch.uint8, device=device)


def reference(
    q, cache, levels, causal=False, window_left=-1, sm_scale=DIM**-0.5, logits_soft_cap=0, bias=None
):
    """The output and the base-2 LSE in fp64. Each level counts positions from its own end.

    `bias` takes a token's number and its scores [heads, keys], and may add keys without a value.
    """
    q, cache = q.cpu().double(), cache.cpu().double()
    seen = [[] for _ in q]
    for level in levels:
        qo_indptr, indptr, indices, last_page_len = (array.tolist() for array in level)
        for group, last in enumerate(last_page_len):
            pages = indices[indptr[group] : indptr[group + 1]]
            slots = [page * PAGE_SIZE + offset for page in pages for offset in range(PAGE_SIZE)]
            slots = slots[: len(slots) - PAGE_SIZE + last]
            for token in range(qo_indptr[group], qo_indptr[group + 1]):
                position = len(slots) - (qo_indptr[group + 1] - token)
                begin = 0 if window_left < 0 else max(position - window_left, 0)
                end = max(position + 1, 0) if causal and level is levels[-1] else None
                seen[token] += slots[begin:end]
    k, v = cache.transpose(0, 1).flatten(1, 2).repeat_interleave(HEADS // KV_HEADS, 2)
    outs, lses = [], []
    for token, slots in enumerate(seen):
        scores = torch.einsum("hd,nhd->hn", q[token], k[slots]) * sm_scale
        if logits_soft_cap:
            scores = logits_soft_cap * torch.tanh(scores / logits_soft_cap)
        if bias:
            scores = bias(token, scores)
        outs.append(torch.einsum("hn,nhd->hd", scores.softmax(1)[:, : len(slots)], v[slots]))
        lses.append(scores.logsumexp(1) / math.log(2))
    return torch.stack(outs), torch.stack(lses)


def assert_near(out, expected, dtype=torch.float16):
    tolerance = 2 * torch.finfo(dtype).eps * expected.abs().max()
    torch.testing.assert_close(out.cpu().double(), expected, rtol=0, atol=tolerance)


def decoder(level, device, *arguments, **options):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device))
    wrapper.plan(*level[1:], *SHAPE, *arguments, **options)
    return wrapper


def decode_level(device, lengths=(300, 0, 17, 32), q_len=1, seed=0):
    return make_level([q_len] * len(lengths), lengths, device, seed)


@pytest.fixture
def plans(monkeypatch):
    """Every plan that is made, with its options."""
    made, plan = [], tl.plan

    def spy(*arguments, **options):
        made.append((plan(*arguments, **options), options))
        return made[-1][0]

    monkeypatch.setattr(tl, "plan", spy)
    return made


@pytest.mark.parametrize("as_tuple", [False, True])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_decode_takes_every_form_of_cache_and_gives_a_base_2_lse(device, layout, as_tuple):
    level, (q, cache) = decode_level(device), make_layer(4, device)
    given = cache if layout == "NHD" else cache.transpose(2, 3).contiguous()
    given = tuple(part.contiguous() for part in given.unbind(1)) if as_tuple else given
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device), layout)
    wrapper.plan(*level[1:], *SHAPE)
    out, lse = wrapper.run(q, given, return_lse=True)
    expected, expected_lse = reference(q, cache, [level])
    assert_near(out, expected)
    torch.testing.assert_close(lse.cpu(), expected_lse.float())
    assert torch.equal(wrapper.run(q, given), out)


def test_pages_of_one_token_may_leave_their_dimension_out(device):
    q, cache = make_layer(1, device)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device), "HND")
    table = (torch.tensor(values).int() for values in ([0, 3], [5, 2, 9], [1]))
    wrapper.plan(*table, HEADS, KV_HEADS, DIM, 1)
    expected = tl.paged_attention(q, cache[:, 0, :1], cache[:, 1, :1], [[5, 2, 9]], [3])
    for given in (cache[:, :, 0], cache[:, :, 0].unbind(1)):
        assert_near(wrapper.run(q, given), expected.cpu().double())


def test_decode_options(device):
    level, (q, cache) = decode_level(device, q_len=3), make_layer(12, device, torch.bfloat16)
    options = {"o_data_type": torch.float16, "sm_scale": 0.5, "q_len_per_req": 3}
    wrapper = decoder(level, device, "NONE", 20, 0.0, "bfloat16", **options)
    out, lse = torch.empty_like(q, dtype=torch.float16), torch.empty(12, HEADS, device=device)
    results = wrapper.run_return_lse(
        q, cache, q_scale=0.5, k_scale=0.4, v_scale=3, out=out, lse=lse
    )
    assert results[0] is out and results[1] is lse
    expected, expected_lse = reference(q, cache, [level], True, 20, 0.1)
    assert_near(out, 3 * expected, torch.bfloat16)
    torch.testing.assert_close(lse.cpu(), expected_lse.float())
    assert wrapper.run(q, cache).dtype == torch.float16


def test_a_soft_cap_and_sinks(device):
    level, (q, cache) = decode_level(device), make_layer(4, device)
    sinks = torch.linspace(-2, 5, HEADS)
    wrapper = decoder(level, device, logits_soft_cap=1.5)
    out, lse = wrapper.run_return_lse(q, cache, sinks=sinks.to(device), k_scale=2)

    def with_sinks(token, scores):
        return torch.cat([scores, sinks[:, None]], 1)

    expected = reference(q, cache, [level], False, -1, 2 / DIM**0.5, 1.5, with_sinks)
    assert_near(out, expected[0])
    torch.testing.assert_close(lse.cpu(), expected[1].float())


def test_alibi_has_flashinfers_slopes_and_lse(device):
    level, (q, cache) = decode_level(device, (40, 0, 17), q_len=2), make_layer(6, device)

    def bias(token, scores):
        slopes = 0.5 ** torch.arange(1, HEADS + 1)
        return scores + slopes[:, None] * (torch.arange(scores.shape[1]) - token % 2)

    out, lse = decoder(level, device, "ALIBI", q_len_per_req=2).run_return_lse(q, cache)
    expected, expected_lse = reference(q, cache, [level], causal=True, bias=bias)
    assert_near(out, expected)
    torch.testing.assert_close(lse.cpu(), expected_lse.float())
    assert alibi_slopes(6, device).log2().tolist() == pytest.approx([-2, -4, -6, -8, -1, -3])


@pytest.mark.parametrize("q_dtype", [torch.float16, torch.float8_e4m3fn])
def test_an_fp8_cache_with_its_scales(device, q_dtype):
    level, (q, cache) = decode_level(device), make_layer(4, device)
    q, cache = q.to(q_dtype), cache.to(torch.float8_e4m3fn)
    dtypes = {"q_data_type": q_dtype, "kv_data_type": "float8_e4m3fn"}
    expected = 3 * reference(q, cache, [level], sm_scale=0.5 / DIM**0.5)[0]
    for o_dtype in (None, torch.bfloat16):
        wrapper = decoder(level, device, **dtypes, o_data_type=o_dtype)
        out = wrapper.run(q, cache, k_scale=0.5, v_scale=3.0)
        assert out.dtype == (o_dtype or q_dtype)
        assert_near(out, expected, out.dtype)


def test_the_older_names_take_their_options_at_forward(device):
    level, (q, cache) = decode_level(device), make_layer(4, device)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device))
    wrapper.begin_forward(*level[1:], *SHAPE, sm_scale=1.0)
    assert_near(wrapper.forward(q, cache), reference(q, cache, [level])[0])
    options = {"window_left": 5, "sm_scale": 0.2, "logits_soft_cap": 2.0}
    out, _ = wrapper.forward_return_lse(q, cache, **options)
    assert_near(out, reference(q, cache, [level], **options)[0])
    wrapper.end_forward()


def test_the_table_is_copied_and_planned_once_for_all_layers(device, plans):
    level, (q, cache) = decode_level(device), make_layer(4, device)
    expected, _ = reference(q, cache, [level])
    wrapper = decoder(level, device, disable_split_kv=True)
    for array in level:
        array.zero_()
    for _ in range(3):
        assert_near(wrapper.run(q, cache), expected)
    assert [options["batch_invariant"] for _, options in plans] == [True]


def test_later_steps_update_the_plan(device, plans):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device))
    steps = [((2, 3, 4, 5), 1), ((900, 0, 17, 600), 1), ((5, 9), 2), ((70, 3), 2), ((8, 3), 1)]
    for seed, (lengths, q_len) in enumerate(steps):
        level = decode_level(device, lengths, q_len, seed)
        q, cache = make_layer(len(lengths) * q_len, device)
        wrapper.plan(*level[1:], *SHAPE, q_len_per_req=q_len)
        assert_near(wrapper.run(q, cache), reference(q, cache, [level], causal=True)[0])
    assert len(plans) == (1 if device == "cpu" else 3)


def test_a_step_may_outgrow_the_workspace(device, plans):
    small, large = decode_level(device), decode_level(device, [20] * 60)
    wrapper, (q, cache) = decoder(small, device), make_layer(60, device)
    table = {"page_indptr": small.indptr, "seq_lens": torch.ones_like(small.last_page_len)}
    size = tl.workspace_bytes(q[:4], *cache.unbind(1), small.indices, **table)
    wrapper.reset_workspace_buffer(workspace(device, size), workspace(device, 16))
    wrapper.run(q[:4], cache)
    wrapper.plan(*large[1:], *SHAPE)
    assert_near(wrapper.run(q, cache), reference(q, cache, [large])[0])
    assert [options["workspace"] is None for _, options in plans] == [False, True]


def test_a_bad_table_does_not_fall_back_on_the_last_steps():
    level, layer = decode_level("cpu"), make_layer(4, "cpu")
    wrapper = decoder(level, "cpu")
    wrapper.run(*layer)
    wrapper.plan(level.indptr, level.indices + PAGES, level.last_page_len, *SHAPE)
    for _ in range(2):
        with pytest.raises(ValueError, match="page"):
            wrapper.run(*layer)


def test_the_workspace_is_used_if_it_is_large_enough(device, plans):
    level, (q, cache) = decode_level(device), make_layer(4, device)
    wrapper, large = decoder(level, device), workspace(device)
    for buffer in (large, workspace(device, 16)):
        wrapper.reset_workspace_buffer(buffer, workspace(device, 16))
        assert_near(wrapper.run(q, cache), reference(q, cache, [level])[0])
    assert plans[0][1]["workspace"] is large
    assert plans[1][1]["workspace"] is None


# Levels of (queries, lengths) for each group, and how many plans they need without a window.
CASCADES = {
    "one_level": ([([1, 2], [40, 7])], 1),
    "whole_pages": ([([3], [512]), ([1, 1, 1], [1, 16, 40])], 1),
    "three_levels": ([([6], [64]), ([3, 3], [32, 48]), ([2, 1, 3], [9, 1, 20])], 1),
    "partial_page": ([([3], [500]), ([1, 1, 1], [1, 16, 40])], 2),
    "one_level_of_three_partial": ([([4], [64]), ([2, 2], [32, 5]), ([1] * 4, [3] * 4)], 2),
    "empty_levels": ([([3], [0]), ([2, 1], [32, 0]), ([1, 1, 1], [0, 5, 0])], 1),
    "groups_without_queries": (
        [([0, 2, 0, 1, 0], [16, 32, 16, 48, 16]), ([0, 2, 1, 0], [4] * 4)],
        1,
    ),
    "a_request_in_two_groups": ([([1, 3], [32, 16]), ([2, 2], [5, 6])], 2),
    "more_queries_than_keys": ([([5], [32]), ([4, 1], [2, 9])], None),
}


def plan_cascade(wrapper, levels, **options):
    wrapper.plan(*map(list, zip(*levels, strict=True)), *SHAPE, **options)


@pytest.mark.parametrize("window_left", [-1, 10])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", CASCADES)
def test_cascade(device, plans, name, causal, window_left):
    shapes, plan_count = CASCADES[name]
    levels, (q, cache) = make_levels(shapes, device), make_layer(sum(shapes[0][0]), device)
    options = {"causal": causal, "window_left": window_left, "sm_scale": 0.2}
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(len(levels), workspace(device))
    plan_cascade(wrapper, levels, **options)
    assert_near(wrapper.run(q, cache), reference(q, cache, levels, **options)[0])
    assert len(plans) == (len(levels) if window_left >= 0 else plan_count or 1 + causal)


@pytest.mark.parametrize("name", ["whole_pages", "partial_page"])
def test_a_cascade_with_a_soft_cap_over_an_fp8_cache(device, name):
    levels, (q, cache) = make_levels(CASCADES[name][0], device), make_layer(3, device)
    cache = cache.to(torch.float8_e4m3fn)
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace(device))
    plan_cascade(wrapper, levels, logits_soft_cap=1.0, kv_data_type=cache.dtype)
    assert_near(wrapper.run(q, cache), reference(q, cache, levels, logits_soft_cap=1.0)[0])


def test_the_planner_finds_the_sharing_of_a_joined_cascade(device, plans):
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace(device))
    plan_cascade(wrapper, make_levels(CASCADES["whole_pages"][0], device))
    wrapper.forward(*make_layer(3, device))
    assert "512 tokens shared by 3 requests" in str(plans[0][0])


def test_a_bad_level_is_named_and_not_joined():
    shared, own = make_levels(CASCADES["whole_pages"][0], "cpu")
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace("cpu"))
    plan_cascade(wrapper, [shared._replace(indices=shared.indices[:-1]), own])
    with pytest.raises(ValueError, match="indptr"):
        wrapper.run(*make_layer(3, "cpu"))


def buffers_like(level):
    buffers = Level(*(torch.full_like(array, -1) for array in level))
    return buffers._replace(indices=level.indices.new_full((PAGES,), -1))


def replayer(function, device, warm_up):
    """On the CPU, where there are no graphs, a call stands for a replay."""
    if warm_up:
        function()
    return capture(function) if device == "cuda" else function


@pytest.mark.parametrize("warm_up", [True, False])
@pytest.mark.parametrize("q_len", [1, 2])
def test_a_captured_decode_follows_later_plans(device, plans, q_len, warm_up):
    first, (q, cache) = decode_level(device, [2] * 4, q_len), make_layer(4 * q_len, device)
    buffers = buffers_like(first)
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(
        workspace(device), *buffers[1:]
    )
    wrapper.plan(*first[1:], *SHAPE, q_len_per_req=q_len)
    replay = replayer(lambda: wrapper.run(q, cache), device, warm_up)
    assert_near(wrapper.run(q, cache), reference(q, cache, [first], causal=True)[0])
    for place, lengths in ((device, (900, 0, 17, 600)), ("cpu", (5, 700, 0, 0))):
        level = decode_level(place, lengths, q_len, seed=1)
        wrapper.plan(*level[1:], *SHAPE, q_len_per_req=q_len)
        assert_near(replay(), reference(q, cache, [level], causal=True)[0])
        assert buffers.indptr.tolist() == level.indptr.tolist()
    assert len(plans) == 1


@pytest.mark.parametrize("warm_up", [True, False])
def test_a_captured_cascade_follows_later_plans(device, warm_up):
    first, (q, cache) = make_levels(CASCADES["whole_pages"][0], device), make_layer(3, device)
    buffers = map(list, zip(*map(buffers_like, first), strict=True))
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(
        2, workspace(device), "NHD", True, *buffers
    )
    plan_cascade(wrapper, first, causal=True)
    replay = replayer(lambda: wrapper.run(q, cache), device, warm_up)
    for shapes in (CASCADES["partial_page"][0], [([2], [1000]), ([2, 0, 0], [30, 0, 0])]):
        levels = make_levels(shapes, device)
        plan_cascade(wrapper, levels, causal=True)
        assert_near(replay(), reference(q, cache, levels, causal=True)[0])
    with pytest.raises(ValueError, match="qo_indptr"):
        plan_cascade(wrapper, make_levels([([4], [16]), ([2, 1, 1], [2] * 3)], "cpu"))


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_decode_never_waits_for_the_gpu(cuda, use_cuda_graph):
    level, (q, cache) = decode_level(cuda), make_layer(4, cuda)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace(cuda), "NHD", use_cuda_graph, False, *buffers_like(level)[1:]
    )

    def step():
        wrapper.plan(*level[1:], *SHAPE)
        return wrapper.run(q, cache)

    assert_near(without_waiting(step), reference(q, cache, [level])[0])


def test_graph_buffers_fix_the_batch():
    level = decode_level("cpu")
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(
        workspace("cpu"), *(array.clone() for array in level[1:])
    )
    wrapper.plan(*level[1:], *SHAPE)
    for name, other, options in (
        ("last_page_len", decode_level("cpu", [5]), {}),
        ("indices", decode_level("cpu", [400] * 4), {}),
        ("q_len_per_req", level, {"q_len_per_req": 2}),
    ):
        with pytest.raises(ValueError, match=name):
            wrapper.plan(*other[1:], *SHAPE, **options)
    q, cache = make_layer(4, "cpu")
    assert_near(wrapper.run(q, cache), reference(q, cache, [level])[0])
    with pytest.raises(ValueError, match="paged_kv_indptr_buffer"):
        flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace("cpu"), use_cuda_graph=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pos_encoding_mode", "ROPE_LLAMA"),
        ("q_data_type", "float8_e5m2"),
        ("kv_data_type", torch.uint8),
    ],
)
def test_both_wrappers_refuse_a_missing_feature_by_name(name, value):
    level = decode_level("cpu")
    with pytest.raises(NotImplementedError, match=name):
        decoder(level, "cpu", **{name: value})
    cascade = flashinfer.MultiLevelCascadeAttentionWrapper(1, workspace("cpu"))
    with pytest.raises(NotImplementedError, match=name):
        plan_cascade(cascade, [level], **{name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("pos_encoding_mode", "ALIBI"), ("q_data_type", "float8_e4m3fn")]
)
def test_a_cascade_refuses_its_other_missing_features_by_name(name, value):
    cascade = flashinfer.MultiLevelCascadeAttentionWrapper(1, workspace("cpu"))
    with pytest.raises(NotImplementedError, match=name):
        plan_cascade(cascade, [decode_level("cpu")], **{name: value})


def test_decode_refuses_its_other_missing_features_by_name():
    level, layer = decode_level("cpu"), make_layer(4, "cpu")
    wrapper = decoder(level, "cpu")
    calls = {
        "jit_args": lambda: type(wrapper)(workspace("cpu"), jit_args=["variant"]),
        "window_right": lambda: decoder(level, "cpu", window_right=1),
        "args": lambda: wrapper.run(*layer, 1.0),
        "sinks": lambda: decoder(level, "cpu", "ALIBI").run(*layer, sinks=torch.zeros(HEADS)),
        "kv_cache_sf": lambda: wrapper.run(*layer, kv_cache_sf=layer),
        "skip_softmax": lambda: wrapper.run(*layer, skip_softmax_threshold_scale_factor=1.0),
        "logits_soft_cap": lambda: wrapper.forward(*layer, "ALIBI", logits_soft_cap=5.0),
    }
    for name, call in calls.items():
        with pytest.raises(NotImplementedError, match=name):
            call()


def test_a_run_that_disagrees_with_the_plan_is_an_error():
    level, (q, cache) = decode_level("cpu"), make_layer(4, "cpu")
    wrapper = decoder(level, "cpu")
    calls = {
        "q_data_type": lambda: wrapper.run(q.bfloat16(), cache.bfloat16()),
        "page_size": lambda: wrapper.run(q, cache.view(-1, 2, 32, KV_HEADS, DIM)),
        "tokens": lambda: wrapper.run(q[:3], cache),
        "paged_kv_cache": lambda: wrapper.run(q, cache[:, 0]),
        "lse": lambda: wrapper.run(q, cache, lse=torch.empty(4), return_lse=True),
        "plan": lambda: type(wrapper)(workspace("cpu")).run(q, cache),
        "kv_layout": lambda: type(wrapper)(workspace("cpu"), "NDH"),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=name):
            call()


def test_merges_are_in_base_2(device):
    v = torch.tensor([1.0, 5, math.nan], device=device).view(1, 3, 1, 1).expand(2, 3, 4, 8).half()
    s = torch.tensor([0, math.log2(3), -math.inf], device=device).view(1, 3, 1).expand(2, 3, 4)
    expected = torch.full_like(v[:, 0], 4), torch.full_like(s[:, 0], 2)
    torch.testing.assert_close(flashinfer.merge_states(v, s), expected)
    torch.testing.assert_close(flashinfer.merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1]), expected)
    empty = flashinfer.merge_state(v[:, 2], s[:, 2], v[:, 2], s[:, 2])
    assert not empty[0].any() and empty[1].isneginf().all()


@pytest.mark.parametrize("mask", [None, [True, False, True]])
def test_merging_in_place_keeps_the_bits_of_masked_tokens(device, mask):
    v, s = torch.randn(2, 3, 4, 8, device=device).half(), torch.randn(2, 3, 4, device=device)
    expected = flashinfer.merge_state(v[0], s[0], v[1], s[1])
    if mask is not None:
        mask = torch.tensor(mask, device=device)
        expected[0][1], expected[1][1] = v[0, 1], s[0, 1]
    flashinfer.merge_state_in_place(v[0], s[0], v[1], s[1], mask)
    torch.testing.assert_close((v[0], s[0]), expected, rtol=0, atol=0)
