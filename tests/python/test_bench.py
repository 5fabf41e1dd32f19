import json
import math
import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trunkline as tl
from trunkline.bench import (
    command,
    devices,
    peers,
    planning,
    prefill,
    race,
    torch_gpu,
    torch_kernels,
    training,
    workloads,
)
from trunkline.bench.case import DTYPES, TOLERANCES, Case
from trunkline.bench.forest import Forest, Node
from trunkline.bench.workloads import Features, Heads, requests_of
from trunkline.cli import main

HEADS = Heads(q_heads=6, kv_heads=2, qk_dim=32, v_dim=32)
FORESTS = {
    "unshared": [[[3, 5, 70]]],
    "tree": [[[1, 512], [2, 256], [4, 16]]],
    "forks_inside_pages": [[[2, 7], [2, 30, 45], [3, 1, 20]]],
    "gaps_in_levels": [[[1, 64], [2, 32], [2, 9]], [[2, 50]], [[1, 48], [3, 1, 40]]],
}


def shape(name, forest, **changes):
    return {"name": name, **vars(HEADS), "forest": forest, **changes}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(devices, "ROTATION_BYTES", 100_000)
    monkeypatch.setattr(race, "WARM_UP_SECONDS", 0)


@pytest.fixture
def bench(tmp_path, capsys):
    """Runs the command on some shapes, and returns its status, its text and its JSON."""

    def run(shapes, *options):
        source, target = tmp_path / "shapes.json", tmp_path / "results.json"
        source.write_text(shapes if isinstance(shapes, str) else json.dumps(shapes))
        files = ["--workloads", str(source), "--json", str(target)]
        status = main(["bench", "--device", "cpu", "--rounds", "1", *files, *map(str, options)])
        out, err = capsys.readouterr()
        return status, out + err, json.loads(target.read_text()) if target.exists() else None

    return run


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
    case = Case(Forest(requests_of(FORESTS[name]), page_size), HEADS, "bfloat16")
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
    case = Case(forest, heads, "bfloat16", torch_gpu.TorchArrays(device))
    expected = Case(forest, heads, "bfloat16").reference
    np.testing.assert_allclose(case.reference.cpu(), expected, atol=1e-12)
    out = case.reference.clone()
    out[3] *= 1.5
    assert case.error(out) == pytest.approx(0.5)
    out[5, 0, 0] = math.nan
    assert case.error(out) == math.inf


def test_race_interleaves_and_checks_every_output():
    case = Case(Forest(requests_of(FORESTS["tree"])), HEADS, "float32")
    spoiled = case.reference.copy()
    spoiled[5, 0, 0] = np.nan
    turns = []

    def sweep(name):
        turns.append(name)
        middle = spoiled if name == "b" and len(turns) == 12 else case.reference
        return len(turns) ** 2, [case.reference, middle, case.reference]

    entries = {n: race.Contestant(partial(sweep, n), np.asarray, "float32", "") for n in "ab"}
    timings = race.race(case, entries, rounds=3)
    assert "".join(turns) == "aabb" + "bbaa" + "aabb"
    assert (timings["a"].seconds, timings["a"].correct) == (64, True)
    assert not timings["b"].correct


def test_no_contestant_pays_for_what_ran_before_it():
    case = Case(Forest(requests_of(FORESTS["tree"])), HEADS, "float32")
    ran = ["nothing"]

    def sweep(name):
        ran.append(name)
        return 2 if ran[-2] in ("limits", "peer") else 1, [case.reference]

    names = (race.OURS, race.UNSHARED, "peer")
    entries = {n: race.Contestant(partial(sweep, n), np.asarray, "float32", "") for n in names}
    timings = race.race(case, entries, rounds=7, after_round=lambda: ran.append("limits"))
    assert timings[race.OURS].seconds == timings[race.UNSHARED].seconds == 1


def test_every_contestant_rotates_through_enough_kv(monkeypatch):
    monkeypatch.setattr(devices, "ROTATION_BYTES", 4_000_000)
    case, cpu = Case(Forest(requests_of(FORESTS["tree"])), HEADS, "float32"), devices.Cpu()
    contestants = race.enter_trunkline(case, cpu)[1]
    contestants[race.CASCADE] = peers.enter_peer(race.CASCADE, case, cpu)
    for contestant in contestants.values():
        assert len(contestant.sweep()[1]) * case.distinct_kv_bytes >= 4_000_000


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
    case = Case(Forest(requests_of(FORESTS[name])), HEADS, "bfloat16")
    contestant = peers.enter_peer(peer, case, devices.Cpu())
    for out in contestant.sweep()[1]:
        assert case.error(contestant.fetch(out)) <= TOLERANCES[contestant.dtype]


