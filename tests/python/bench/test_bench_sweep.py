import json
from dataclasses import replace

import pytest

from trunkline.bench import devices, report, sweep
from trunkline.cli import main


def test_draws_span_the_stated_ranges():
    drawn = [sweep.draw(number, 1, on_cpu=True) for number in range(1, 241)]
    assert drawn[4] == sweep.draw(5, 1, on_cpu=True) != sweep.draw(5, 2, on_cpu=True)
    assert {w.suite for w in drawn} == set(sweep.KINDS)
    assert {w.dtype for w in drawn} == {"bfloat16", "float16", "float32"}
    assert {w.page_tokens for w in drawn} >= {1, 512}
    assert {w.heads.qk_dim for w in drawn} >= {40, 256, 576}
    for feature in ("head_major", "fp8", "causal", "window", "softcap", "alibi", "sinks"):
        assert {bool(getattr(w.features, feature)) for w in drawn} == {True, False}
    assert max(len(w.requests) for w in drawn) > 1000
    lengths = sorted(sum(block.tokens for block in w.requests[-1]) for w in drawn)
    assert lengths[0] < 4 and 100 < lengths[120] < 2000 and lengths[-1] > 50_000
    assert "float32" not in {sweep.draw(number, 1, on_cpu=False).dtype for number in range(1, 20)}


@pytest.fixture
def swept(monkeypatch, tmp_path):
    """Runs a sweep of tiny draws, and returns its results."""
    monkeypatch.setattr(devices.Cpu, "try_limits", lambda *_: devices.Limits(1e10, 1e11))
    monkeypatch.setattr(sweep, "CPU_BUDGET", replace(sweep.CPU_BUDGET, flops=1e7, values=3e5))
    monkeypatch.setattr(sweep, "LEAST_LOAD", 0.2)
    monkeypatch.setattr(report, "SHORTEST_SECONDS", 0)

    def run(*options):
        path = tmp_path / "out.json"
        options = [*options, "--rounds", "1", "--device", "cpu", "--json", str(path)]
        assert main(["bench", "--sweep", *options]) == 0
        return json.loads(path.read_text())["results"]

    return run


def test_draws_are_chosen_by_kind_or_by_number(swept):
    first, second = (result["name"] for result in swept("2", "--kind", "extend"))
    assert first.startswith("4 extend ")
    assert [result["name"] for result in swept("--draw", second.split()[0])] == [second]


def test_the_report_ends_with_the_worst(swept, capsys):
    results = swept("12")
    drawn = [sweep.draw(number, 1, on_cpu=True) for number in range(1, 13)]
    ran = [(r["name"], r["timings"]["trunkline"]["dtype"]) for r in results]
    assert ran == [
        (w.name, "float8_e4m3fn" if w.features.fp8 and w.features.prefill else w.dtype)
        for w in drawn
    ]
    *_, slow, gains = capsys.readouterr().out.split("\n\n")
    assert max(results, key=lambda r: r["ratios"]["to_floor"])["name"] in slow.splitlines()[1]
    least = min(results, key=lambda r: r["ratios"].get("over_best_peer", 1e9))
    assert least["name"] in gains.splitlines()[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--seed", "2"], "--seed needs --sweep"),
        (["--sweep", "--dtype", "float16"], "--dtype cannot be combined with --sweep"),
        (["--sweep", "--draw", "3", "--kind", "decode"], "cannot be combined"),
        (["--sweep", "--planning"], "cannot be combined"),
    ],
)
def test_options_that_would_be_ignored_are_refused(options, words, capsys):
    assert main(["bench", *options]) == 2
    assert words in capsys.readouterr().err
