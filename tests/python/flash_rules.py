"""FlashAttention's rules written out in float64, and inputs to try them on."""

import math

import torch

from trunkline.compat import flash_attn as fa2
from trunkline.compat import flash_attn_3 as fa3

FP8 = torch.float8_e4m3fn
HEADS, KV_HEADS, DIM = 4, 2, 32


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


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)
