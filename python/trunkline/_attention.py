"""Attention in one call, which plans and runs, and its gradients."""

from trunkline._arguments import Scale, gather_new
from trunkline._arrays import Array
from trunkline._routing import calls_for
from trunkline._training import autocast, draw_key


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array | None,
    seq_lens: Array | None,
    *,
    q_rope: Array | None = None,
    k_rope_cache: Array | None = None,
    cu_seqlens_q: Array | None = None,
    page_indptr: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_q: Array | None = None,
    left_pad: Array | None = None,
    batch_index: Array | None = None,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    sink_tokens: int = 0,
    attention_chunk: int = 0,
    share: bool = True,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    batch_invariant: bool = False,
    sm_margin: int = 0,
    workspace: Array | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    sink_logits: Array | None = None,
    tree_mask: Array | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    k: Array | None = None,
    v: Array | None = None,
    k_rope: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    rotary_interleaved: bool = False,
    positions: Array | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
) -> Array:
    """Exact attention over a paged cache, reading the pages that requests share only once.

    This plans and runs. To plan once for all layers of a step, use `plan`.

    Args:
        q: [tokens, q_heads, qk_dim]. Or [batch, seq, q_heads, qk_dim], and then [batch, seq] stands
            for [tokens] in every other array.
        k_cache: [pages, page_size, kv_heads, qk_dim], in q's dtype or in float8_e4m3fn. Any strides
            work without a copy, if the last dimension is contiguous.
        v_cache: [pages, page_size, kv_heads, v_dim]. For latent attention (MLA), the view
            `k_cache[..., :v_dim]`; each row is then read once.
        block_table: [batch, max_pages], int32 or int64. Entries that no query sees are ignored.
            None: the caches are dense, and request i has page i.
        seq_lens: [batch], including the query tokens, which are the last of their sequence. For
            dense caches it may be None: all that they hold.
        q_rope: [tokens, q_heads, rope_dim], for MLA whose rotary part lies apart. A score is then
            q.k + q_rope.k_rope, and `v_cache` must be `k_cache` itself.
        k_rope_cache: [pages, page_size, kv_heads, rope_dim]. Give it with `q_rope`.

    The batch:
        cu_seqlens_q: [batch + 1], where each request's tokens start in q. None: one token each.
        page_indptr: [batch + 1]. With it, `block_table` is a vector, and request i's pages are
            its entries from page_indptr[i] up to page_indptr[i + 1] (CSR).
        cu_seqlens_k: [batch + 1], where each request's tokens start in caches that are packed as
            [total, kv_heads, dim]. There is then no table.
        seqused_q: [batch], how many of a request's query tokens are real. The rest see no key.
        left_pad: [batch], how many of the `seq_lens` tokens come before the sequence's first.
        batch_index: [batch], each request's row of the table, or of dense caches.

    The mask:
        causal: Whether a query is kept from seeing later tokens.
        window: A query at position p sees keys p - left to p + right. -1 is no bound.
        sink_tokens: The first keys, which stay visible behind a window or a chunk.
        attention_chunk: If not 0, a query sees only its own chunk of this many tokens.

    The plan:
        share: False reads every request's pages separately.
        num_splits: Cuts every KV range into this many parts. 0 leaves it to the planner.
        pack_gqa: Whether the query heads of a KV head share its tiles. None: the planner's choice.
        batch_invariant: A query's bits then depend on nothing but its own q and the K and V that
            it sees: not on the rest of the batch, nor on threads or SMs.
        sm_margin: SMs to leave to other kernels. The CPU ignores it.
        workspace: Scratch memory on q's device: a contiguous array of any dtype, of
            `workspace_bytes` or more. None: trunkline's own.

    Scores, which are scaled, then capped, then biased, then masked:
        scale: Multiplies the scores. None: 1 / sqrt(qk_dim + rope_dim).
        softcap: If not 0, a score s becomes softcap * tanh(s / softcap).
        alibi_slopes: float32 that broadcasts to [batch, q_heads]. A score loses the slope times
            the distance from its query to its key.
        sink_logits: [q_heads], one more score for each query. It counts in the LSE, and has no
            value.
        tree_mask: bool [tokens, most queries of a request], which of its request's query tokens
            each may see. It only hides keys, so `causal` and the window still hold.
        q_scale, k_scale, v_scale: What the stored values are multiplied by to give the true ones:
            a number, or a float32 array that broadcasts to [batch, kv_heads]. None is 1.

    To append in the same call:
        k, v: [tokens, kv_heads, dim], the query tokens' own K and V. They are first written into
            the caches, divided by `k_scale` and `v_scale`. `seq_lens` already counts them.
        k_rope: [tokens, kv_heads, rope_dim], if there is a `k_rope_cache`.
        rotary_cos, rotary_sin, rotary_interleaved: As in `rotate`. They turn k before it is
            stored, and q before it is used. The arrays q and k are not changed.
        positions: [tokens], rows of the rotary tables. None: each token's place in its sequence.

    The results:
        out: Where to write the result, in its usual dtype or in float32. It may be q itself.
        lse: Where to write the log-sum-exp, with any strides. It is then returned too.
        return_lse: Also return the log-sum-exp: float32 [tokens, q_heads], in natural log.

    Returns:
        out [tokens, q_heads, v_dim], or (out, lse), as q's kind of array. It has q's dtype, or
        bfloat16 for an FP8 q. A query that sees no key gives zeros and -inf.

    Raises:
        ValueError, TypeError: For a bad argument. Nothing has been written. A bad length, page id,
            offset or position that lies on a GPU cannot raise: its rows come out NaN.
    """
    layer = q, k_cache, v_cache, q_rope, k_rope_cache
    new = gather_new(k, v, k_rope, (rotary_cos, rotary_sin, rotary_interleaved, positions))
    starts = cu_seqlens_q, page_indptr, cu_seqlens_k
    tables = block_table, seq_lens, *starts, seqused_q, left_pad, batch_index
    mask = causal, window, sink_tokens, attention_chunk
    choices = *mask, share, num_splits, pack_gqa, batch_invariant, sm_margin
    scoring = scale, softcap, alibi_slopes, sink_logits, tree_mask, q_scale, k_scale, v_scale
    results = out, lse, return_lse
    return calls_for(q).paged_attention(layer, new, tables, choices, workspace, scoring, results)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    q_rope: Array | None = None,
    k_rope: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    left_pad: Array | None = None,
    batch_index: Array | None = None,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    sink_tokens: int = 0,
    attention_chunk: int = 0,
    share: bool = True,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    batch_invariant: bool = False,
    sm_margin: int = 0,
    workspace: Array | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    sink_logits: Array | None = None,
    tree_mask: Array | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    dropout: float = 0.0,
    dropout_key: tuple[int, int] | Array | None = None,
    deterministic: bool = False,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
) -> Array:
    """Exact attention over dense or packed K and V. It is not causal unless asked to be.

    Masks align the last query of a sequence with its last key. Options that are not listed here,
    the result and the errors are as in `paged_attention`.

    PyTorch's autograd differentiates the output and the LSE in q, k, v and `sink_logits`. Under
    autocast, q, k and v are first converted to its dtype, unless `out` is given or k is over 256
    wide.

    Args:
        q: [batch, seq_q, q_heads, qk_dim]; with `cu_seqlens_q`, [total_q, q_heads, qk_dim].
        k: [batch, seq_k, kv_heads, qk_dim]; with `cu_seqlens_k`, [total_k, kv_heads, qk_dim].
        v: Like k, with v_dim.
        q_rope, k_rope: The rotary parts of q and k, for MLA. `v` must then be `k` itself.
        cu_seqlens_q, cu_seqlens_k: [batch + 1], where each sequence starts in a packed array.
        seqused_q, seqused_k: [batch], how many of a sequence's tokens are real.
        left_pad: [batch], how many of a sequence's keys come before its first.
        batch_index: [batch], each sequence's row of k and v, which may then have any number.
        dropout: The probability with which each weight is dropped after the softmax.
        dropout_key: (seed, offset), or an int64 array of them on q's device. The same key drops the
            same weights. None: drawn from PyTorch's generator for q's device.
        deterministic: Whether the gradients have the same bits on every run, as the results do.
            `torch.use_deterministic_algorithms` turns it on too.
    """
    layer = autocast((q, k, v, q_rope, k_rope), out)
    tables = None, seqused_k, cu_seqlens_q, None, cu_seqlens_k, seqused_q, left_pad, batch_index
    mask = causal, window, sink_tokens, attention_chunk
    choices = *mask, share, num_splits, pack_gqa, batch_invariant, sm_margin
    scoring = scale, softcap, alibi_slopes, sink_logits, tree_mask, q_scale, k_scale, v_scale
    results = out, lse, return_lse
    dropping = None
    if dropout != 0:
        dropping = dropout, draw_key(q) if dropout_key is None else dropout_key
    calls = calls_for(q, (q, k, v, sink_logits, scale, softcap))
    return calls.attention(
        layer, tables, choices, workspace, scoring, results, dropping, deterministic
    )


