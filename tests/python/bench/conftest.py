"""Makes the benchmark quick."""

import json

import pytest

from trunkline.bench import (
    devices,
    race,
)
from trunkline.cli import main


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(devices, "ROTATION_BYTES", 100_000)
    monkeypatch.setattr(devices, "PEAK_TRIALS", 1)
    monkeypatch.setattr(devices, "SHORTEST_TURN_SECONDS", 0)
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
