"""The paged cache, against a list of arrays."""

import numpy as np
import pytest
import torch

import trunkline as tl

LAYERS, HEADS, DIM, V_DIM = 2, 2, 16, 8


def make_cache(pages, page_size=4, **options):
    options = {"layers": LAYERS, "v_dim": V_DIM, "dtype": "float32", **options}
    return tl.PagedCache(pages, HEADS, DIM, page_size=page_size, **options)


def kv_of(tokens, first=0):
    """As in a model, a token's K and V depend on all the tokens up to it."""
    digests = [hash(tuple(tokens[: i + 1])) % 1000003 for i in range(first, len(tokens))]
    columns = np.arange(LAYERS * HEADS * (DIM + V_DIM)).reshape(LAYERS, 1, HEADS, -1)
    kv = np.sin(np.array(digests).reshape(-1, 1, 1) + columns).astype(np.float32)
    return kv[..., :DIM], kv[..., DIM:]


def add_written(cache, tokens):
    sequence = cache.add(tokens)
    cache.append(sequence, *kv_of(tokens, cache.length(sequence)))
    return sequence


def assert_holds(cache, lists):
    for sequence, tokens in lists.items():
        k, v = kv_of(tokens)
        for layer in range(LAYERS):
            held_k, held_v = cache.gather(sequence, layer)
            assert np.array_equal(held_k, k[layer]) and np.array_equal(held_v, v[layer])
    table = cache.extend(list(lists), 0).block_table
    assert cache.used_pages == len(set(table[table >= 0]))


