"""Each keyword reaches its place, in each call that takes it. C++ tests cover the combinations."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch

import formula
import trunkline as tl
from formula import assert_near, draw, fp64, rotary_tables

FP8 = torch.float8_e4m3fn
BATCH, QUERIES, KEYS = 3, 5, 40


def dense(device="cpu", dim=64, v_dim=32):
    q, k = draw(BATCH, QUERIES, 8, dim, device=device), draw(BATCH, KEYS, 2, dim, seed=1)
    return q, k.to(device), draw(BATCH, KEYS, 2, v_dim, seed=2, device=device)


def factors(*shape, seed=0):
    return 0.25 + draw(*shape, seed=seed, dtype=torch.float32).abs()


def moved(options, device):
    return {
        name: value.to(device) if torch.is_tensor(value) else value
        for name, value in options.items()
    }


def expected(q, k, v, **options):
    """For each request. An option of two or more dimensions has a row for each."""
    results = [
        formula.attend(
            *arrays,
            **{
                name: value[index] if np.ndim(value) > 1 else value
                for name, value in options.items()
            },
        )
        for index, arrays in enumerate(zip(q, k, v, strict=True))
    ]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


MASKS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"window": (7, 2)},
    "sink_tokens": {"window": (7, 0), "sink_tokens": 3},
    "attention_chunk": {"attention_chunk": 12},
}
SCORES = {
    "softcap": {"softcap": 1.5, "scale": 0.3},
    "alibi_by_head": {"alibi_slopes": factors(8) / 8},
    "alibi_by_request": {"alibi_slopes": factors(BATCH, 8) / 8},
    "sink_logits": {"sink_logits": 3 + draw(8)},
    "tree_mask": {"tree_mask": draw(BATCH, QUERIES, QUERIES) > 0},
    "numbers_for_scales": {"q_scale": 2, "k_scale": np.float32(0.25), "v_scale": 3.0},
    "q_scale": {"q_scale": factors(BATCH, 2)},
    "k_scale": {"k_scale": factors(2)},
    "v_scale": {"v_scale": torch.tensor(3.0)},
}


@pytest.mark.parametrize("name", MASKS | SCORES)
def test_a_mask_or_a_score_arrives_through_each_call(device, name):
    mask, scores = {"causal": False} | MASKS.get(name, {}), SCORES.get(name, {})
    layer, options = dense(device), moved(scores, device) | {"return_lse": True}
    wanted = expected(*layer, **mask, **scores)
    assert_near(tl.attention(*layer, **MASKS.get(name, {}), **options), wanted)
    assert_near(tl.paged_attention(*layer, None, None, **mask, **options), wanted)
    plan = tl.plan(*layer, None, None, **mask)
    assert_near(plan.run(*layer, **options), wanted)
    out = torch.empty(wanted[0].shape, device=device)
    assert_near(plan.run(*layer, **moved(scores, device), out=out), wanted[0])


def test_packing_of_heads_can_be_turned_off(device):
    layer = dense(device)
    packed, apart = (tl.plan(*layer, None, None, pack_gqa=choice) for choice in (None, False))
    assert apart.stats.work_items > packed.stats.work_items
    assert_near(tl.attention(*layer, pack_gqa=False), expected(*layer)[0])


def test_packed_sequences(device):
    q, k, v = (array.flatten(0, 1) for array in dense(device))
    starts_q, starts_k = [0, 9, 9, 15], [0, 4, 50, 120]
    out, lse = tl.attention(
        q, k, v, cu_seqlens_q=starts_q, cu_seqlens_k=starts_k, causal=True, return_lse=True
    )
    for request in (0, 2):
        rows, keys = slice(*starts_q[request:][:2]), slice(*starts_k[request:][:2])
        assert_near((out[rows], lse[rows]), formula.attend(q[rows], k[keys], v[keys], causal=True))

    plan = tl.plan(q, k, v, None, None, cu_seqlens_q=[0, 15], cu_seqlens_k=[0, 7])
    plan.update(None, None, cu_seqlens_q=starts_q, cu_seqlens_k=starts_k)
    assert_near(plan.run(q, k, v), fp64(out))


def test_arrays_of_the_batch_arrive_through_each_call(device):
    q, k, v = layer = dense(device)
    lengths = [30, 40, 9]
    batch = {"seqused_q": [5, 2, 4], "left_pad": [3, 0, 7], "batch_index": [2, 2, 0]}
    wanted = torch.zeros(BATCH, QUERIES, 8, 32, dtype=torch.float64)
    for index, (length, used, pad, row) in enumerate(zip(lengths, *batch.values(), strict=True)):
        keys = k[row, pad:length], v[row, pad:length]
        wanted[index, :used] = formula.attend(q[index, :used], *keys, causal=True)[0]

    batch = {name: torch.tensor(values, device=device) for name, values in batch.items()}
    assert_near(tl.attention(*layer, seqused_k=lengths, **batch, causal=True), wanted)
    workspace = torch.empty(tl.workspace_bytes(*layer, None, lengths, **batch), dtype=torch.uint8)
    arguments = *layer, None, lengths
    assert_near(tl.paged_attention(*arguments, **batch, workspace=workspace.to(device)), wanted)
    assert_near(tl.plan(*arguments, **batch).run(*layer), wanted)
    plan = tl.plan(*layer, None, None)
    plan.update(None, lengths, **batch)
    assert_near(plan.run(*layer), wanted)


def test_dense_latent_with_its_rotary_part_apart(device):
    q, k, _ = dense(device, dim=576)
    (q_latent, q_rope), (latent, k_rope) = (array.split([512, 64], -1) for array in (q, k))
    out = tl.attention(q_latent, latent, latent, q_rope=q_rope, k_rope=k_rope)
    assert_near(out, expected(q, k, latent)[0])


def test_the_lse_goes_where_it_is_told(device):
    layer = dense(device)
    out = torch.empty(BATCH, QUERIES, 8, 32, device=device)
    for call in (tl.attention, tl.plan(*layer, None, None, causal=False).run):
        lse = torch.zeros(BATCH, 8, QUERIES, device=device).transpose(1, 2)
        results = call(*layer, out=out, lse=lse)
        assert results[0] is out and results[1] is lse
        assert_near(results, expected(*layer))


def test_an_fp8_cache_is_written_and_read(device):
    q, k, v = dense(device)
    scales = {"k_scale": factors(2) / 50, "v_scale": 0.01}
    caches = [torch.zeros_like(array, dtype=torch.uint8).view(FP8) for array in (k, v)]
    slots = torch.arange(BATCH * KEYS, device=device)
    tl.append(k.flatten(0, 1), v.flatten(0, 1), *caches, slots, **moved(scales, device))
    assert_near(caches[0], fp64(k) / scales["k_scale"][:, None], FP8)
    assert_near(caches[1], fp64(v) / scales["v_scale"], FP8)
    out = tl.attention(q, *caches, **moved(scales, device))
    assert out.dtype == q.dtype
    assert_near(out, expected(q, *caches, **scales)[0])


def test_an_fp8_q_gives_bfloat16_in_each_kind_of_array():
    layer = [array.to(FP8) for array in dense()]
    tree = draw(BATCH, QUERIES, QUERIES) > 0
    out = tl.attention(*layer, tree_mask=tree)
    assert out.dtype == torch.bfloat16
    assert_near(out, expected(*layer, tree_mask=tree)[0], torch.bfloat16)

    arrays = [array.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn) for array in layer]
    result = tl.attention(*arrays, tree_mask=tree.numpy())
    assert result.dtype == ml_dtypes.bfloat16
    assert np.array_equal(result.astype(np.float32), out.float().numpy())


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate_and_append_turn_alike(device, interleaved):
    k, positions = draw(4, 2, 64, device=device), torch.tensor([9, 0, 63, 9], device=device)
    tables = rotary_tables(device=device)
    turned = tl.rotate(k, *tables.values(), positions, rotary_interleaved=interleaved)
    assert_near(turned, formula.rotate(k, *tables.values(), positions, interleaved))

    caches = torch.zeros(2, 1, 4, 2, 64, dtype=k.dtype, device=device)
    rotary = tables | {"positions": positions, "rotary_interleaved": interleaved}
    tl.append(k, -k, *caches, torch.arange(4, device=device), **rotary)
    assert torch.equal(caches[:, 0], torch.stack([turned, -k]))
    assert tl.rotate(k, **rotary, out=k) is k
    assert torch.equal(k, turned)


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize(
    ("v_dim", "options"),
    [
        (64, {}),  # the output has room for the turned q
        (32, {"rotary_interleaved": True}),
        (64, {"positions": torch.arange(BATCH * QUERIES).view(BATCH, QUERIES)}),
    ],
)
def test_append_in_the_same_call(device, planned, v_dim, options):
    q, k_cache, v_cache = layer = dense(device, v_dim=v_dim)
    k, v = -k_cache[:, :QUERIES], -v_cache[:, :QUERIES]
    tables, before = rotary_tables(device=device), [array.clone() for array in (q, k)]
    places = torch.arange(KEYS - QUERIES, KEYS)
    rotary = *tables.values(), options.get("positions", places), "rotary_interleaved" in options
    wanted_k = torch.cat([fp64(k_cache[:, :-QUERIES]), formula.rotate(k, *rotary)], 1)
    wanted_v = torch.cat([v_cache[:, :-QUERIES], v], 1)

    new = {"k": k, "v": v, **tables, **moved(options, device)}
    if planned:
        out = torch.empty(BATCH, QUERIES, 8, v_dim, device=device)
        tl.plan(*layer, None, None).run(*layer, **new, out=out)
    else:
        out = tl.paged_attention(*layer, None, None, **new)
    assert_near(k_cache, wanted_k)
    assert torch.equal(v_cache, wanted_v)
    assert_near(out, expected(formula.rotate(q, *rotary), k_cache, v_cache, causal=True)[0])
    assert torch.equal(q, before[0]) and torch.equal(k, before[1])


def test_append_to_a_latent_turns_only_its_rotary_part(device):
    q, cache, _ = dense(device, dim=576)
    new, tables = -cache[:, :QUERIES], rotary_tables(pairs=32, device=device)
    (q_latent, q_rope), (latent, rope), (k, k_rope) = (
        [part.clone() for part in array.split([512, 64], -1)] for array in (q, cache, new)
    )
    parts = {"q_rope": q_rope, "k_rope_cache": rope, "k": k, "v": k, "k_rope": k_rope}
    apart = tl.paged_attention(q_latent, latent, latent, None, None, **parts, **tables)
    joined = tl.paged_attention(
        q, cache, cache[..., :512], None, None, k=new, v=new[..., :512], **tables
    )
    rotary = *tables.values(), torch.arange(KEYS - QUERIES, KEYS)
    assert_near(rope[:, -QUERIES:], formula.rotate(k_rope, *rotary))
    assert torch.equal(cache, torch.cat([latent, rope], -1))
    turned = torch.cat([fp64(q_latent), formula.rotate(q_rope, *rotary)], -1)
    for out in (apart, joined):
        assert_near(out, expected(turned, cache, latent, causal=True)[0])


Q, K, V = dense()
NEW = {"k": K[:, :QUERIES].clone(), "v": V[:, :QUERIES].clone()}
TABLES = rotary_tables()
LEARNED = torch.ones(8, requires_grad=True)

MISTAKES = {
    "no_cap": (TypeError, "softcap", {"softcap": None}),
    "negative_cap": (ValueError, "softcap", {"softcap": -1}),
    "half_a_sink": (TypeError, "sink_tokens", {"sink_tokens": 0.5}),
    "negative_chunk": (ValueError, "attention_chunk", {"attention_chunk": -1}),
    "list_of_slopes": (TypeError, "alibi_slopes", {"alibi_slopes": [1.0] * 8}),
    "bytes_for_a_tree": (TypeError, "tree_mask", {"tree_mask": torch.ones(3, 5, 5).byte()}),
    "text_for_a_scale": (TypeError, "q_scale", {"q_scale": "1"}),
    "scales_of_two_requests": (ValueError, "v_scale", {"v_scale": factors(2, 2)}),
    "sinks_that_learn": (ValueError, "sink_logits", {"sink_logits": LEARNED}),
    "lse_by_head": (ValueError, "lse", {"lse": torch.zeros(BATCH, 8, QUERIES)}),
    "other_fp8": (TypeError, "k", NEW | {"k": NEW["k"].to(torch.float8_e5m2)}),
    "k_alone": (ValueError, "v", {"k": NEW["k"]}),
    "v_alone": (ValueError, "k", {"v": NEW["v"]}),
    "k_rope_alone": (ValueError, "k_rope", {"k_rope": NEW["k"]}),
    "rotary_alone": (ValueError, "k", TABLES),
    "cos_alone": (ValueError, "rotary_sin", NEW | {"rotary_cos": TABLES["rotary_cos"]}),
    "positions_alone": (ValueError, "rotary_cos", NEW | {"positions": [[0] * 5] * 3}),
    "short_tables": (ValueError, "rotary_cos", NEW | rotary_tables(KEYS - 1)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_and_nothing_is_written(name):
    error, argument, options = MISTAKES[name]
    caches, out = (K.clone(), V.clone()), torch.zeros(BATCH, QUERIES, 8, 32)
    with pytest.raises(error, match=rf"\b{argument}\b"):
        tl.paged_attention(Q, *caches, None, None, **options, out=out)
    assert not out.any() and torch.equal(caches[0], K) and torch.equal(caches[1], V)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("k", K[0]),
        ("k", K.double()),
        ("v", V.float()),
        ("v", V.transpose(1, 3).contiguous().transpose(1, 3)),
        ("seqused_k", [1, 2, KEYS + 1]),
        ("k_rope", K),
    ],
)
def test_errors_of_attention_use_its_own_names(argument, value):
    with pytest.raises((TypeError, ValueError), match=rf"\b{argument}\b") as caught:
        tl.attention(**{"q": Q, "k": K, "v": V} | {argument: value})
    assert not re.search("_cache|seq_lens|block_table|page", str(caught.value))


def test_attention_asks_for_a_missing_batch_axis_in_front():
    with pytest.raises(ValueError, match=r"as in x\[None\]"):
        tl.attention(Q[0], K[0], V[0])


def test_rotate_needs_tables_and_positions():
    with pytest.raises(TypeError, match="rotary_cos"):
        tl.rotate(Q[0], None, None, None)
    with pytest.raises(ValueError, match="positions"):
        tl.rotate(Q[0], *TABLES.values(), None)


def test_a_cache_that_a_call_appends_to_must_be_writable():
    k_cache = K.numpy().copy()
    k_cache.flags.writeable = False
    with pytest.raises(ValueError, match="k_cache is read-only"):
        tl.paged_attention(Q, k_cache, V.clone(), None, None, **NEW)


@pytest.mark.parametrize("argument", ["k_cache", "v_cache", "out"])
def test_autograd_notices_what_a_plan_overwrote(argument):
    arrays = {"k_cache": K.clone(), "v_cache": V.clone(), "out": torch.zeros(BATCH, QUERIES, 8, 32)}
    loss = (torch.ones((), requires_grad=True) * arrays[argument]).sum()
    tl.plan(Q, K, V, None, None).run(Q, **arrays, **NEW)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("argument", ["k_cache", "v_cache", "lse"])
def test_autograd_notices_what_a_call_overwrote(argument):
    arrays = {"k_cache": K.clone(), "v_cache": V.clone(), "lse": torch.zeros(Q.shape[:-1])}
    loss = (torch.ones((), requires_grad=True) * arrays[argument]).sum()
    tl.paged_attention(Q, **arrays, block_table=None, seq_lens=None, **NEW)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