def assert_latent_peers_are_right(kernels, device, monkeypatch):
    monkeypatch.setattr(torch_kernels, "kernels_for", lambda *_: kernels)
    heads = Heads(6, 1, 576, 512, latent=True)
    case = Case(Forest(requests_of(FORESTS["gaps_in_levels"])), heads, "bfloat16", device.arrays)
    for peer in race.PEERS:
        contestant = peers.enter_peer(peer, case, device)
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


@pytest.mark.parametrize("dtype", DTYPES)
def test_report_adds_up(dtype, bench):
    shapes = [shape(name, FORESTS[name]) for name in ("unshared", "tree")]
    status, text, record = bench(shapes, "--dtype", dtype)
    unshared, tree = record["results"]
    assert status == 0
    assert "geometric mean, custom" in text
    assert "cascade" not in unshared["timings"]

    element = 4 if dtype == "float32" else 2
    moved = (1152 * 2 * 64 + 8 * 6 * 64) * element
    flops, limits = 2 * 6 * 64 * 8 * 784, tree["limits"]
    floor = max(moved / limits["bytes_per_second"], flops / limits["flops_per_second"])
    seconds = {name: timing["seconds"] for name, timing in tree["timings"].items()}
    ours = seconds["trunkline"]
    assert tree["ratios"] == pytest.approx(
        {
            "to_floor": ours / floor,
            "over_unshared": seconds["share=False"] / ours,
            "over_best_peer": min(seconds["cascade"], seconds["per request"]) / ours,
            "over_per_request": seconds["per request"] / ours,
        }
    )
    mean = math.sqrt(tree["ratios"]["to_floor"] * unshared["ratios"]["to_floor"])
    assert record["geometric_means"]["custom"]["to_floor"] == pytest.approx(mean)
    both = {key: [tree["ratios"][key], unshared["ratios"][key]] for key in tree["ratios"]}
    assert "worst, custom" in text
    assert record["worst_ratios"]["custom"]["to_floor"] == max(both["to_floor"])
    assert record["worst_ratios"]["custom"]["over_best_peer"] == min(both["over_best_peer"])


def test_a_window_hides_tokens_from_the_floor_and_from_the_reference():
    forest = Forest(requests_of([[[1, 64], [2, 10, 30]]]))
    assert forest.seen_tokens(40) == 30 + 10 + 12
    case = Case(forest, HEADS, "float32", features=Features(window=40))
    out = tl.paged_attention(case.q, case.k, case.v, *case.batch, window=(39, 0))
    assert case.error(out) <= TOLERANCES["float32"]


PREFILL = [[[2, 70]]]
SCORING = {"softcap": 2, "alibi": True, "sinks": True}
# The shapes, and for each the keys that its queries see, its KV bytes, and whether it has a peer.
FEATURES = {
    "decode_window": (FORESTS["tree"], {"window": 300}, 8 * 300, 668 * 256, False),
    "decode_fp8": (FORESTS["tree"], {"fp8": True}, 8 * 784, 1152 * 128, True),
    "queries": (FORESTS["tree"], {"queries": 3}, 8 * 3 * 783, 1152 * 256, False),
    "queries_window": (FORESTS["tree"], {"queries": 20, "window": 300}, 48_000, 687 * 256, False),
    "decode_scoring": (FORESTS["tree"], SCORING, 8 * 784, 1152 * 256, False),
    "scoring": (PREFILL, {"prefill": True, **SCORING}, 70 * 71, 140 * 256, False),
    "causal": (PREFILL, {"prefill": True}, 70 * 71, 140 * 256, True),
    "full": (PREFILL, {"prefill": True, "causal": False}, 140 * 70, 140 * 256, True),
    "window": (PREFILL, {"prefill": True, "window": 9}, 2 * (45 + 61 * 9), 140 * 256, False),
    "fp8": (PREFILL, {"prefill": True, "fp8": True}, 70 * 71, 140 * 128, False),
}


def assert_features_run(bench, *options):
    shapes = [shape(name, forest, **keys) for name, (forest, keys, *_) in FEATURES.items()]
    status, text, record = bench(shapes, *options)
    assert status == 0
    assert "Every timed output matches" in text
    for result, (*_, keys, size, has_peer) in zip(
        record["results"], FEATURES.values(), strict=True
    ):
        assert (result["flops"], result["distinct_kv_bytes"]) == (2 * 6 * 64 * keys, size)
        assert ("over_best_peer" in result["ratios"]) == has_peer
    return record["results"]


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


