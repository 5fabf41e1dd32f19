"""Training on several completions of one prompt, without a copy of the prompt for each.

    python examples/train_on_completions.py

The model runs on one row of tokens: the prompt, then each completion. Every completion's positions
start at the prompt's length. Only attention has to know about that layout.
"""

import argparse
import statistics
import time
from itertools import pairwise

import torch

import trunkline as tl


def attend(q, k, v, prompt, starts):
    """Causal attention in which each completion sees the prompt and itself.

    q, k and v are [tokens, heads, dim], and the first `prompt` tokens are the prompt. `starts` is
    [0, prompt, the end of each completion].
    """
    packed = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    own, own_lse = tl.attention(q, k, v, **packed, causal=True, return_lse=True)
    # All the completions' queries go through the prompt's keys together.
    seen, seen_lse = tl.attention(
        q[None, prompt:], k[None, :prompt], v[None, :prompt], return_lse=True
    )
    merged, _ = tl.merge([seen[0], own[prompt:]], [seen_lse[0], own_lse[prompt:]])
    return torch.cat([own[:prompt], merged])


def copy_prompt(starts):
    """The usual layout: which of our tokens each of its tokens is, and its sequences' starts."""
    rows = [[*range(starts[1]), *range(first, end)] for first, end in pairwise(starts[1:])]
    tokens = torch.tensor([token for row in rows for token in row])
    return tokens, torch.tensor([0, *map(len, rows)]).cumsum(0)


def attend_to_copies(q, k, v, starts):
    return tl.attention(q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts, causal=True)


def timed_gradients(function, inputs, d_out, *layout):
    wait = torch.cuda.synchronize if d_out.is_cuda else lambda: None
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    wait()
    start = time.perf_counter()
    gradients = torch.autograd.grad(function(*inputs, *layout), inputs, d_out)
    wait()
    return time.perf_counter() - start, gradients


def compare(prompt, lengths, heads, device, rounds):
    """Times both layouts, forward and backward, and checks that their gradients agree."""
    torch.manual_seed(0)
    starts = torch.tensor([0, prompt, *lengths]).cumsum(0)
    tokens, copies_start = (array.to(device) for array in copy_prompt(starts.tolist()))
    q_heads, kv_heads, dim = heads
    *inputs, d_out = (
        torch.randn(int(starts[-1]), count, dim, device=device).bfloat16()
        for count in (q_heads, kv_heads, kv_heads, q_heads)
    )
    # What the loss asks of a prompt token is divided among its copies.
    copies, d_copies = (
        [x[tokens] for x in inputs],
        (d_out / tokens.bincount()[:, None, None])[tokens],
    )
    starts, shared_times, copied_times = starts.to(device), [], []
    timed_gradients(attend, inputs, d_out, prompt, starts)  # a first call also loads code
    for _ in range(rounds):
        seconds, shared = timed_gradients(attend, inputs, d_out, prompt, starts)
        shared_times.append(seconds)
        seconds, copied = timed_gradients(attend_to_copies, copies, d_copies, copies_start)
        copied_times.append(seconds)

    for name, ours, of_copies in zip("qkv", shared, copied, strict=True):
        summed = torch.zeros(ours.shape, device=device).index_add_(0, tokens, of_copies.float())
        difference = (ours - summed).norm() / summed.norm()
        assert difference < torch.finfo(ours.dtype).eps
        print(f"d_{name} differs from that of the copies by {difference:.1e}")
    once, each = statistics.median(shared_times), statistics.median(copied_times)
    print(f"One prompt: {once * 1e3:.1f} ms. Copies: {each * 1e3:.1f} ms. {each / once:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompt", type=int, default=4096, help="its tokens")
    parser.add_argument("--completions", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=256, help="of each completion")
    parser.add_argument("--heads", type=int, nargs=3, default=(4, 1, 128), help="q, KV and dim")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    lengths = [options.tokens] * options.completions
    compare(options.prompt, lengths, options.heads, options.device, options.rounds)


if __name__ == "__main__":
    main()
