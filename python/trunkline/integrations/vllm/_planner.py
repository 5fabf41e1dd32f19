"""One plan for each group of layers and mask, updated once in each forward pass.

The first layer updates the plan, and not vLLM's metadata builder. A full CUDA graph then holds the
planning too, and follows vLLM's persistent tables. That includes a drafter's graph of several
steps, between which no Python runs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from vllm import envs
from vllm.forward_context import get_forward_context

import trunkline as tl

_Arrays: TypeAlias = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Tables(NamedTuple):
    """A step's batch, as views of vLLM's buffers on the device."""

    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start_loc: torch.Tensor


class Mask(NamedTuple):
    causal: bool = True
    window: tuple[int, int] = (-1, -1)


class Capacity(NamedTuple):
    requests: int
    tokens: int
    pages: int

    @classmethod
    def of_engine(cls, vllm_config: Any, tokens_per_request: int | None = None) -> "Capacity":
        """The scheduler's limits. The width of the table is known only with the first batch."""
        requests = vllm_config.scheduler_config.max_num_seqs
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        return cls(requests, min(tokens, requests * (tokens_per_request or tokens)), 0)

    def covers(self, other: "Capacity") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))

    def grown_for(self, batch: "Capacity") -> "Capacity":
        """A batch can pass the scheduler's limits: chunked attention makes a request of each chunk.

        Doubling keeps the outgrown plans few.
        """
        requests = self.requests if batch.requests <= self.requests else 2 * batch.requests
        tokens = self.tokens if batch.tokens <= self.tokens else 2 * batch.tokens
        return Capacity(requests, tokens, max(self.pages, batch.pages))


# vLLM runs one attention at a time on a device, so all plans share the room for partial states.
_workspaces: dict[torch.device, torch.Tensor] = {}


def _workspace(device: torch.device, size: int) -> torch.Tensor:
    if device not in _workspaces or len(_workspaces[device]) < size:
        _workspaces[device] = torch.empty(size, dtype=torch.uint8, device=device)
    return _workspaces[device]


def reserve_workspace(
    arrays: _Arrays, vllm_config: Any, tokens_per_request: int | None = None
) -> None:
    """For vLLM's profiling run, which then leaves this memory out of the KV cache.

    There is no cache yet, so `arrays` are like q, k and v, and stand for pages of one token.
    """
    q, k, v = (array[:1] for array in arrays)
    table = torch.zeros((1, 1), dtype=torch.int32, device=q.device)
    requests, tokens, _ = Capacity.of_engine(vllm_config, tokens_per_request)
    size = tl.workspace_bytes(
        q,
        k[None],
        v[None],
        table,
        table[0],
        capacity=(requests, tokens, vllm_config.model_config.max_model_len),
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
    )
    _workspace(q.device, size)


@dataclass(slots=True)
class _Entry:
    plan: tl.Plan
    capacity: Capacity
    cache_shape: torch.Size
    # Who updated it last.
    forward_pass: object = None
    tables: Tables | None = None
    layer: object = None


class Planner:
    """The plans of one metadata builder, whose layers have the same shapes and table."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._entries: dict[Mask, _Entry] = {}
        self._outgrown: list[tl.Plan] = []  # a graph may still use their workspaces

    @property
    def plans(self) -> dict[Mask, tl.Plan]:
        return {mask: entry.plan for mask, entry in self._entries.items()}

    def plan_for(
        self,
        layer: object,
        tables: Tables,
        mask: Mask,
        arrays: _Arrays,
        **rope: Any,
    ) -> tl.Plan:
        """The plan to run `arrays`, which are q and the two caches. It never waits for a GPU."""
        forward_pass = get_forward_context()
        entry = self._entries.get(mask)
        if (
            entry is not None
            and entry.forward_pass is forward_pass
            and entry.tables is tables
            and entry.layer is not layer  # which would be a drafter's next step
        ):
            return entry.plan

        q, k_cache, _ = arrays
        block_table, seq_lens, starts = tables
        batch = Capacity(len(seq_lens), len(q), block_table.shape[1])
        if entry and entry.capacity.covers(batch) and entry.cache_shape == k_cache.shape:
            entry.plan.update(block_table, seq_lens, cu_seqlens_q=starts)
        else:
            self._capacity = self._capacity.grown_for(batch)
            plan = self._make_plan(arrays, tables, {**mask._asdict(), **rope})
            if entry:
                self._outgrown.append(entry.plan)
            entry = self._entries[mask] = _Entry(plan, self._capacity, k_cache.shape)
        entry.forward_pass, entry.tables, entry.layer = forward_pass, tables, layer
        return entry.plan

    def _make_plan(
        self,
        arrays: _Arrays,
        tables: Tables,
        options: dict[str, Any],
    ) -> tl.Plan:
        arguments = *arrays, tables.block_table, tables.seq_lens
        options = {
            **options,
            "cu_seqlens_q": tables.query_start_loc,
            "capacity": self._capacity,
            "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        }
        workspace = _workspace(arrays[0].device, tl.workspace_bytes(*arguments, **options))
        return tl.plan(*arguments, **options, workspace=workspace)