def time_training(bench, *options):
    """Returns the contestants of the shapes that have a peer."""
    common = {"prefill": True, "backward": True}
    shapes = [
        shape("both", PREFILL, **common),
        shape("backward", PREFILL, **common, forward=False, causal=False),
        shape("window", [[[1, 300]]], **common, **SCORING, window=9),
    ]
    status, text, record = bench(shapes, *options)
    assert status == 0
    assert "Every timed output matches" in text
    both, backward, _ = record["results"]
    assert (both["flops"], backward["flops"]) == (7 * 384 * 70 * 71, 5 * 384 * 140 * 70)
    assert set(both["timings"]) == set(backward["timings"])
    return set(both["timings"])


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


def test_the_option_overrides_a_workloads_page_size(bench):
    shapes = [shape("a", FORESTS["tree"], page_size=48), shape("b", FORESTS["tree"])]
    for options, expected in [((), [48, 16]), (("--page-size", 1), [1, 1])]:
        status, _, record = bench(shapes, "--no-peers", *options)
        assert (status, [result["page_size"] for result in record["results"]]) == (0, expected)


def test_batch_invariance_reaches_both_plans(bench, monkeypatch):
    plan, asked = tl.plan, []

    def recording(*arguments, **options):
        asked.append(options["batch_invariant"])
        return plan(*arguments, **options)

    monkeypatch.setattr(tl, "plan", recording)
    status, text, record = bench([shape("a", FORESTS["tree"])], "--no-peers", "--batch-invariant")
    assert (status, asked, record["batch_invariant"]) == (0, [True, True], True)
    assert "batch-invariant" in text


def test_a_run_that_is_cut_short_keeps_what_it_measured(bench, monkeypatch):
    measure = command.measure

    def interrupted(workload, *arguments):
        if workload.name == "b":
            raise KeyboardInterrupt
        return measure(workload, *arguments)

    monkeypatch.setattr(command, "measure", interrupted)
    status, _, record = bench([shape(name, FORESTS["tree"]) for name in "abc"], "--no-peers")
    assert (status, record["pending"]) == (130, ["b", "c"])
    assert [result["name"] for result in record["results"]] == ["a"]


def test_wrong_output_fails_the_run_and_gets_no_ratio(bench, monkeypatch):
    monkeypatch.setattr(tl.Plan, "run", lambda *args, out: out)
    status, text, record = bench([shape("tree", FORESTS["tree"])], "--no-peers")
    assert (status, record["results"][0]["ratios"]) == (1, {})
    assert record["results"][0]["timings"]["trunkline"]["error"] is None
    assert "tree: trunkline is WRONG" in text


def test_what_cannot_run_is_skipped_with_the_reason(bench, monkeypatch):
    monkeypatch.setattr(peers, "SHARE_OF_MEMORY", 0)
    small = FORESTS["unshared"]
    shapes = [shape("odd", small, q_heads=7), shape("huge", [[[1, 10**13]]]), shape("fine", small)]
    status, text, record = bench(shapes)
    assert status == 0
    assert "7" in record["skipped"]["odd"]
    assert "GB" in record["skipped"]["huge"]
    assert "fine: torch per request is left out" in text
    assert bench(shapes, "odd")[0] == 1


def test_queries_and_outputs_count_towards_memory(bench):
    wide = shape("wide", [[[1, 16]]], q_heads=2 * 10**9, kv_heads=1, qk_dim=8, v_dim=8)
    status, _, record = bench([wide])
    assert status == 1
    assert "GB" in record["skipped"]["wide"]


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
    assert list(result["peers_left_out"]) == ([] if latent else ["cascade"])


def test_the_library_takes_every_shape_of_the_other_suite():
    others = workloads.select(workloads.load(workloads.PACKAGED), [], ["gpu-other"])
    assert {w.page_tokens for w in others} == {None, 1, 8, 48, 256}
    for workload in others:
        race.require_supported(workload.heads, "bfloat16", devices.Cpu())


def test_packaged_mla_workloads_are_latent():
    assert all(w.heads.latent == ("mla" in w.name) for w in workloads.load(workloads.PACKAGED))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("name", ["full.json", "full.png", "full.svg", "full.pdf"])
def test_a_failed_write_is_explained_and_spares_the_other_outputs(name, bench, tmp_path):
    full, chart = tmp_path / name, tmp_path / "chart.svg"
    full.symlink_to("/dev/full")
    outputs = ["--json", full, "--plot", chart] if name == "full.json" else ["--plot", full]
    status, text, record = bench([shape("a", FORESTS["unshared"])], "--no-peers", *outputs)
    assert status == 2
    assert f"cannot write {full}: No space left" in text
    assert "Every timed output matches" in text
    assert record or chart.exists()


