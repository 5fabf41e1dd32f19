"""What was measured for one workload, and its form in a JSON file."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from trunkline.bench.devices import Limits
from trunkline.bench.race import DETERMINISTIC, OURS, PEERS, PER_REQUEST, UNSHARED, Timing


@dataclass(frozen=True)
class Result:
    name: str
    suite: str
    requests: int
    page_size: int | None
    """None for prefill, which is dense. Its one call also plans, in memory of its own."""
    distinct_kv_bytes: int
    least_bytes: int
    """What the floor counts: the distinct KV, Q and the output."""
    kv_bytes_read: int
    kv_bytes_saved: int
    workspace_bytes: int | None
    flops: int
    limits: Limits
    floor_seconds: float
    planning_seconds: float | None
    timings: dict[str, Timing]
    left_out: dict[str, str]
    """The reason, by contestant."""

    def as_record(self) -> dict[str, Any]:
        return asdict(self) | {"ratios": self.ratios()}

    @staticmethod
    def from_record(record: dict[str, Any]) -> "Result":
        fields = {key: value for key, value in record.items() if key != "ratios"}
        fields["limits"] = Limits(**record["limits"])
        fields["timings"] = {
            name: Timing(**each | {"error": math.inf} if each["error"] is None else each)
            for name, each in record["timings"].items()
        }
        return Result(**fields)

    def seconds(self, contestant: str) -> float | None:
        """A wrong answer has no time."""
        timing = self.timings.get(contestant)
        return timing.seconds if timing and timing.correct else None

    @property
    def is_right(self) -> bool:
        return all(timing.correct for name, timing in self.timings.items() if name not in PEERS)

    def ratios(self) -> dict[str, float]:
        """Our time over the floor, then others' times over ours."""
        if not (ours := self.seconds(OURS)):
            return {}
        others = {
            "over_unshared": self.seconds(UNSHARED),
            "over_deterministic": self.seconds(DETERMINISTIC),
            "over_best_peer": min(filter(None, map(self.seconds, PEERS)), default=None),
            "over_per_request": self.seconds(PER_REQUEST),
        }
        speedups = {name: seconds / ours for name, seconds in others.items() if seconds}
        return {"to_floor": ours / self.floor_seconds, **speedups}
