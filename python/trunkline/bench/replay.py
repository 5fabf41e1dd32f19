"""The decode batches that a busy serving engine would form from a trace."""

import heapq
from collections import Counter
from dataclasses import dataclass

from trunkline.bench.forest import PAGE_TOKENS, Block, Request
from trunkline.bench.trace import Arrival


@dataclass(frozen=True)
class Engine:
    capacity_tokens: int
    max_batch: int
    block_tokens: int
    page_tokens: int = PAGE_TOKENS

    def private_prompt(self, arrival: Arrival) -> int:
        return arrival.input_tokens - len(arrival.full_blocks) * self.block_tokens

    def reservation(self, arrival: Arrival) -> int:
        """Private pages, for the whole output from the start, so that nothing is preempted."""
        tokens = self.private_prompt(arrival) + arrival.output_tokens
        return -(-tokens // self.page_tokens) * self.page_tokens

    def can_ever_hold(self, arrival: Arrival) -> bool:
        shared = len(arrival.full_blocks) * self.block_tokens
        return shared + self.reservation(arrival) <= self.capacity_tokens


@dataclass(frozen=True)
class Summary:
    requests: int
    too_large: int
    without_output: int
    steps: int
    mean_batch: float
    max_batch: int
    shared_fraction: float
    """Of the KV bytes that reading per request takes, the part that repeats within a step."""


class Replay:
    """Jumps from one request's end to the next, so long outputs cost no more than short ones."""

    def __init__(self, arrivals: list[Arrival], engine: Engine) -> None:
        self._engine = engine
        decoding = [arrival for arrival in arrivals if arrival.output_tokens]
        self._served = [arrival for arrival in decoding if engine.can_ever_hold(arrival)]
        self._starts: list[int] = []
        self._ends: list[tuple[int, int]] = []  # a heap of (step, index in _served)
        self._holders: Counter[int] = Counter()
        self._step = self._reserved = self._held_blocks = self._repeated_tokens = 0

        largest = 0
        for arrival in self._served:
            while not self._admit(arrival):
                self._finish_next()
            largest = max(largest, len(self._ends))
        while self._ends:
            self._finish_next()

        outputs = sum(arrival.output_tokens for arrival in self._served)
        tokens_read = sum(
            a.output_tokens * (2 * a.input_tokens + a.output_tokens + 1) // 2 for a in self._served
        )
        self.summary = Summary(
            requests=len(arrivals),
            too_large=len(decoding) - len(self._served),
            without_output=len(arrivals) - len(decoding),
            steps=self._step,
            mean_batch=outputs / max(self._step, 1),
            max_batch=largest,
            shared_fraction=self._repeated_tokens / max(tokens_read, 1),
        )

    def sample_steps(self, count: int) -> list[int]:
        """The middles of `count` equal stretches of the replay."""
        count = min(count, self.summary.steps)
        return [(2 * i + 1) * self.summary.steps // (2 * count) for i in range(count)]

    def batch_at(self, step: int) -> list[Request]:
        batch = []
        for index, (arrival, start) in enumerate(zip(self._served, self._starts, strict=True)):
            if start <= step < start + arrival.output_tokens:
                prefix = (Block(id, self._engine.block_tokens) for id in arrival.full_blocks)
                private = self._engine.private_prompt(arrival) + step - start + 1
                batch.append((*prefix, Block(-1 - index, private)))
        return batch

    def _admit(self, arrival: Arrival) -> bool:
        engine = self._engine
        blocks = len(self._holders) + sum(id not in self._holders for id in arrival.full_blocks)
        reserved = self._reserved + engine.reservation(arrival)
        full = len(self._ends) == engine.max_batch
        if full or blocks * engine.block_tokens + reserved > engine.capacity_tokens:
            return False
        self._reserved = reserved
        self._holders.update(arrival.full_blocks)
        self._held_blocks += len(arrival.full_blocks)
        heapq.heappush(self._ends, (self._step + arrival.output_tokens, len(self._starts)))
        self._starts.append(self._step)
        return True

    def _finish_next(self) -> None:
        """Decodes until a request ends, and frees all that end with that step."""
        end = self._ends[0][0]
        repeated_blocks = self._held_blocks - len(self._holders)
        self._repeated_tokens += (end - self._step) * repeated_blocks * self._engine.block_tokens
        self._step = end
        while self._ends and self._ends[0][0] == end:
            arrival = self._served[heapq.heappop(self._ends)[1]]
            self._reserved -= self._engine.reservation(arrival)
            self._held_blocks -= len(arrival.full_blocks)
            for id in arrival.full_blocks:
                self._holders[id] -= 1
                if not self._holders[id]:
                    del self._holders[id]
