"""Forests, and the fp64 answers that outputs are held to."""

import math

import numpy as np
import pytest
import torch

import trunkline as tl
from shapes import FORESTS, HEADS, PREFILL, assert_features_run, time_training
from trunkline.bench import devices, prefill, race, training, workloads
from trunkline.bench.decode import Decode
from trunkline.bench.forest import Forest, Node
from trunkline.bench.tensors import TorchArrays
from trunkline.bench.values import TOLERANCES
from trunkline.bench.workloads import Features, Heads, requests_of


def test_levels_expand_by_the_documented_formula():
    forest = Forest(requests_of([[[1, 32], [3, 10, 19]]]))
    assert forest.nodes == [
        Node(0, 3, 32, 0),
        Node(0, 1, 10, 1),
        Node(1, 2, 19, 1),
        Node(2, 3, 18, 1),
    ]
    assert (forest.distinct_tokens, forest.total_tokens) == (79, 143)


def test_only_whole_pages_are_shared():
    paging = Forest(requests_of([[[1, 40], [2, 3]]])).shuffled_paging()
    first, second = paging.block_table
    assert list(paging.seq_lens) == [43, 43]
    assert list(first == second) == [True, True, False]


def test_packaged_workloads_have_the_sizes_that_they_describe():
    forests = {w.name: Forest(w.requests) for w in workloads.load(workloads.PACKAGED)}
    assert forests["mixed"].requests == 96
    assert forests["cpu-tree"].distinct_tokens == 1024 + 4 * 1024 + 16 * 256 + 32 * 64
    assert [len(level) for level in forests["cpu-tree"].levels()] == [1, 4, 16, 32]


@pytest.mark.parametrize("page_size", [1, 16, 48])
@pytest.mark.parametrize("name", FORESTS)
def test_reference_is_attention_over_the_block_table(name, page_size):
    case = Decode(Forest(requests_of(FORESTS[name]), page_size), HEADS, "bfloat16")
    for request, pages in enumerate(case.paging.block_table):
        length = case.paging.seq_lens[request]
        k, v = (x[pages].reshape(-1, 2, 32)[:length].repeat(3, 1) for x in (case.k, case.v))
        scores = np.einsum("hd,thd->ht", case.q[request].astype(float), k.astype(float))
        p = torch.from_numpy(scores / math.sqrt(32)).softmax(1).numpy()
        expected = np.einsum("ht,thd->hd", p, v.astype(float))
        np.testing.assert_allclose(case.reference[request], expected, atol=1e-12)


@pytest.mark.parametrize("heads", [HEADS, Heads(4, 1, 48, 32, latent=True)], ids=str)
def test_pytorch_holds_the_same_case_as_numpy(heads, device):
    forest = Forest(requests_of(FORESTS["tree"]))
    case = Decode(forest, heads, "bfloat16", TorchArrays(device))
    expected = Decode(forest, heads, "bfloat16").reference
    np.testing.assert_allclose(case.reference.cpu(), expected, atol=1e-12)
    out = case.reference.clone()
    out[3] *= 1.5
    assert case.error(out) == pytest.approx(0.5)
    out[5, 0, 0] = math.nan
    assert case.error(out) == math.inf


def test_a_window_hides_tokens_from_the_floor_and_from_the_reference():
    forest = Forest(requests_of([[[1, 64], [2, 10, 30]]]))
    assert forest.seen_tokens(40) == 30 + 10 + 12
    case = Decode(forest, HEADS, "float32", features=Features(window=40))
    out = tl.paged_attention(case.q, case.k, case.v, *case.batch, window=(39, 0))
    assert case.error(out) <= TOLERANCES["float32"]


def test_prefill_windows_and_fp8_count_only_what_is_seen(bench, device):
    assert_features_run(bench, "--device", device)


def test_prefill_notices_a_wrong_token_and_any_nan():
    workload = workloads.Workload("a", "b", HEADS, requests_of(PREFILL), None, Features(True))
    case = prefill.Prefill(workload, "float32", devices.Cpu.arrays)
    out = tl.attention(*case.layer, causal=True)
    out[1, -1] *= 1.5
    assert case.error(out) == pytest.approx(0.5, rel=1e-4)
    out[0, 1, 0, 0] = math.nan
    assert case.error(out) == math.inf


def test_training_is_timed_against_pytorch(bench, device):
    assert time_training(bench, "--device", device) >= {race.OURS, race.PER_REQUEST}


@pytest.mark.parametrize("index", range(3), ids=["d_q", "d_k", "d_v"])
def test_training_notices_a_wrong_block_and_any_nan(index):
    features = Features(prefill=True, backward=True)
    workload = workloads.Workload("a", "b", HEADS, requests_of([[[2, 270]]]), None, features)
    case = training.Training(workload, "float32", devices.Cpu.arrays)
    state = tl.attention(*case.layer, causal=True, return_lse=True)
    gradients = tl.attention_backward(*case.layer, *state, case.d_out, causal=True)
    assert case.error(gradients) <= TOLERANCES["float32"]
    gradients[index][1, 256:] *= 1.5
    assert case.error(gradients) == pytest.approx(0.5, rel=1e-4)
    gradients[index][0, 1, -1, 0] = math.nan
    assert case.error(gradients) == math.inf
