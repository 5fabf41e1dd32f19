"""The shapes to measure: the packaged ones, or a user's file in the same format."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from trunkline.bench.arrays import HostArray
from trunkline.bench.files import UsageError, field, parse_json, quote, read_text, whole
from trunkline.bench.forest import Block, Request

PACKAGED = Path(__file__).with_name("workloads.json")
MAX_REQUESTS = 100_000


@dataclass(frozen=True)
class Heads:
    q_heads: int = 32
    kv_heads: int = 8
    qk_dim: int = 128
    v_dim: int = 128
    latent: bool = False
    """Whether V is the leading part of K, as in MLA."""

    @property
    def values_per_token(self) -> int:
        return self.kv_heads * (self.qk_dim if self.latent else self.qk_dim + self.v_dim)

    @property
    def flops_per_key(self) -> int:
        """For one query token."""
        return 2 * self.q_heads * (self.qk_dim + self.v_dim)

    def __str__(self) -> str:
        return f"{self.q_heads} query heads over {self.kv_heads} KV heads of {self.qk_dim}"


@dataclass(frozen=True)
class Features:
    prefill: bool = False
    """Whether every token of a request is a query, and not just its last."""
    causal: bool = True
    window: int | None = None
    """The most tokens that a query sees up to and including its own."""
    fp8: bool = False
    """Of the cache in decode, and of Q, K and V in prefill."""
    backward: bool = False
    forward: bool = True
    """Which passes of a prefill are timed."""
    head_major: bool = False
    """Whether trunkline's pages are [kv_heads, page_size, dim] in memory."""
    queries: int = 1
    """How many of the last tokens of each paged request are queries."""
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    """Whether each head has a sink logit."""
    most_copies: int | None = None
    """Of the KV to rotate through, where it is a small part of the work."""

    @property
    def bounds(self) -> tuple[int, int]:
        """The window, as trunkline takes it."""
        return (self.window or 0) - 1, -1

    @property
    def reach(self) -> int | None:
        """How many of a paged request's last tokens its queries see between them. None: all."""
        return self.window and self.window + self.queries - 1

    @property
    def has_peer(self) -> bool:
        """Whether PyTorch's fused kernels compute the same."""
        is_masked = self.window or self.queries > 1
        return not (
            is_masked or self.softcap or self.alibi or self.sinks or (self.fp8 and self.prefill)
        )

    def keys_seen(self, positions: HostArray, lengths: HostArray) -> int:
        """By all the queries at `positions` in sequences of `lengths`."""
        end = np.where(self.causal, positions + 1, lengths)
        first = np.maximum(positions + 1 - self.window, 0) if self.window else 0
        return int((end - first).sum())


PLAIN_DECODE = Features()


@dataclass(frozen=True)
class Workload:
    name: str
    suite: str
    heads: Heads
    requests: list[Request]
    page_tokens: int | None = None
    features: Features = PLAIN_DECODE
    dtype: str | None = None
    """None leaves it to the command's option."""


def requests_of(trees: Any) -> list[Request]:
    """Expands trees whose levels are [branch, tokens] or [branch, min, max]."""
    ids = count()
    requests: list[Request] = []
    for tree in _filled(trees, '"forest"', "trees"):
        paths: list[Request] = [()]
        for level in _filled(tree, "a tree", "levels"):
            if not isinstance(level, list) or len(level) not in (2, 3):
                raise ValueError(
                    f"a level is [branch, tokens] or [branch, min, max], not {quote(level)}"
                )
            branch = whole(level[0], "a level's branch", 1)
            least = whole(level[1], "a level's tokens", 1)
            lengths = whole(level[-1], "a level's max", least) - least + 1
            if len(requests) + len(paths) * branch > MAX_REQUESTS:
                raise ValueError(f"the forest has more than {MAX_REQUESTS:,} requests")
            paths = [
                (*paths[j // branch], Block(next(ids), least + j * 7919 % lengths))
                for j in range(len(paths) * branch)
            ]
        requests += paths
    return requests


def load(path: Path) -> list[Workload]:
    records = parse_json(read_text(path), path)
    if not isinstance(records, list) or not records:
        raise UsageError(f"{path}: expected a list of workloads, found {quote(records)}")
    workloads = []
    for number, record in enumerate(records, 1):
        try:
            heads, requests = _heads(record), requests_of(field(record, "forest"))
            name, suite = _label(field(record, "name")), _label(record.get("suite", "custom"))
            page_tokens, features = _count(record, "page_size"), _features(record, requests)
        except ValueError as error:
            raise UsageError(f"{path}, workload {number}: {error}") from None
        workloads.append(Workload(name, suite, heads, requests, page_tokens, features))
    return workloads


def select(workloads: list[Workload], names: list[str], suites: list[str]) -> list[Workload]:
    """Those that are named or in a named suite, in the file's order."""
    require_known("workload", names, [workload.name for workload in workloads])
    require_known("suite", suites, [workload.suite for workload in workloads])
    return [w for w in workloads if w.name in names or w.suite in suites]


def require_known(kind: str, wanted: Sequence[str], known: Sequence[str]) -> None:
    for name in wanted:
        if name not in known:
            raise UsageError(f"no {kind} is named {name!r}; try {', '.join(dict.fromkeys(known))}")


def _heads(record: Any) -> Heads:
    keys = ("q_heads", "kv_heads", "qk_dim", "v_dim")
    q_heads, kv_heads, qk_dim, v_dim = (whole(field(record, key), f'"{key}"', 1) for key in keys)
    latent = _flag(record, "latent")
    if latent and v_dim > qk_dim:
        raise ValueError('"latent" makes V the start of K, so "v_dim" cannot exceed "qk_dim"')
    return Heads(q_heads, kv_heads, qk_dim, v_dim, latent)


def _features(record: Any, requests: list[Request]) -> Features:
    prefill, causal = _flag(record, "prefill"), _flag(record, "causal", True)
    if prefill and {tuple(b.tokens for b in r) for r in requests} != {(requests[0][0].tokens,)}:
        raise ValueError('with "prefill", the forest must be [[[sequences, tokens]]]')
    backward, forward = _flag(record, "backward"), _flag(record, "forward", True)
    fp8 = _flag(record, "fp8")
    if backward and (fp8 or not prefill):
        raise ValueError('"backward" needs "prefill", and takes no "fp8"')
    if not (forward or backward):
        raise ValueError('without "forward" or "backward" there is nothing to time')
    if (head_major := _flag(record, "head_major")) and prefill:
        raise ValueError('"head_major" is for pages, and "prefill" has none')
    queries = _count(record, "queries") or 1
    if queries > (1 if prefill else min(sum(b.tokens for b in r) for r in requests)):
        raise ValueError('"queries" cannot exceed the shortest request, or go with "prefill"')
    window, softcap = _count(record, "window"), float(_count(record, "softcap") or 0)
    scoring = softcap, _flag(record, "alibi"), _flag(record, "sinks")
    return Features(prefill, causal, window, fp8, backward, forward, head_major, queries, *scoring)


def _flag(record: Any, key: str, default: bool = False) -> bool:
    if not isinstance(value := record.get(key, default), bool):
        raise ValueError(f'"{key}" must be true or false, not {quote(value)}')
    return value


def _count(record: Any, key: str) -> int | None:
    return None if record.get(key) is None else whole(record[key], f'"{key}"', 1)


def _label(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f'"name" and "suite" must be text, not {quote(value)}')
    return value


def _filled(value: Any, what: str, items: str) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise ValueError(f"{what} must be a list of one or more {items}, not {quote(value)}")
    return value
