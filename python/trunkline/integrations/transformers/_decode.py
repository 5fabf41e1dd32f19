"""The decode steps of one call: which rows still run, their pages, and the model's passes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import trunkline as tl
from trunkline._paged_cache import Step
from trunkline.integrations.transformers import _graphs
from trunkline.integrations.transformers._model import PackedModel
from trunkline.integrations.transformers._patterns import Pattern
from trunkline.integrations.transformers._plans import Plans
from trunkline.integrations.transformers._pool import Pool

LEAST_STEPS_TO_CAPTURE = 4  # capturing costs the host about as much as two eager steps
ROWS_THAT_COST_NOTHING = 64  # up to here, a GPU's time goes to reading the weights
SPARE_TABLE_PAGES = 256


class _EagerStep:
    def __init__(self, model: PackedModel, pool: Pool, capacity: tuple[int, int] | None = None):
        self._model, self._plans = model, Plans(pool, capacity)

    def fits(self, step: Step) -> bool:
        return True

    def __call__(self, tokens: Tensor, step: Step) -> Tensor:
        positions = torch.from_numpy(step.positions).to(tokens.device)
        return self._run(tokens, positions, step.block_table, step.seq_lens)

    def _run(self, tokens: Tensor, positions: Tensor, table: Any, lengths: Any) -> Tensor:
        self._plans.update(table, lengths)
        return self._model.logits(tokens, positions, self._attend)

    def _attend(
        self, layer: int, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Any:
        return self._plans.attend(layer, pattern, q, k=k, v=v, **options)


class _ReplayedStep(_EagerStep):
    """Its inputs lie at fixed addresses. Rows that are not needed have a length of 0."""

    def __init__(self, model: PackedModel, pool: Pool, rows: int, width: int) -> None:
        super().__init__(model, pool, capacity=(rows, rows))
        self._rows, self._width = rows, width
        self._tokens = torch.zeros(rows, dtype=torch.long, device=model.device)
        # The lengths and then the table, so that a step uploads once.
        self._staged = np.zeros(rows * (1 + width), np.int32)
        self._uploaded = torch.zeros(len(self._staged), dtype=torch.int32, device=model.device)
        self._replay: _graphs.Run | None = None
        self.has_failed = False

    def fits(self, step: Step) -> bool:
        rows, width = step.block_table.shape
        is_wasteful = self._rows > max(2 * rows, ROWS_THAT_COST_NOTHING)
        return width <= self._width and not (is_wasteful or self.has_failed)

    def __call__(self, tokens: Tensor, step: Step) -> Tensor:
        rows, width = step.block_table.shape
        self._staged[:rows], self._staged[rows : self._rows] = step.seq_lens, 0
        self._staged[self._rows :].reshape(self._rows, -1)[:rows, :width] = step.block_table
        self._uploaded.copy_(torch.from_numpy(self._staged))
        self._tokens[:rows] = tokens
        if self._replay:
            return self._replay()[:rows]
        logits, self._replay = _graphs.run_and_capture(self._run_in_place, tokens.device)
        self.has_failed = self._replay is None
        return logits[:rows]

    def _run_in_place(self) -> Tensor:
        lengths, table = self._uploaded[: self._rows], self._uploaded[self._rows :]
        positions = (lengths - 1).clamp(min=0).long()
        return self._run(self._tokens, positions, table.view(self._rows, -1), lengths)


class Decoder:
    def __init__(
        self, model: PackedModel, pool: Pool, seqs: Sequence[int], steps: int, may_capture: bool
    ) -> None:
        self._model, self._pool, self._steps_left = model, pool, steps
        self._batch = len(seqs)
        self._seqs = dict(enumerate(seqs))  # of the rows that have not finished
        self._live_rows: Tensor | None = None  # None while that is all of them
        self._may_capture = may_capture and _graphs.can_capture(model.device)
        self._step: _EagerStep | None = None

    def logits(self, tokens: Tensor) -> Tensor:
        """Takes a token for every row. The logits of a finished row are zeros."""
        step = self._extend()
        if self._step is None or not self._step.fits(step):
            self._renew_step(step)
        assert self._step is not None
        self._steps_left -= 1
        tokens, live = tokens.to(self._model.device), self._live_rows
        if live is None:
            return self._step(tokens, step)
        logits = self._step(tokens[live], step)
        whole = logits.new_zeros(self._batch, logits.shape[1])
        return whole.index_copy_(0, live.to(logits.device), logits)

    def _extend(self) -> Step:
        seqs = list(self._seqs.values())
        try:
            return self._pool.extend(seqs, 1)
        except tl.CacheFullError:
            self._drop_step()
            rows = len(seqs)
            self._pool.make_room(rows, rows * self._pool.pages_for(self._steps_left), rows)
            return self._pool.extend(seqs, 1)

    def _drop_step(self) -> None:
        if isinstance(self._step, _ReplayedStep) and self._step.has_failed:
            self._may_capture = False
        self._step = None

    def _renew_step(self, step: Step) -> None:
        self._drop_step()
        if self._may_capture and self._steps_left >= LEAST_STEPS_TO_CAPTURE:
            rows, width = step.block_table.shape
            width += min(self._pool.pages_for(self._steps_left), max(width, SPARE_TABLE_PAGES))
            self._step = _ReplayedStep(self._model, self._pool, rows, width)
        else:
            self._step = _EagerStep(self._model, self._pool)

    def retire(self, is_finished: Sequence[bool]) -> None:
        """Takes a flag for every row. A row that has finished stays so."""
        if finished := [row for row in self._seqs if is_finished[row]]:
            for row in finished:
                self._pool.free(self._seqs.pop(row))
            live = list(self._seqs)
            self._live_rows = torch.tensor(live, dtype=torch.long, device=self._model.device)

    def reorder(self, sources: Sequence[int]) -> None:
        """Row i continues what row `sources[i]` was, which is of the same prompt."""
        places = {row: place for place, row in enumerate(self._seqs)}
        self._pool.reorder(list(self._seqs.values()), [places[sources[row]] for row in self._seqs])