def test_threads_and_instruction_set_are_applied(bench):
    isa, threads = tl.info().isas[-1], torch.get_num_threads()
    try:
        _, _, record = bench([shape("a", FORESTS["unshared"])], "--threads", 1, "--isa", isa)
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(threads)
    assert record["hardware"].endswith(f"{isa}, threads: 1")
    assert record["results"][0]["timings"]["trunkline"]["kernel"] == isa


def test_plot_keeps_names_as_text(bench, tmp_path):
    name, chart = r"$5 \nosuchcommand $6", tmp_path / "chart.svg"
    assert bench([shape(name, FORESTS["tree"])], "--no-peers", "--plot", chart)[0] == 0
    assert name in chart.read_text()


BAD_SHAPES = {
    '[\n{"name": }]': "line 2, column 10: not valid JSON",
    "{}": "expected a list of workloads",
    "[" * 200_000: "nested too deeply",
    json.dumps([shape("a", [[[1, 8]]], latent="yes")]): '"latent" must be true or false',
    json.dumps([shape("a", [[[1, 8]]], latent=True, v_dim=64)]): '"v_dim" cannot exceed',
    "[3]": "workload 1: expected a JSON object",
    '[{"name": "a"}]': 'workload 1: "q_heads" is missing',
    json.dumps([shape("a", [[[1, 8]]], kv_heads=0)]): '"kv_heads" must be a whole number',
    json.dumps([shape("a", [[[1, 8]]], page_size=0)]): '"page_size" must be a whole number',
    json.dumps([shape("a", [[[2, 8, 9]]], prefill=True)]): "must be [[[sequences, tokens]]]",
    json.dumps([shape("a", [[[1, 8]]], backward=True)]): '"backward" needs "prefill"',
    json.dumps([shape("a", [[[1, 8]]], forward=False)]): "nothing to time",
    json.dumps([shape("a", [[[1, 8]]], window=0)]): '"window" must be a whole number',
    json.dumps([shape("a", [[[1, 8]]], queries=9)]): '"queries" cannot exceed the shortest',
    json.dumps([shape(None, [[[1, 8]]])]): '"name" and "suite" must be text, not null',
    json.dumps([shape("a", [])]): '"forest" must be a list',
    json.dumps([shape("a", [[1, 8]])]): "a level is [branch, tokens]",
    json.dumps([shape("a", [[[1, 8, 4]]])]): "max must be a whole number of 8 or more",
    json.dumps([shape("a", [[[999, 8]] * 4])]): "more than 100,000 requests",
}


@pytest.mark.parametrize("text", BAD_SHAPES, ids=BAD_SHAPES.values())
def test_bad_workloads_file_names_the_cause(text, bench):
    status, message, _ = bench(text)
    assert status == 2
    assert BAD_SHAPES[text] in message


def test_planning_times_each_call(monkeypatch, capsys):
    monkeypatch.setattr(planning, "BATCHES", {"a small tree": FORESTS["tree"][0]})
    assert main(["bench", "--planning"]) == 0
    out = capsys.readouterr().out
    assert all(call in out for call in ("a small tree", "tl.plan", "plan.update", "plan.run"))


