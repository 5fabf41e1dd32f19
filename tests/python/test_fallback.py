"""The path of devices that we have no kernels for, forced on those that we have."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trunkline as tl
from batches import assert_near_reference, make_batch, make_latent_batch, to_csr
from formula import draw
from tensors import to_numpy, to_torch
from trunkline._fallback import batches
from trunkline._routing import needs_fallback

BATCH = make_batch(dtype=np.float32)
SINKS = torch.tensor([-torch.inf, 0, 1, 2, 3, 4, 50, -50])


@pytest.fixture(autouse=True)
def _forced():
    tl.force_fallback()


def natively(call, *arguments, **options):
    tl.force_fallback(False)
    try:
        return call(*arguments, **options)
    finally:
        tl.force_fallback()


def assert_as_native(call, *arguments, **options):
    expected = natively(call, *arguments, **options)
    torch.testing.assert_close(call(*arguments, **options), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("make", [make_batch, make_latent_batch])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_decode_reads_the_trunk_once(make, dtype, device):
    batch = make(1024, dtype=dtype)
    tensors = to_torch(batch, device)
    plan = tl.plan(*tensors)
    assert plan.stats.kernel == "torch"
    assert plan.stats.kv_bytes_saved == tl.plan(*batch).stats.kv_bytes_saved > 0
    assert "1024 tokens shared by 3 requests" in repr(plan)
    out = plan.run(*tensors.layer)
    assert (out.dtype, out.device) == (tensors.q.dtype, tensors.q.device)
    assert_near_reference(to_numpy(out), batch)


def random_forest(rng):
    """Each request forks from an earlier one. Memory that no query sees is NaN, or a stale id."""
    page_size, width = int(rng.choice([1, 16, 48])), 1500
    rows, lengths, pages = [], [], 0
    for _ in range(rng.integers(1, 12)):
        length = int(rng.choice([0, 3, *rng.integers(1, width, 6)]))
        source = rows[rng.integers(len(rows))] if rows else []
        count = -(-length // page_size)
        row = source[: min(count, rng.integers(len(source) // 2, len(source) + 1))]
        rows.append(row + list(range(pages, pages := pages + count - len(row))))
        lengths.append(length)
    queries = np.minimum(rng.choice([0, 1, 1, 1, 4, 70], len(rows)), np.add(lengths, 2))
    left = int(rng.choice([-1, -1, 0, 300, 900]))
    sinks = int(rng.choice([0, 5, 400]))

    table = rng.choice([-1, 2**31 - 1, pages], (len(rows), -(-width // page_size)))
    seen = np.zeros((pages + 1, page_size), bool)
    for entries, row, length, count in zip(table, rows, lengths, queries, strict=True):
        keys = np.arange(length if count else 0)
        keys = keys[(keys >= length - count - left) | (left < 0) | (keys < sinks)]
        entries[keys // page_size] = np.array(row, int)[keys // page_size]
        seen[entries[keys // page_size], keys % page_size] = True
    caches = draw(2, pages + 1, page_size, 2, 32, dtype=torch.float32)
    caches[:, ~seen] = torch.nan
    q = draw(queries.sum(), 8, 32, seed=1, dtype=torch.float32)
    options = {
        "cu_seqlens_q": [0, *queries.cumsum()],
        "window": (left, -1),
        "sink_tokens": sinks,
        "causal": rng.random() < 0.8,
        "softcap": rng.choice([0, 2.0]),
        "sink_logits": SINKS if rng.random() < 0.3 else None,
    }
    return (q, *caches, torch.tensor(table), lengths), options


@pytest.mark.parametrize("values", [batches.CPU_VALUES, 2**15])
@pytest.mark.parametrize("seed", range(30))
def test_random_forests(seed, values, monkeypatch):
    monkeypatch.setattr(batches, "CPU_VALUES", values)
    arguments, options = random_forest(np.random.default_rng(seed))
    assert_as_native(tl.paged_attention, *arguments, **options, return_lse=True)


def test_layouts_and_other_forms_of_the_batch():
    q, k, v, table, lengths = to_torch(BATCH)
    joined = torch.cat([k, v], -1).transpose(1, 2).contiguous().transpose(1, 2)
    assert_as_native(tl.paged_attention, q, joined[..., :64], joined[..., 64:], table, lengths)
    entries, starts = to_csr(BATCH)
    assert_as_native(tl.paged_attention, q, k, v, entries, lengths, page_indptr=starts, scale=0.3)
    options = {"left_pad": [7, 7, 0], "attention_chunk": 400, "seqused_q": [1, 0, 1]}
    assert_as_native(tl.paged_attention, q, k, v, table, lengths, **options, return_lse=True)
    assert_as_native(tl.paged_attention, q[:0], k, v, table[:0], lengths[:0], return_lse=True)

    q, k, v = (draw(2, 300, heads, 16, seed=heads, dtype=torch.float32) for heads in (4, 2, 2))
    assert_as_native(tl.attention, q, k, v.flip(0), causal=True, return_lse=True)
    starts = {"cu_seqlens_q": [0, 100, 300], "cu_seqlens_k": [0, 250, 300]}
    assert_as_native(tl.attention, q[0], k[0], v[1], **starts)


def test_a_latent_with_its_rotary_part_apart():
    batch = make_latent_batch(dtype=np.float32)
    q, latent, _, *tables = to_torch(batch)
    cache, rope = latent[..., :512].clone(), latent[..., 512:].clone()
    out = tl.paged_attention(
        q[..., :512], cache, cache, *tables, q_rope=q[..., 512:], k_rope_cache=rope
    )
    assert_near_reference(out.numpy(), batch)


def test_a_plan_is_updated_and_takes_a_padded_q():
    q, k, v, table, lengths = to_torch(BATCH)

    def step():
        plan = tl.plan(q, k, v, table, lengths, capacity=(3, 3))
        plan.update(table[1:], lengths[1:] - 1, cu_seqlens_q=[0, 1, 2])
        with pytest.raises(ValueError, match="block_table"):
            plan.update(table, lengths + 16)
        plan.check()
        out, lse = torch.full_like(q, torch.nan), torch.full((8, 3), torch.nan).T
        plan.run(q, k, v, out=out, lse=lse)
        return out, lse

    assert_as_native(step)


def test_one_requests_nan_stays_its_own():
    q, k, v, table, lengths = to_torch(BATCH)
    clean = tl.paged_attention(q, k, v, table, lengths)
    q[0], v[table[2, 33]] = torch.nan, torch.nan
    out = tl.paged_attention(q, k, v, table, lengths)
    assert out[[0, 2]].isnan().all() and torch.equal(out[1], clean[1])


def test_scores_are_float32_even_under_autocast():
    q, k = torch.full((1, 1, 128), 32.0).half(), torch.full((4, 16, 1, 128), 32.0).half()
    v = torch.arange(64.0).view(4, 16, 1, 1).expand_as(k).half().contiguous()
    with torch.autocast("cpu", torch.float16):
        assert (tl.paged_attention(q, k, v, [[0, 1, 2, 3]], [64], scale=1) == 31.5).all()


def test_gathered_memory_is_bounded(monkeypatch):
    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **options or {})
            if not operation.is_view:
                self.values = max(self.values, result.numel())
            return result

    monkeypatch.setattr(batches, "CPU_VALUES", 2**16)
    batch = to_torch(make_batch(8192, [3000, *range(40)]))
    plan = tl.plan(*batch)
    with Largest() as largest:
        plan.run(*batch.layer)
    assert 2**14 < largest.values <= 2**16


@pytest.mark.parametrize("make", [make_batch, make_latent_batch])
def test_append_alone_and_within_attention(make):
    batch = make(dtype=np.float32)
    k = draw(3, *batch.k_cache.shape[2:], dtype=torch.float32)
    v = k[..., :512] if make is make_latent_batch else k.flip(0)

    def step():
        tensors = to_torch(batch)
        tl.append(k, v, *tensors.layer[1:], torch.tensor([35, -1, 2]))
        out = tl.paged_attention(*tensors, k=k, v=v)
        return out, *(cache.nan_to_num(7) for cache in tensors.layer[1:])

    assert_as_native(step)


def test_merge_ignores_empty_parts():
    outs, lses = draw(3, 4, 2, 8, dtype=torch.float32), draw(3, 4, 2, dtype=torch.float32)
    lses[0, 0], lses[1, 1], lses[:, 2] = -torch.inf, torch.inf, -torch.inf
    outs[lses.isinf()] = torch.nan
    assert_as_native(tl.merge, outs, lses)


def test_compiled_code_calls_it_outside_the_graph():
    q, k, v, *tables = to_torch(BATCH)
    plan = tl.plan(q, k, v, *tables)

    def layer(q):
        dense = tl.attention(q[None], q[None], q[None])[0]
        return plan.run(q + 0, k, v) + tl.paged_attention(q, k, v, *tables) + dense

    assert torch.equal(torch.compile(layer, backend="eager")(q), layer(q))


NEW = {"k": torch.zeros(3, 2, 64), "v": torch.zeros(3, 2, 64)}
REFUSED = {
    "alibi_slopes": torch.ones(8),
    "tree_mask": torch.ones(3, 1, dtype=torch.bool),
    "k_scale": 2.0,
    "v_scale": torch.ones(2),
    "rotary_cos": torch.ones(600, 8),
    "batch_invariant": True,
    "scale": torch.nan,
    "softcap": -1.0,
    "sink_logits": torch.ones(2),
    "out": torch.zeros(3, 8, 32),
    "lse": torch.zeros(3, 8).half(),
    "v": torch.zeros(2, 2, 64),
    "q": torch.zeros(3, 8, 64, requires_grad=True),
    "k_cache": torch.zeros(BATCH.k_cache.shape).to(torch.float8_e4m3fn),
    "v_cache": BATCH.v_cache,
    "seq_lens": [513, 532, 10_000],
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_named_and_writes_nothing(name):
    batch = to_torch(BATCH)
    with pytest.raises((ValueError, TypeError), match=rf"^{name}\b"):
        tl.paged_attention(**batch._asdict() | NEW | {name: REFUSED[name]})
    np.testing.assert_array_equal(batch.k_cache, BATCH.k_cache)


def test_other_refusals(monkeypatch):
    q, k, v, *tables = to_torch(BATCH)
    plan = tl.plan(q, k, v, *tables)
    with pytest.raises(ValueError, match="q has 2 tokens, but the plan is for 3"):
        plan.run(q[:2], k, v)
    with pytest.raises(ValueError, match="k_cache has shape"):
        plan.run(q, k[:5], v[:5])
    with pytest.raises(ValueError, match="slots has 100000"):
        tl.append(*NEW.values(), k, v, [0, 1, 100_000])
    with pytest.raises(ValueError, match="rotate is not covered"):
        tl.rotate(q, q[0], q[0], [0, 1, 2])
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    with pytest.raises(ValueError, match="capture in a graph"):
        plan.run(q, k, v)


@pytest.mark.parametrize(
    ("kind", "build", "expected"),
    [
        ("cpu", {"hip": "6.4"}, False),
        ("cuda", {}, False),
        ("cuda", {"hip": "6.4"}, True),
        ("cuda", {"__version__": "2.6.0+metax3.0"}, True),
        ("npu", {}, True),
        ("meta", {}, False),
    ],
)
def test_which_devices_take_it_unasked(kind, build, expected, monkeypatch):
    for name, value in ({"hip": None} | build).items():
        monkeypatch.setattr(torch.version, name, value)
    tensor = SimpleNamespace(**{f"is_{name}": kind == name for name in ("cpu", "cuda", "meta")})
    assert natively(needs_fallback, tensor) == expected
