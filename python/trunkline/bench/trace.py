"""Reads request traces in Mooncake's format: one JSON object per line."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline.bench.files import UsageError, field, is_whole, parse_json, quote, read_text, whole


@dataclass(frozen=True)
class Arrival:
    timestamp: float
    input_tokens: int
    output_tokens: int
    full_blocks: tuple[int, ...]
    """Equal numbers are equal prefixes. A partial last block is written to, so it is not here."""


def read_trace(path: Path, block_tokens: int) -> list[Arrival]:
    """Returns the requests in order of arrival."""
    arrivals = []
    numbers: dict[tuple[int, int], int] = {}
    for line, text in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if text.strip():
            try:
                arrivals.append(_arrival(parse_json(text, path, line), block_tokens, numbers))
            except ValueError as error:
                raise UsageError(f"{path}, line {line}: {error}") from None
    if not arrivals:
        raise UsageError(f"{path} holds no requests")
    return sorted(arrivals, key=lambda arrival: arrival.timestamp)


def _arrival(record: Any, block_tokens: int, numbers: dict[tuple[int, int], int]) -> Arrival:
    timestamp, hash_ids = field(record, "timestamp"), field(record, "hash_ids")
    input_tokens = whole(field(record, "input_length"), '"input_length"', 0)
    output_tokens = whole(field(record, "output_length"), '"output_length"', 0)
    if type(timestamp) not in (int, float) or not -math.inf < timestamp < math.inf:
        raise ValueError(f'"timestamp" must be a number, not {quote(timestamp)}')
    if not isinstance(hash_ids, list) or not all(map(is_whole, hash_ids)):
        raise ValueError(f'"hash_ids" must be a list of integers, not {quote(hash_ids)}')
    if len(hash_ids) != (expected := -(-input_tokens // block_tokens)):
        raise ValueError(
            f"{input_tokens} input tokens need {expected} hash ids, not {len(hash_ids)}. "
            f"If the trace's blocks are not {block_tokens} tokens, pass --block-tokens"
        )
    # An id that returns after another prefix stands for other keys, so it gets a new number.
    blocks = [-1]
    for hash_id in hash_ids[: input_tokens // block_tokens]:
        blocks.append(numbers.setdefault((blocks[-1], hash_id), len(numbers)))
    return Arrival(timestamp, input_tokens, output_tokens, tuple(blocks[1:]))