def pages_after(cache, lists, sequences, counts):
    """The fewest that can hold the lists once they are extended."""
    size, table = cache.page_size, cache.extend(list(lists), 0).block_table
    added = dict(zip(sequences, counts, strict=True))
    kept, own = set(), 0
    for row, (sequence, tokens) in zip(table, lists.items(), strict=True):
        count = added.get(sequence, 0)
        untouched = len(tokens) // size if count else -(-len(tokens) // size)
        kept |= set(row[:untouched])
        own += -(-(len(tokens) + count) // size) - untouched
    return len(kept) + own


def extend_some(cache, lists, rng):
    sequences = [int(each) for each in rng.permutation(list(lists))[: rng.integers(1, 5)]]
    counts = rng.integers(0, 7, len(sequences))
    if pages_after(cache, lists, sequences, counts) > cache.pages:
        with pytest.raises(tl.CacheFullError, match="reserve more pages"):
            cache.extend(sequences, counts)
        return "full"
    step = cache.extend(sequences, counts)
    for i, sequence in enumerate(sequences):
        first = len(lists[sequence])
        lists[sequence] = lists[sequence] + rng.integers(0, 2, counts[i]).tolist()
        mine = slice(*step.cu_seqlens_q[i : i + 2])
        assert step.positions[mine].tolist() == list(range(first, step.seq_lens[i]))
        k, v = kv_of(lists[sequence], first)
        for layer in range(LAYERS):
            caches = cache.k_cache(layer), cache.v_cache(layer)
            tl.append(k[layer], v[layer], *caches, step.slots[mine])
    return "extended"


@pytest.mark.parametrize(("seed", "page_size"), [(0, 1), (1, 2), (2, 3), (3, 4), (4, 4)])
def test_random_calls_match_lists(seed, page_size):
    rng = np.random.default_rng(seed)
    cache, lists, remembered, seen = make_cache(24 // page_size, page_size), {}, [[]], set()
    for _ in range(400):
        call = rng.choice(["add", "fork", "truncate", "free", "reorder", "remember", *["grow"] * 4])
        sequence = rng.choice(list(lists)) if lists else None
        if sequence is None or (call == "add" and len(lists) < 6):
            tokens = remembered[-rng.integers(1, min(len(remembered), 3) + 1)]
            sequence = cache.add(tokens)
            lists[sequence] = tokens[: cache.length(sequence)]
            seen.add("reused" if lists[sequence] else "added")
        elif call == "fork" and len(lists) < 6:
            length = rng.choice([None, rng.integers(len(lists[sequence]) + 1)])
            lists[cache.fork(sequence, length)] = lists[sequence][:length]
        elif call == "truncate":
            lists[sequence] = lists[sequence][: rng.integers(len(lists[sequence]) + 1)]
            cache.truncate(sequence, len(lists[sequence]))
        elif call == "free":
            cache.free(sequence)
            del lists[sequence]
        elif call == "reorder":
            sequences, sources = list(lists), rng.integers(len(lists), size=len(lists))
            cache.reorder(sequences, sources)
            lists = {to: lists[sequences[i]] for to, i in zip(sequences, sources, strict=True)}
        elif call == "remember":
            cache.remember(sequence, lists[sequence])
            remembered.append(lists[sequence])
        elif rng.random() < 0.02:
            cache.reserve(cache.pages + 1)
        else:
            seen.add(extend_some(cache, lists, rng))
        assert_holds(cache, lists)
    assert seen == {"added", "reused", "extended", "full"}
    for sequence in lists:
        cache.free(sequence)
    assert cache.free_pages == cache.pages


def test_a_prefix_is_found_after_free_and_its_end_goes_first():
    cache, tokens = make_cache(4), list(range(14))
    sequence = add_written(cache, tokens)
    assert cache.length(cache.add(tokens)) == 0
    cache.remember(sequence, tokens)
    cache.free(sequence)

    def found(prompt):
        twin = cache.add(prompt)
        assert_holds(cache, {twin: prompt[: cache.length(twin)], **others})
        length = cache.length(twin)
        cache.free(twin)
        return length

    others = {}
    assert [found(each) for each in (tokens, tokens[:7], [9, *tokens[1:]])] == [12, 4, 0]
    assert found(tokens[4:]) == 0  # the same tokens at another position
    others[add_written(cache, [7] * 8)] = [7] * 8
    assert found(tokens) == 8
    cache.forget()
    assert found(tokens) == 0


def test_a_full_cache_loses_nothing_that_it_remembers():
    cache, tokens = make_cache(3), list(range(8))
    first = add_written(cache, tokens)
    cache.remember(first, tokens)
    cache.free(first)
    other = cache.add()
    with pytest.raises(tl.CacheFullError, match="3 of its 3 pages left, but the new tokens need 4"):
        cache.append(other, *kv_of([1] * 13))
    k, v = kv_of([1] * 12)
    with pytest.raises(ValueError, match="v"):
        cache.append(other, k, v[:, :11])
    table = np.ones((11, 4), np.float32)
    with pytest.raises(ValueError, match="11"):
        cache.append(other, k, v, rotary_cos=table, rotary_sin=table)
    assert_holds(cache, {other: [], cache.add(tokens): tokens})


@pytest.mark.parametrize(("pages", "still_found"), [(3, 8), (2, 4)])
def test_writing_into_a_remembered_page_copies_it_if_there_is_room(pages, still_found):
    cache, tokens = make_cache(pages), list(range(8))
    sequence = add_written(cache, tokens)
    cache.remember(sequence, tokens)
    cache.truncate(sequence, 6)
    changed = [*tokens[:6], 99]
    cache.append(sequence, *kv_of(changed, 6))
    assert_holds(cache, {sequence: changed, cache.add(tokens): tokens[:still_found]})


@pytest.mark.parametrize("latent", [False, True])
def test_attention_appends_to_forks_and_reads_their_prompt_once(latent):
    torch.manual_seed(0)
    cache = tl.PagedCache(80, 1, 400, v_dim=384, latent=latent, dtype=torch.float32)
    k = torch.randn(1000 + 8, 1, 400)
    v = k[..., :384] if latent else torch.randn(1000 + 8, 1, 384)
    prompt = cache.add()
    cache.append(prompt, k[:1000], None if latent else v[:1000])
    step = cache.extend([prompt, *(cache.fork(prompt) for _ in range(7))])
    q, caches = torch.randn(8, 4, 400), (cache.k_cache(), cache.v_cache())
    plan = tl.plan(q, *caches, step.block_table, step.seq_lens)
    out = plan.run(q, *caches, k=k[1000:], v=v[1000:])
    for i in range(8):
        seen = [*range(1000), 1000 + i]
        torch.testing.assert_close(out[i], (q[i] @ k[seen, 0].T / 20).softmax(-1) @ v[seen, 0])
    assert plan.stats.kv_bytes_saved == 7 * 62 * cache.page_bytes
    assert cache.used_pages == 62 + 8


def test_append_turns_tokens_by_their_place_and_views_outlive_the_cache():
    cache = tl.PagedCache(2, 1, 16, dtype=torch.bfloat16)
    k, angles = torch.randn(20, 1, 16).bfloat16(), torch.randn(20, 8)
    sequence, rotary = cache.add(), {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    for part in (k[:7], k[7:]):
        cache.append(sequence, part, part, **rotary)
    turned = tl.rotate(k, **rotary, positions=torch.arange(20))
    assert torch.equal(cache.gather(sequence)[0], turned)
    view = cache.v_cache()
    cache.reserve(1000)
    del cache
    assert torch.equal(view[0], k[:16])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda c: c.length(1), ValueError, "sequence 1 has been freed"),
        (lambda c: c.free(7), ValueError, "sequence 7 is not of this cache"),
        (lambda c: c.fork(0.0), TypeError, "sequence is 0.0"),
        (lambda c: c.fork(0, 6), ValueError, "length is 6"),
        (lambda c: c.truncate(0, -1), ValueError, "length is -1"),
        (lambda c: c.extend([0, 0]), ValueError, "sequences has 0 twice"),
        (lambda c: c.extend([0, 1]), ValueError, "sequence 1"),
        (lambda c: c.extend([0], [1, 1]), ValueError, "counts has 2"),
        (lambda c: c.extend([0], -1), ValueError, r"counts\[0\] is -1"),
        (lambda c: c.extend([0], 2**40), ValueError, r"counts\[0\]"),
        (lambda c: c.extend([0], 2**29), tl.CacheFullError, "pages left"),
        (lambda c: c.extend(0), TypeError, "sequences is int64 of shape"),
        (lambda c: c.reorder([0], [1]), ValueError, r"sources\[0\] is 1"),
        (lambda c: c.remember(0, range(6)), ValueError, "tokens has 6"),
        (lambda c: c.add([[1, 2]]), TypeError, "flat list"),
        (lambda c: c.k_cache(2), ValueError, "layer is 2"),
        (lambda c: c.append(0, *(x[:1] for x in kv_of([1]))), ValueError, "k has 1 layers"),
        (lambda c: c.append(0, kv_of([1])[0]), TypeError, "v is None"),
        (lambda c: c.reserve(2**40), ValueError, "pages is"),
        (lambda c: make_cache(0), ValueError, "pages is 0"),
        (lambda c: make_cache(1, v_dim=None, latent=True), ValueError, "v_dim is absent"),
        (lambda c: make_cache(1, v_dim=12), ValueError, "v_dim is 12"),
    ],
)
def test_a_bad_call_names_its_argument_and_changes_nothing(call, error, words):
    cache = make_cache(4)
    sequence = add_written(cache, [3, 1, 4, 1, 5])
    cache.free(cache.add())
    with pytest.raises(error, match=words):
        call(cache)
    assert_holds(cache, {sequence: [3, 1, 4, 1, 5]})
