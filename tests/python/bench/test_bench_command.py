"""The options and the report of `trunkline bench`."""

import math
import os

import pytest
import torch

import trunkline as tl
from shapes import FORESTS, PREFILL, shape
from trunkline.bench import decode_peers, planning, run
from trunkline.bench.values import DTYPES
from trunkline.cli import main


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
    measure = run.measure

    def interrupted(workload, *arguments):
        if workload.name == "b":
            raise KeyboardInterrupt
        return measure(workload, *arguments)

    monkeypatch.setattr(run, "measure", interrupted)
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
    monkeypatch.setattr(decode_peers, "SHARE_OF_MEMORY", 0)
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


def test_a_saved_run_is_reported_and_plotted_again(bench, tmp_path, capsys):
    _, text, _ = bench([shape(name, FORESTS[name]) for name in ("tree", "unshared")])
    saved, chart = ["bench", "--saved", str(tmp_path / "results.json")], tmp_path / "chart.svg"
    assert main(saved) == 0
    assert text.startswith(capsys.readouterr().out)
    assert main([*saved, "tree", "--plot", str(chart)]) == 0
    assert "tree" in chart.read_text() and "unshared" not in chart.read_text()
    assert (
        main([*saved, "forest"]) == main(["bench", "--saved", str(tmp_path / "shapes.json")]) == 2
    )
    errors = capsys.readouterr().err
    assert "no workload is named 'forest'" in errors and "holds no workloads" in errors


def test_planning_times_each_call(monkeypatch, capsys):
    monkeypatch.setattr(planning, "BATCHES", {"a small tree": FORESTS["tree"][0]})
    assert main(["bench", "--planning"]) == 0
    out = capsys.readouterr().out
    assert all(call in out for call in ("a small tree", "tl.plan", "plan.update", "plan.run"))


def test_the_fallback_is_timed_and_checked(bench):
    shapes = [shape("tree", FORESTS["tree"]), shape("prefill", PREFILL, prefill=True)]
    status, _, record = bench(shapes, "--fallback", "--no-peers")
    assert status == 0
    assert list(record["skipped"]) == ["prefill"]
    assert record["results"][0]["timings"]["trunkline"]["kernel"] == "torch"
