"""The growable cache, against a list of tokens."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import trunkline as tl

Q_HEADS, HEADS, DIM = 4, 2, 32


def tokens(count, seed=0, dtype=np.float16):
    rng = np.random.default_rng(seed)
    shapes = [(count, heads, DIM) for heads in (Q_HEADS, HEADS, HEADS)]
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def naive(q, keys, values):
    """Each query sees the list up to its own place."""
    keys, values = (np.array(x, np.float64).repeat(Q_HEADS // HEADS, 1) for x in (keys, values))
    rows = []
    for end, query in enumerate(q.astype(np.float64), len(keys) - len(q) + 1):
        weights = np.exp(np.einsum("hd,thd->th", query, keys[:end]) / DIM**0.5)
        rows.append(np.einsum("th,thd->hd", weights / weights.sum(0), values[:end]))
    return np.array(rows)


@pytest.mark.parametrize(
    "dtype", [np.float16, "bfloat16", np.dtype("float32"), ml_dtypes.float8_e4m3fn], ids=str
)
def test_follows_a_list_through_random_calls(dtype):
    cache, keys, values = tl.SequenceCache(HEADS, DIM, dtype=dtype), [], []
    rng = np.random.default_rng(0)
    for turn in range(40):
        q, k, v = tokens(rng.choice([1, 1, 3, 50]), turn, np.float32)
        keys.extend(k.astype(dtype))
        values.extend(v.astype(dtype))
        if turn % 3 == 0:
            cache.append(k, v)
        out = cache.attend(q) if turn % 3 == 0 else cache.attend(q, k, v)
        np.testing.assert_allclose(out, naive(q, keys, values), rtol=0, atol=3e-6)
        if turn % 7 == 6:
            length = rng.integers(1, len(keys))
            del keys[length:], values[length:]
            cache.truncate(length)
        assert cache.length == len(keys) <= cache.capacity
        assert cache.keys.dtype == dtype
        assert cache.keys.tobytes() == np.array(keys).tobytes()
        assert cache.values.tobytes() == np.array(values).tobytes()


def test_is_fp16_head_major_and_interleaved():
    cache = tl.SequenceCache(HEADS, DIM, capacity=1024)
    assert cache.keys.shape == (0, HEADS, DIM)
    q, k, v = tokens(5)
    cache.append(k, v)
    assert cache.keys.strides == (4 * DIM, 1040 * 4 * DIM, 2)
    assert cache.values.ctypes.data == cache.keys.ctypes.data + 2 * DIM
    assert (
        repr(cache) == "<SequenceCache of 5 tokens (room for 1040), 2 heads of 32, float16 on cpu>"
    )
    cache.values[:] = 3
    assert (cache.attend(q) == 3).all()
    cache.clear()
    assert (cache.length, cache.capacity) == (0, 1040)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_tensors_give_tensors_whose_views_outlive_the_cache(device, dtype):
    cache = tl.SequenceCache(HEADS, DIM, dtype=dtype, device=device)
    assert cache.keys.dtype == dtype
    wide = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
    q, k, v = (torch.tensor(x, dtype=wide, device=device) for x in tokens(9))
    out = cache.attend(q, k, v)
    keys, values = cache.keys, cache.values
    assert torch.equal(out, tl.attention(q[None], keys[None], values[None], causal=True)[0])
    cache.reserve(100)
    assert cache.keys.data_ptr() != keys.data_ptr()
    del cache, values
    gc.collect()
    tl.SequenceCache(HEADS, DIM, dtype=dtype, device=device).append(v, k)  # over any freed memory
    assert torch.equal(keys.float(), k.to(dtype).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
def test_a_deep_copy_goes_its_own_way(device, dtype):
    cache = tl.SequenceCache(HEADS, DIM, dtype=dtype, device=torch.device(device, 0))
    assert copy.deepcopy(cache).length == 0
    q, k, v = (torch.tensor(x, device=device) for x in tokens(9))
    out = cache.attend(q, k, v)
    twin = copy.deepcopy(cache)
    assert repr(twin) == repr(cache)
    cache.clear()
    cache.append(v, k)
    assert torch.equal(twin.attend(q), out)


def test_a_numpy_view_outlives_growth_and_the_cache():
    cache = tl.SequenceCache(HEADS, DIM, capacity=200_000)  # once freed, it would be unmapped
    _, k, v = tokens(3)
    cache.append(k, v)
    keys = cache.keys
    cache.reserve(cache.capacity + 1)
    cache.keys[:] = 0
    del cache
    gc.collect()
    np.testing.assert_array_equal(keys, k)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False, "scale": 0.3, "softcap": 2.0, "num_splits": 2, "pack_gqa": False},
        {"window": (5, 0), "sink_tokens": 2, "batch_invariant": True},
        {"attention_chunk": 8, "q_scale": 0.5, "k_scale": 2.0, "v_scale": np.float32([1, 4])},
        {"alibi_slopes": np.float32([1, 0.5, 0.2, 0]), "sink_logits": np.float32([0, 1, 2, 3])},
        {"tree_mask": np.eye(4, dtype=bool)},
        {"rotary_cos": np.cos(np.float32(np.mgrid[:24, :8].prod(0))), "rotary_interleaved": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_mean_what_they_do_for_a_paged_cache(options):
    if "rotary_cos" in options:
        options = {**options, "rotary_sin": np.sqrt(1 - options["rotary_cos"] ** 2)}
    stored = {name: value for name, value in options.items() if name[:2] in ("k_", "v_", "ro")}
    q, k, v = tokens(24)
    cache = tl.SequenceCache(HEADS, DIM)
    cache.append(k[:20], v[:20], **stored)
    got = cache.attend(q[20:], k[20:], v[20:], return_lse=True, **options)

    caches = np.zeros((2, 1, 24, HEADS, DIM), np.float16)
    positions = np.arange(20) if "rotary_cos" in options else None
    tl.append(k[:20], v[:20], *caches, np.arange(20), positions=positions, **stored)
    new = {"k": k[20:], "v": v[20:], "cu_seqlens_q": [0, 4], "return_lse": True}
    expected = tl.paged_attention(q[20:], *caches, None, None, **new, **options)
    np.testing.assert_equal(got, expected)
    np.testing.assert_equal((cache.keys, cache.values), tuple(caches[:, 0]))


BAD_CALLS = {
    "k has shape": (ValueError, lambda cache, q, k, v: cache.append(q, v)),
    "k is of type list": (TypeError, lambda cache, q, k, v: cache.append([k], v)),
    "v is None": (ValueError, lambda cache, q, k, v: cache.attend(q, k)),
    r"q has 4 dim.*x\[0\]": (ValueError, lambda cache, q, k, v: cache.attend(q[None], k, v)),
    r"k has 2 dim.*x\[None\]": (ValueError, lambda cache, q, k, v: cache.append(k[0], v[0])),
    "q has 3 heads": (ValueError, lambda cache, q, k, v: cache.attend(q[:, :3], k, v)),
    "q has 30 tokens": (ValueError, lambda cache, q, k, v: cache.attend(q)),
    "q has dtype bfloat16, but the cache": (
        TypeError,
        lambda cache, q, k, v: cache.attend(q.astype("bfloat16"), k, v),
    ),
    "softcap is": (ValueError, lambda cache, q, k, v: cache.attend(q, k, v, softcap=-1)),
    "out has shape": (ValueError, lambda cache, q, k, v: cache.attend(q, k, v, out=k.copy())),
    "length is 6": (ValueError, lambda cache, *_: cache.truncate(6)),
    "length is None": (TypeError, lambda cache, *_: cache.truncate(None)),
    "capacity is -1": (ValueError, lambda cache, *_: cache.reserve(-1)),
    "dtype is": (TypeError, lambda *_: tl.SequenceCache(1, 8, dtype=np.float64)),
    "device is": (ValueError, lambda *_: tl.SequenceCache(1, 8, device="mps")),
    "head_dim is 20": (ValueError, lambda *_: tl.SequenceCache(1, 20)),
    "kv_heads is 1.5": (TypeError, lambda *_: tl.SequenceCache(1.5, 8)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_an_error_names_its_argument_and_changes_nothing(message):
    error, call = BAD_CALLS[message]
    cache = tl.SequenceCache(HEADS, DIM)
    _, k, v = tokens(5)
    cache.append(k, v)
    with pytest.raises(error, match=message):
        call(cache, *tokens(30, seed=1))
    assert cache.capacity == 16
    np.testing.assert_equal((cache.keys, cache.values), (k, v))


def test_a_failed_allocation_is_a_memory_error():
    cache = tl.SequenceCache(1024, 256)
    with pytest.raises(MemoryError):
        cache.reserve(10**9)  # a petabyte
    assert cache.capacity == 16


def test_threads_take_turns():
    cache = tl.SequenceCache(HEADS, DIM)

    def add(number):
        token = np.full((1, HEADS, DIM), number, np.float16)
        cache.attend(token, token, token)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(400)))
    assert sorted(cache.keys[:, -1, -1]) == list(range(400))


@pytest.mark.filterwarnings("error:.*Dynamo")  # which warns of what it meets inside a call
def test_compiled_code_calls_it_between_graphs():
    def step(cache, q, k, v):
        return cache.attend(q * 2, k, v) + cache.length

    compiled = torch.compile(step, backend="eager")
    caches = [tl.SequenceCache(HEADS, DIM) for _ in range(2)]
    for seed in range(2):
        arrays = [torch.tensor(x) for x in tokens(10, seed)]
        assert torch.equal(compiled(caches[0], *arrays), step(caches[1], *arrays))
