"""Decoding over a context too large for one device. Each rank holds a share of the pages.

    torchrun --nproc-per-node 2 examples/context_parallel.py

Column j of the block table lies on rank j % ranks, and its entries are pages of that rank's pool.
So a prefix that requests share is shared on every rank too.
"""

import argparse
import os

import torch
import torch.distributed as dist

import trunkline as tl

PAGE, Q_HEADS, KV_HEADS, DIM = 16, 8, 2, 64


def own_lengths(seq_lens):
    """How many of each request's tokens this rank holds, which may be none."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    full_pages, rest = seq_lens // PAGE, seq_lens % PAGE
    # A partial page is the last on its rank too, so the length alone hides its unused slots.
    return (full_pages + ranks - 1 - rank) // ranks * PAGE + rest * (full_pages % ranks == rank)


def own_slots(block_table, requests, positions):
    """Where tokens go in this rank's pool. `append` skips those of other ranks, which get -1."""
    columns = positions // PAGE
    slots = block_table[requests, columns] * PAGE + positions % PAGE
    return slots.where(columns % dist.get_world_size() == dist.get_rank(), -1)


def plan_step(q, k_cache, v_cache, block_table, seq_lens):
    own_columns = block_table[:, dist.get_rank() :: dist.get_world_size()]
    return tl.plan(q, k_cache, v_cache, own_columns, own_lengths(seq_lens))


def attend(plan, q, k_cache, v_cache):
    """One layer, for one query token per request. Every rank passes the same q."""
    # In fp32, so that the result is rounded only once.
    out = q.new_empty((*q.shape[:-1], v_cache.shape[-1]), dtype=torch.float32)
    parts = plan.run(q, k_cache, v_cache, out=out, return_lse=True)
    outs, lses = (part.new_empty((dist.get_world_size(), *part.shape)) for part in parts)
    for everyone, own in zip((outs, lses), parts, strict=True):
        dist.all_gather(list(everyone), own)
    # A rank with none of a request's tokens has given an LSE of -inf, which counts for nothing.
    return tl.merge(outs, lses, out=torch.empty_like(out, dtype=q.dtype))[0]


def deal_pages(shared_pages, width, sharers, requests):
    """A block table whose first `sharers` rows start alike, and the pages that a pool needs."""
    table = torch.empty(requests, width, dtype=torch.int64)
    taken = [0] * dist.get_world_size()
    for column in range(width):
        rank = column % len(taken)
        pages = torch.arange(requests)
        if column < shared_pages:
            pages = (pages - sharers + 1).clamp(min=0)
        table[:, column] = taken[rank] + pages
        taken[rank] += int(pages[-1]) + 1
    return table, max(taken)


def decode(device):
    # Three requests on a document, one that crosses to another rank, and one on rank 0 alone.
    document, sharers, steps = 2048, 3, 4
    seq_lens = torch.tensor([document + 1, document + 15, document + 30, 14, 3])
    requests, width = len(seq_lens), (int(seq_lens.max()) + steps) // PAGE + 1
    block_table, pages = deal_pages(document // PAGE, width, sharers, requests)
    caches = torch.full((2, pages, PAGE, KV_HEADS, DIM), torch.nan, device=device).half()

    # These stand for a model's K and V. Only the check below needs them whole.
    torch.manual_seed(0)
    k, v = kv = torch.randn(2, requests, width * PAGE, KV_HEADS, DIM).half().to(device)
    kv[:, 1:sharers, :document] = kv[:, :1, :document]

    def write(rows, positions):
        slots = own_slots(block_table, rows, positions).to(device)
        tl.append(k[rows, positions], v[rows, positions], *caches, slots)

    for request, length in enumerate(seq_lens):
        write(request, torch.arange(length))
    for _ in range(steps):
        q = torch.randn(requests, Q_HEADS, DIM).half().to(device)
        write(torch.arange(requests), seq_lens)
        seq_lens += 1
        plan = plan_step(q, *caches, block_table, seq_lens)
        out = attend(plan, q, *caches)
        on_one_device = tl.paged_attention(q, k, v, None, seq_lens)
        torch.testing.assert_close(out, on_one_device, rtol=1e-3, atol=1e-3)
    print(f"Rank {dist.get_rank()} agrees with one device. {plan}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--init-method", default="env://", help="as for init_process_group")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(
        "nccl" if options.device == "cuda" else "gloo",
        options.init_method,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    try:
        decode(options.device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
