"""One table of a wrapper, and the plans for it.

FlashInfer's `plan` does not say how many pages the cache has, which a plan must know to check page
ids. So a table is kept until the first `run` shows the cache.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import trunkline as tl
from trunkline.compat.flashinfer._options import Layer
from trunkline.compat.flashinfer._table import Table


class Options(NamedTuple):
    causal: bool
    window: tuple[int, int]
    batch_invariant: bool = False


@dataclass
class _Kept:
    plan: tl.Plan
    is_current: bool
    """False for an earlier table, and while its planning kernels have only been captured."""


class Planner:
    """With `buffers`, as for use_cuda_graph, the table and every plan stay at fixed addresses."""

    def __init__(self, device: torch.device, buffers: Table | None = None) -> None:
        self._device = device
        self._buffers = buffers
        self._capacity: tuple[int, int] | None = None
        # For each kind of layer that has run. There is rarely more than one.
        self._plans: dict[tuple[object, ...], _Kept] = {}
        if buffers is not None:
            buffers.check_shapes()
            with torch.inference_mode(False):  # since `load` may write to it in either mode
                self.seq_lens = torch.zeros(buffers.requests, dtype=torch.int64, device=device)

    def check(self, table: Table) -> None:
        table.check_shapes()
        if self._buffers is not None:
            table.check_fits(self._buffers)
        offsets = table.qo_indptr
        if (
            self._capacity
            and offsets is not None
            and offsets.is_cpu
            and offsets[-1] > self._capacity[1]
        ):
            raise ValueError(
                f"qo_indptr ends at {int(offsets[-1])}, but with use_cuda_graph the first plan() "
                f"fixed the most query tokens at {self._capacity[1]}. Plan the largest batch first."
            )

    def load(self, table: Table, page_size: int, q_len: int = 1, non_blocking: bool = True) -> None:
        """Copies a table that `check` has passed. Without offsets, `q_len` is each request's."""
        # A copy to the host that did not block would be read too early.
        non_blocking = non_blocking and self._device.type == "cuda"
        if self._buffers is None:
            copies: Any = (
                None if array is None else array.to(self._device, None, non_blocking, copy=True)
                for array in table
            )
            self._table = self._with_offsets(Table(*copies), q_len)
            self.seq_lens = self._table.lengths(page_size)
            # An update costs less than a new plan, but would wait to read offsets on a GPU.
            offsets = self._table.qo_indptr
            self._plans = {
                key: _Kept(kept.plan, is_current=False)
                for key, kept in self._plans.items()
                if kept.is_current and (offsets is None or offsets.is_cpu)
            }
            return
        if self._capacity is None:
            # As in FlashInfer, the first batch fixes the most query tokens. Reading them waits.
            offsets = table.qo_indptr
            self._capacity = (
                table.requests,
                table.requests * q_len if offsets is None else int(offsets[-1]),
            )
            self._table = self._with_offsets(self._buffers, q_len)
        for buffer, array in zip(self._buffers, table, strict=True):
            if buffer is not None and array is not None:
                buffer[: len(array)].copy_(array, non_blocking)
        self.seq_lens.copy_(self._table.lengths(page_size))
        for kept in self._plans.values():
            self._update(kept)

    def _with_offsets(self, table: Table, q_len: int) -> Table:
        if q_len == 1:
            return table
        return table._replace(
            qo_indptr=torch.arange(table.requests + 1, device=self._device) * q_len
        )

    def plan_for(self, layer: Layer, options: Options, workspace: Tensor) -> tl.Plan:
        q, k_cache, v_cache = layer
        key = (
            options,
            workspace.data_ptr(),
            q.shape[1:],
            k_cache.shape,
            v_cache.shape,
            q.dtype,
            k_cache.dtype,
        )
        kept = self._plans.get(key)
        if kept is not None and not kept.is_current:
            try:
                self._update(kept)
            except ValueError:  # it has outgrown its workspace, or a new plan will say the same
                if self._buffers:
                    raise
                kept = None
        if kept is None:
            kept = self._plans[key] = _Kept(self._make(layer, options, workspace), self._executes())
        return kept.plan

    def _make(self, layer: Layer, options: Options, workspace: Tensor) -> tl.Plan:
        if layer[0].device != self._device:
            raise ValueError(
                f"q is on {layer[0].device}, but float_workspace_buffer is on {self._device}. "
                "Make the wrapper with a workspace on q's device."
            )
        arguments: dict[str, Any] = self._batch() | options._asdict() | {"capacity": self._capacity}
        fits = workspace.is_contiguous() and workspace.nbytes >= tl.workspace_bytes(
            *layer, **arguments
        )
        return tl.plan(*layer, **arguments, workspace=workspace if fits else None)

    def _update(self, kept: _Kept) -> None:
        kept.plan.update(**self._batch())
        kept.is_current = self._executes()

    def _batch(self) -> dict[str, Any]:
        return {
            "block_table": self._table.indices,
            "seq_lens": self.seq_lens,
            "page_indptr": self._table.indptr,
            "cu_seqlens_q": self._table.qo_indptr,
        }

    def _executes(self) -> bool:
        return self._device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def graph_buffers(**buffers: Tensor | None) -> Table:
    """The constructor's arguments, by their names there, in the order of a `Table`."""
    for name, buffer in buffers.items():
        if not isinstance(buffer, Tensor):
            raise ValueError(f"{name} is {buffer!r}, but use_cuda_graph needs it. Give a tensor.")
    given: Any = buffers.values()
    return Table(*given)
