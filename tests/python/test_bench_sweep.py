import json

import pytest

from trunkline.bench import devices, race, sweep
from trunkline.cli import main


def test_draws_repeat_and_span_the_stated_ranges():
    drawn = sweep.draw(150, 1, on_cpu=True)
    assert drawn[:5] == sweep.draw(5, 1, on_cpu=True) != sweep.draw(5, 2, on_cpu=True)
    assert {w.name.split()[1] for w in drawn} == {"decode", "shared", "prefill", "training"}
    assert {w.dtype for w in drawn} == {"bfloat16", "float16", "float32"}
    assert {w.page_tokens for w in drawn} >= {1, 512}
    assert {w.heads.qk_dim for w in drawn} >= {40, 256}
    assert {w.features.head_major for w in drawn} == {True, False}
    assert max(len(w.requests) for w in drawn) > 1000
    assert "float32" not in {w.dtype for w in sweep.draw(20, 1, on_cpu=False)}


def test_the_report_ends_with_the_worst(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(devices, "ROTATION_BYTES", 10_000)
    monkeypatch.setattr(devices.Cpu, "try_limits", lambda *_: devices.Limits(1e10, 1e11))
    monkeypatch.setattr(race, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(sweep, "CPU_BUDGET", (3e6, 1e5))
    monkeypatch.setattr(sweep, "SHORTEST_SECONDS", 0)
    path = tmp_path / "out.json"
    options = ["--sweep", "10", "--rounds", "1", "--device", "cpu", "--json", str(path)]
    assert main(["bench", *options]) == 0
    results = json.loads(path.read_text())["results"]
    drawn = [(w.name, w.dtype) for w in sweep.draw(10, 1, on_cpu=True)]
    assert [(r["name"], r["timings"]["trunkline"]["dtype"]) for r in results] == drawn
    *_, slow, gains = capsys.readouterr().out.split("\n\n")
    assert max(results, key=lambda r: r["ratios"]["to_floor"])["name"] in slow.splitlines()[1]
    least = min(results, key=lambda r: r["ratios"].get("over_best_peer", 1e9))
    assert least["name"] in gains.splitlines()[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--seed", "2"], "--seed needs --sweep"),
        (["--sweep", "--dtype", "float16"], "draws dtypes"),
        (["--sweep", "--planning"], "cannot be combined"),
    ],
)
def test_options_that_would_be_ignored_are_refused(options, words, capsys):
    assert main(["bench", *options]) == 2
    assert words in capsys.readouterr().err
