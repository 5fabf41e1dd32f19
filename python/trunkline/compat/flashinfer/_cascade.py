"""The cascade wrapper."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import trunkline as tl
from trunkline.compat.flashinfer._join import join_levels
from trunkline.compat.flashinfer._options import (
    DataType,
    LayerShape,
    PagedCache,
    check_layout,
    read_dtype,
    refuse,
)
from trunkline.compat.flashinfer._planner import Options, Planner, graph_buffers
from trunkline.compat.flashinfer._table import Table


@dataclass(frozen=True)
class _Step:
    shape: LayerShape
    scoring: dict[str, Any]
    runs: list[tuple[Planner, Options]]


class MultiLevelCascadeAttentionWrapper:
    """Attention over levels of shared pages, from the most shared to each request's own.

    Levels that end on page boundaries become one table, in which the planner finds the sharing.
    Any other level runs on its own, and the states are merged.
    """

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: list[Tensor] | None = None,
        paged_kv_indptr_buf_arr: list[Tensor] | None = None,
        paged_kv_indices_buf_arr: list[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: list[Tensor] | None = None,
    ) -> None:
        if num_levels < 1:
            raise ValueError(f"num_levels is {num_levels}. Give 1 or more.")
        self.is_cuda_graph_enabled = use_cuda_graph
        self._num_levels = num_levels
        self._kv_layout = check_layout(kv_layout)
        self._workspace = float_workspace_buffer
        self._step: _Step | None = None
        device = float_workspace_buffer.device
        if use_cuda_graph:
            levels = self._by_level(
                paged_kv_indptr_buf_arr=paged_kv_indptr_buf_arr,
                paged_kv_indices_buf_arr=paged_kv_indices_buf_arr,
                paged_kv_last_page_len_buf_arr=paged_kv_last_page_len_buf_arr,
                qo_indptr_buf_arr=qo_indptr_buf_arr,
            )
            self._planners = [Planner(device, graph_buffers(**level)) for level in levels]
        else:
            self._planners = [Planner(device) for _ in range(num_levels)]

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffers: list[Tensor]
    ) -> None:
        """Plans hold their own integers, so only the first buffer is used."""
        self._workspace = float_workspace_buffer

    def plan(
        self,
        qo_indptr_arr: list[Tensor],
        paged_kv_indptr_arr: list[Tensor],
        paged_kv_indices_arr: list[Tensor],
        paged_kv_last_page_len: list[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
    ) -> None:
        """Takes one step's tables. `causal` masks the last level; `window_left`, each apart."""
        refuse("pos_encoding_mode", pos_encoding_mode, "positions in a cascade", "NONE")
        q_dtype = read_dtype("q_data_type", q_data_type)
        if q_dtype == torch.float8_e4m3fn:
            refuse("q_data_type", q_dtype, "FP8 output, which a cascade would give", "float16")
        kv_dtype = read_dtype("kv_data_type", kv_data_type or q_dtype)
        arrays = self._by_level(
            paged_kv_indptr_arr=paged_kv_indptr_arr,
            paged_kv_indices_arr=paged_kv_indices_arr,
            paged_kv_last_page_len=paged_kv_last_page_len,
            qo_indptr_arr=qo_indptr_arr,
        )
        levels = [Table(*level.values()) for level in arrays]
        for planner, level in zip(self._planners, levels, strict=True):
            planner.check(level)
        # A graph has to launch the same kernels whether or not a later step's levels would join.
        if len(levels) > 1 and window_left == -1 and not self.is_cuda_graph_enabled:
            levels = join_levels(levels, page_size, causal, self._workspace.device)

        runs = []
        for index, level in enumerate(levels, 1):
            planner = self._planners[index - 1]
            planner.load(level, page_size)
            runs.append((planner, Options(causal and index == len(levels), (window_left, -1))))
        shape = LayerShape(
            self._kv_layout, num_qo_heads, num_kv_heads, head_dim, page_size, q_dtype, kv_dtype
        )
        self._step = _Step(shape, {"scale": sm_scale, "softcap": logits_soft_cap or 0.0}, runs)

    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Tensor:
        """Attention for one layer: [tokens, heads, dim]."""
        step = self._step
        if step is None:
            raise ValueError("run() has no batch. Call plan() first.")
        layer = step.shape.unpack(q, paged_kv_cache)
        plans = [
            planner.plan_for(layer, options, self._workspace) for planner, options in step.runs
        ]
        out = q.new_empty((*q.shape[:2], layer[2].shape[-1]))
        if len(plans) == 1:
            plans[0].run(*layer, **step.scoring, out=out)
            return out
        outs = q.new_empty((len(plans), *out.shape), dtype=torch.float32)
        lses = [
            plan.run(*layer, **step.scoring, out=part, return_lse=True)[1]
            for plan, part in zip(plans, outs, strict=True)
        ]
        tl.merge(outs, torch.stack(lses), out=out)
        return out

    begin_forward = plan
    forward = run

    def _by_level(self, **lists: list[Tensor] | None) -> list[dict[str, Tensor]]:
        levels: list[dict[str, Tensor]] = [{} for _ in range(self._num_levels)]
        for name, tensors in lists.items():
            if tensors is None or len(tensors) != len(levels):
                raise ValueError(
                    f"{name} has {0 if tensors is None else len(tensors)} tensors, but num_levels "
                    f"is {len(levels)}. Give one for each level."
                )
            for level, tensor in zip(levels, tensors, strict=True):
                level[name] = tensor
        return levels
