"""Attention with every feature, for one sequence, as the formula in fp64 PyTorch."""

import torch


def attend(
    q,
    k,
    v,
    *,
    causal=False,
    window=(-1, -1),
    sink_tokens=0,
    attention_chunk=0,
    scale=None,
    softcap=0.0,
    alibi_slopes=None,
    sink_logits=None,
    tree_mask=None,
    q_scale=1.0,
    k_scale=1.0,
    v_scale=1.0,
):
    """The output and the LSE, for arrays of [tokens, heads, dim] and scales of [kv_heads]."""
    queries, keys, group = len(q), len(k), q.shape[1] // k.shape[1]

    def true(values, factors, copies):
        factors = fp64(factors).expand(k.shape[1]).repeat_interleave(group)
        return fp64(values).repeat_interleave(copies, 1) * factors[:, None]

    q, k, v = true(q, q_scale, 1), true(k, k_scale, group), true(v, v_scale, group)
    query, key = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores -= fp64(alibi_slopes)[:, None, None] * (query - key).abs()

    left, right = (bound if bound >= 0 else keys + queries for bound in window)
    first, last = query - left, query + (0 if causal else right)
    if attention_chunk:
        start = query // attention_chunk * attention_chunk
        first, last = first.maximum(start), last.minimum(start + attention_chunk - 1)
    visible = ((key >= first) | (key < sink_tokens)) & (key <= last)
    if tree_mask is not None:
        visible[:, keys - queries :] &= tree_mask[:, :queries].cpu()

    scores = scores.masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(-1)
    if sink_logits is not None:
        lse = lse.logaddexp(fp64(sink_logits)[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp().nan_to_num(), v), lse.T


def rotate(x, cos, sin, positions, interleaved=False):
    x, pairs = fp64(x).clone(), torch.arange(cos.shape[1])
    a, b = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    cos, sin = (fp64(table[positions])[..., None, :] for table in (cos, sin))
    x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return x


def fp64(values):
    return torch.as_tensor(values).cpu().double()


def assert_near(results, expected, dtype=torch.float16):
    """For tests of plumbing, whose mistakes are gross. `dtype` is that of the rounded values."""
    if not isinstance(results, tuple):
        results, expected = (results,), (expected,)
    for result, wanted in zip(results, expected, strict=True):
        largest = wanted.nan_to_num(neginf=0).abs().max().item()
        tolerance = 2 * torch.finfo(dtype).eps * largest
        torch.testing.assert_close(fp64(result), wanted, rtol=0, atol=tolerance)


def draw(*shape, seed=0, device="cpu", dtype=torch.float16):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).to(device)


def rotary_tables(positions=64, pairs=16, device="cpu"):
    angles = 3 * draw(positions, pairs, device=device, dtype=torch.float32)
    return {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
