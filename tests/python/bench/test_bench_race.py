"""How contestants take turns."""

from functools import partial

import numpy as np

from shapes import FORESTS, HEADS
from trunkline.bench import decode, decode_peers, devices, race
from trunkline.bench.decode import Decode
from trunkline.bench.forest import Forest
from trunkline.bench.workloads import requests_of


def test_race_interleaves_and_checks_every_output():
    case = Decode(Forest(requests_of(FORESTS["tree"])), HEADS, "float32")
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
    case = Decode(Forest(requests_of(FORESTS["tree"])), HEADS, "float32")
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
    case, cpu = Decode(Forest(requests_of(FORESTS["tree"])), HEADS, "float32"), devices.Cpu()
    contestants = decode.enter_decode(case, cpu)[1]
    contestants[race.CASCADE] = decode_peers.enter_peer(race.CASCADE, case, cpu)
    for contestant in contestants.values():
        assert len(contestant.sweep()[1]) * case.distinct_kv_bytes >= 4_000_000