class PretendCuda:
    """Graphs that hold back the calls of plans, and a clock that replays and prefills move."""

    def __init__(self, monkeypatch):
        self.capturing, self.milliseconds, self.drops_runs = None, 0, False
        for name, milliseconds in {"run": 0.01, "update": 0.02}.items():
            monkeypatch.setattr(tl.Plan, name, self.recorded(getattr(tl.Plan, name), milliseconds))
        forward = (tl, "attention"), (torch.nn.functional, race.PUBLIC_ATTENTION)
        for module, name in (*forward, (tl, "attention_backward"), (torch.autograd, "grad")):
            monkeypatch.setattr(module, name, self.long(getattr(module, name)))

    def long(self, function):
        def call(*arguments, **options):
            self.milliseconds += 5
            return function(*arguments, **options)

        return call

    def recorded(self, method, milliseconds):
        def call(*arguments, **options):
            if self.capturing is None:
                return method(*arguments, **options)
            if not (self.drops_runs and "out" in options):
                self.capturing.append((partial(method, *arguments, **options), milliseconds))
            return options.get("out")

        return call

    def CUDAGraph(self):
        def replay():
            for call, _ in calls:
                call()
            self.milliseconds += sum(milliseconds for _, milliseconds in calls) or 8

        calls = []
        return SimpleNamespace(calls=calls, replay=replay)

    @contextmanager
    def graph(self, graph, stream):
        self.capturing = graph.calls
        yield
        self.capturing = None

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=tuple, elapsed_time=lambda stop: stop.at - event.at)
        event.record = lambda: setattr(event, "at", self.milliseconds)
        return event

    def Stream(self):
        return None

    def set_device(self, index):
        self.device = index


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The GPU's side of the benchmark, with the CPU's memory and kernels."""
    cuda = PretendCuda(monkeypatch)
    cuda.gpu = SimpleNamespace(name="X", sms=132, compute_capability=90, kernel="sm90")
    cuda.gpu.memory_bytes = 10**9

    def open_device(*_):
        with monkeypatch.context() as patch:
            patch.setattr(tl, "info", lambda: SimpleNamespace(gpus=[cuda.gpu]))
            device = torch_gpu.TorchGpu(0)
        device.name, device.arrays = "cpu:0", torch_gpu.TorchArrays("cpu")
        return device

    monkeypatch.setattr(command, "_open_device", open_device)
    monkeypatch.setattr(torch_gpu, "cuda", cuda)
    monkeypatch.setattr(torch_gpu, "STREAM_BYTES", 4000)
    monkeypatch.setattr(torch_gpu, "PRODUCT_SIZE", 10)
    monkeypatch.setattr(torch_kernels, "GPU_KERNELS", torch_kernels.CPU_KERNELS)
    return cuda


@pytest.mark.parametrize(
    ("capability", "sms", "peak"), [(90, 132, 650e12), (90, 78, 2e6), (100, 148, 2e6)]
)
def test_a_gpu_is_timed_by_its_graphs(capability, sms, peak, bench, pretend_gpu):
    pretend_gpu.gpu.compute_capability, pretend_gpu.gpu.sms = capability, sms
    status, text, record = bench([shape("tree", FORESTS["tree"])])
    (result,) = record["results"]
    assert (status, len(result["timings"])) == (0, 4)
    assert "Every timed output matches" in text
    assert result["timings"]["trunkline"]["seconds"] == pytest.approx(10e-6)
    assert result["planning_seconds"] == pytest.approx(20e-6)
    limits = {"bytes_per_second": 8e6, "flops_per_second": peak, "launch_seconds": 5e-6}
    assert result["limits"] == pytest.approx(limits)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the CPU has no cuDNN
def test_prefill_on_a_gpu_is_timed_without_a_graph(bench, pretend_gpu):
    *_, bf16, _, fp8 = assert_features_run(bench)
    assert [timing["seconds"] for timing in bf16["timings"].values()] == pytest.approx([5e-3] * 2)
    assert fp8["limits"]["flops_per_second"] == 2 * bf16["limits"]["flops_per_second"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_gpu_also_times_the_deterministic_backward_pass(bench, pretend_gpu):
    assert time_training(bench) == {race.OURS, race.DETERMINISTIC, race.PER_REQUEST}


def test_a_graph_that_writes_nothing_is_wrong(bench, pretend_gpu):
    pretend_gpu.drops_runs = True
    status, text, _ = bench([shape("tree", FORESTS["tree"])], "--no-peers")
    assert status == 1
    assert "tree: trunkline is WRONG" in text


def test_planning_on_a_gpu_is_timed_as_a_replay(pretend_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(planning, "BATCHES", {"a small tree": FORESTS["tree"][0]})
    assert main(["bench", "--planning", "--json", str(tmp_path / "out.json")]) == 0
    costs = json.loads((tmp_path / "out.json").read_text())["costs"]
    replayed = [cost["seconds"] for cost in costs if cost["call"] == planning.REPLAYED_UPDATE]
    assert replayed == pytest.approx([20e-6])


def test_gpu_contestants_are_right(bench, cuda):
    shapes = [shape("gaps", FORESTS["gaps_in_levels"], qk_dim=128, v_dim=128)]
    status, text, _ = bench(shapes, "--device", cuda)
    assert status == 0
    assert "Every timed output matches" in text
    assert "left out" not in text


def test_the_fallback_is_timed_and_checked(bench):
    shapes = [shape("tree", FORESTS["tree"]), shape("prefill", PREFILL, prefill=True)]
    status, _, record = bench(shapes, "--fallback", "--no-peers")
    assert status == 0
    assert list(record["skipped"]) == ["prefill"]
    assert record["results"][0]["timings"]["trunkline"]["kernel"] == "torch"
