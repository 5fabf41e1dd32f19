"""PyTorch's side of the race."""

import math

import pytest
import torch

from shapes import FORESTS, HEADS
from trunkline.bench import (
    decode_peers,
    devices,
    race,
    torch_gpu,
    torch_kernels,
)
from trunkline.bench.decode import Decode
from trunkline.bench.forest import Forest
from trunkline.bench.values import TOLERANCES
from trunkline.bench.workloads import Heads, requests_of


def varlen_on_the_cpu(q, k, v, q_starts, k_starts, max_q, max_k):
    """Stands in for the GPU's op, whose LSE is [heads, rows]."""
    assert (max_q, max_k) == (q_starts.diff().max(), k_starts.diff().max())
    outs, lses = [], []
    for i in range(len(q_starts) - 1):
        rows, keys = slice(*q_starts[i : i + 2]), slice(*k_starts[i : i + 2])
        scores = torch.einsum("rhd,thd->hrt", q[rows].float(), k[keys].float())
        scores /= math.sqrt(q.shape[-1])
        outs.append(torch.einsum("hrt,thd->rhd", scores.softmax(2), v[keys].float()))
        lses.append(scores.logsumexp(2))
    return torch.cat(outs).to(q.dtype), torch.cat(lses, 1)


def varlen_with_lse_by_row(*arguments):
    out, lse = varlen_on_the_cpu(*arguments)
    return out, lse.T.contiguous()[..., None]


def unavailable(*arguments):
    raise RuntimeError("no such kernel")


KERNELS = {
    "dense": torch_kernels.CPU_KERNELS,
    "varlen_after_a_failure": [
        torch_kernels.Dense("absent", unavailable),
        torch_kernels.Varlen("varlen", varlen_on_the_cpu),
    ],
    "varlen_with_lse_by_row": [torch_kernels.Varlen("varlen", varlen_with_lse_by_row)],
}


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("peer", race.PEERS)
@pytest.mark.parametrize("name", FORESTS)
def test_peers_are_right(name, peer, kernels, monkeypatch):
    monkeypatch.setattr(torch_kernels, "CPU_KERNELS", KERNELS[kernels])
    case = Decode(Forest(requests_of(FORESTS[name])), HEADS, "bfloat16")
    contestant = decode_peers.enter_peer(peer, case, devices.Cpu())
    for out in contestant.sweep()[1]:
        assert case.error(contestant.fetch(out)) <= TOLERANCES[contestant.dtype]


def assert_latent_peers_are_right(kernels, device, monkeypatch):
    monkeypatch.setattr(torch_kernels, "kernels_for", lambda *_: kernels)
    heads = Heads(6, 1, 576, 512, latent=True)
    case = Decode(Forest(requests_of(FORESTS["gaps_in_levels"])), heads, "bfloat16", device.arrays)
    for peer in race.PEERS:
        contestant = decode_peers.enter_peer(peer, case, device)
        assert contestant.kernel == kernels[0].name
        for out in contestant.sweep()[1]:
            assert case.error(contestant.fetch(out)) <= TOLERANCES[contestant.dtype]


def varlen_with_padded_lse(q, k, v, q_starts, *lengths):
    out, lse = varlen_on_the_cpu(q, k, v, q_starts, *lengths)
    by_node = lse.T.split(q_starts.diff().tolist())
    return out, torch.nn.utils.rnn.pad_sequence(by_node, True, math.nan).mT


@pytest.mark.parametrize(
    "kernel",
    [
        *torch_kernels.CPU_LATENT_KERNELS,
        torch_kernels.PaddedVarlen("padded", varlen_with_padded_lse),
    ],
    ids=lambda kernel: kernel.name,
)
def test_latent_peers_are_right(kernel, monkeypatch):
    assert_latent_peers_are_right([kernel], devices.Cpu(), monkeypatch)


@pytest.mark.parametrize("name", ["matmul", "efficient", "efficient varlen"])
def test_latent_peers_are_right_on_a_gpu(name, cuda, monkeypatch):
    kernels = [kernel for kernel in torch_kernels.GPU_LATENT_KERNELS if kernel.name == name]
    assert_latent_peers_are_right(kernels, torch_gpu.TorchGpu(0), monkeypatch)


@pytest.mark.parametrize("latent", [False, True])
def test_unequal_dims_get_a_peer_and_alias_only_if_latent(latent, bench):
    plain = {"name": "a", "q_heads": 4, "kv_heads": 2, "qk_dim": 192, "v_dim": 128}
    plain["forest"] = [[[1, 32], [2, 16]]]
    status, text, record = bench([plain | {"latent": True} if latent else plain])
    (result,) = record["results"]
    assert status == 0
    assert result["distinct_kv_bytes"] == 64 * 2 * (192 if latent else 192 + 128) * 2
    assert result["timings"]["per request"]["correct"]
    assert result["least_bytes"] == result["distinct_kv_bytes"] + 2 * 4 * (192 + 128) * 2
    assert ("torch per request is scaled_dot_product_attention" in text) == (not latent)
    assert list(result["left_out"]) == ([] if latent else ["cascade"])
