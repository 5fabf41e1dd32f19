"""Prefill in which every distinct prefix goes through the model once.

In sorted order, a prompt shares its longest prefix with the one before it. So each prompt forks
that one, and only its remaining tokens are computed. They are packed end to end and cut into
chunks, and one pass can hold a prefix along with everything that continues it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import trunkline as tl
from trunkline.integrations.transformers._model import PackedModel
from trunkline.integrations.transformers._patterns import Pattern
from trunkline.integrations.transformers._plans import Plans
from trunkline.integrations.transformers._pool import Pool

Integers = NDArray[np.int64]


@dataclass
class _Prompt:
    tokens: Integers
    copies: int
    """How many rows of the batch have it."""
    known: int
    """How many of its tokens are remembered, or shared with the prompt before it."""
    seq: int | None
    """None until it has forked that prompt."""


def _common_length(a: Integers, b: Integers) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _distinct_prompts(pool: Pool, rows: Sequence[bytes]) -> dict[bytes, _Prompt]:
    """A prompt sorts before its continuations, so its last token is always left to compute."""
    prompts, before = {}, np.empty(0, np.int64)
    for key, copies in sorted(Counter(rows).items()):
        tokens = np.frombuffer(key, np.int64).copy()
        seq, shared = pool.add(tokens[:-1]), _common_length(before, tokens)
        if shared > pool.length(seq):
            pool.free(seq)
            prompts[key] = _Prompt(tokens, copies, shared, None)
        else:
            prompts[key] = _Prompt(tokens, copies, pool.length(seq), seq)
        before = tokens
    return prompts


def _make_room(pool: Pool, prompts: Sequence[_Prompt], steps: int) -> None:
    now = later = 0
    for prompt in prompts:
        length = len(prompt.tokens)
        now += pool.pages_for(length) - prompt.known // pool.page_tokens
        if steps:  # all copies but one then need a last page of their own
            later += prompt.copies * (pool.pages_for(length + steps) - length // pool.page_tokens)
            later -= length % pool.page_tokens > 0
    pool.make_room(now, later, sum(prompt.copies for prompt in prompts))


class _Chunk:
    """The tokens of one pass."""

    def __init__(self) -> None:
        self.size = 0
        self.seqs: list[int] = []
        self.starts = [0]
        self.last_tokens: list[int] = []
        self.tokens: list[Integers] = []
        self.positions: list[Integers] = []
        self.sources: list[Integers] = []
        self.slots: list[Integers] = []
        # For each position of the latest sequence, its index in this pass, or -1 if it is stored.
        self._origins = np.empty(0, np.int64)

    def add(self, pool: Pool, seq: int, tokens: Integers, count: int, is_fork: bool) -> None:
        known = pool.length(seq)
        step = pool.extend([seq], count)
        inherited = self._origins[:known] if is_fork and self.size else np.full(known, -1)
        self._origins = np.concatenate([inherited, self.size + np.arange(count)])
        # A fork inside a page has copied that page before this pass could fill it. So the tokens
        # that it lacks are written to the copy too.
        places = np.arange(known - known % pool.page_tokens, known + count)
        places = places[self._origins[places] >= 0]
        pages = step.block_table[0, places // pool.page_tokens].astype(np.int64)
        self.slots.append(pages * pool.page_tokens + places % pool.page_tokens)
        self.sources.append(self._origins[places])
        self.tokens.append(tokens[known : known + count])
        self.positions.append(step.positions)
        self.size += count
        self.seqs.append(seq)
        self.starts.append(self.size)
        if known + count == len(tokens):
            self.last_tokens.append(self.size - 1)

    def run(self, model: PackedModel, pool: Pool, plans: Plans) -> Tensor:
        """Returns the logits of the prompts that end here."""
        tokens, positions, sources, slots = (
            torch.from_numpy(np.concatenate(parts)).to(model.device)
            for parts in (self.tokens, self.positions, self.sources, self.slots)
        )
        tables = pool.extend(self.seqs, 0)
        plans.update(tables.block_table, tables.seq_lens, self.starts)

        def attend(
            layer: int, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
        ) -> Any:
            if len(self.seqs) == 1:  # which shares no page that it writes, so one call will do
                return plans.attend(layer, pattern, q, k=k, v=v, **options)
            if len(sources) > self.size:
                picks = sources.to(k.device)
                k, v = k[picks], v[picks]
            tl.append(k, v, *pool.views(layer), slots.to(k.device))
            return plans.attend(layer, pattern, q, **options)

        pool.prefilled_tokens += self.size
        keep = torch.tensor(self.last_tokens, dtype=torch.long, device=model.device)
        return model.logits(tokens, positions, attend, keep)


def prefill(
    model: PackedModel, pool: Pool, rows: Sequence[Integers], steps: int, chunk_tokens: int
) -> tuple[list[int], Tensor]:
    """Returns a sequence for each row, and its next logits. Up to `steps` tokens may follow."""
    keys = [row.tobytes() for row in rows]
    prompts = _distinct_prompts(pool, keys)
    _make_room(pool, list(prompts.values()), steps)
    plans, chunk, logits = Plans(pool), _Chunk(), []
    seqs: list[int] = []
    for prompt in prompts.values():
        seqs.append(pool.fork(seqs[-1], prompt.known) if prompt.seq is None else prompt.seq)
        while left := len(prompt.tokens) - pool.length(seqs[-1]):
            count = min(left, chunk_tokens - chunk.size)
            chunk.add(pool, seqs[-1], prompt.tokens, count, is_fork=prompt.seq is None)
            if chunk.size == chunk_tokens:
                logits.append(chunk.run(model, pool, plans))
                chunk = _Chunk()
    if chunk.size:
        logits.append(chunk.run(model, pool, plans))

    numbers = {key: number for number, key in enumerate(prompts)}
    order = [numbers[key] for key in keys]
    forks = [pool.fork(seqs[number]) for number in order]
    for seq, prompt in zip(seqs, prompts.values(), strict=True):
        pool.remember(seq, prompt.tokens)
        pool.free(seq)
    return forks, torch.cat(logits)[order]