def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array | None = None,
    *,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    left_pad: Array | None = None,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    sink_tokens: int = 0,
    attention_chunk: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    sink_logits: Array | None = None,
    dropout: float = 0.0,
    dropout_key: tuple[int, int] | Array | None = None,
    deterministic: bool = False,
) -> tuple[Array, ...]:
    """The gradients of `attention`, for callers without autograd.

    Args:
        q, k, v, and the options: Those of the forward call, with head dims up to 256.
        out, lse: What that call returned.
        d_out, d_lse: The gradients of the loss with respect to them. A `d_lse` of None is zero.

    Returns:
        (d_q, d_k, d_v), and then d_sink_logits if `sink_logits` is given. Tokens that belong to no
        sequence get zeros.
    """
    if dropout != 0 and dropout_key is None:
        raise ValueError(f"dropout is {dropout}, but dropout_key is None. Pass the forward call's.")
    layer, upstream = (q, k, v, None, None), (out, lse, d_out, d_lse)
    tables = None, seqused_k, cu_seqlens_q, None, cu_seqlens_k, seqused_q, left_pad, None
    choices = causal, window, sink_tokens, attention_chunk, False, 0, None, False, 0
    scoring = scale, softcap, alibi_slopes, sink_logits, None, None, None, None
    dropping = None if dropout == 0 else (dropout, dropout_key)
    calls = calls_for(q)
    return tuple(
        calls.attention_backward(layer, upstream, tables, choices, scoring, dropping, deterministic)
    )
