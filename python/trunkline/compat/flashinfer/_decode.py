"""The paged decode wrapper."""

from dataclasses import dataclass, replace
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from trunkline.compat.flashinfer._alibi import alibi_slopes, lse_shift
from trunkline.compat.flashinfer._merge import LOG2_E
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
    """What `plan` was given, apart from the table."""

    shape: LayerShape
    o_data_type: torch.dtype
    sm_scale: float | None
    softcap: float
    has_alibi: bool
    window_left: int
    batch_invariant: bool
    requests: int
    q_len_per_req: int


class BatchDecodeWithPagedKVCacheWrapper:
    """Decode over a CSR page table. Pages that requests share are found and read once.

    Arguments that only choose among FlashInfer's kernels (`use_tensor_cores`, `backend`,
    `enable_pdl`) or repeat the table for some of them (`block_tables`, `seq_lens`) have no effect.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
    ) -> None:
        refuse("jit_args", jit_args, "custom attention variants")
        self.device = float_workspace_buffer.device
        self.use_tensor_cores = use_tensor_cores
        self.is_cuda_graph_enabled = use_cuda_graph
        self._kv_layout = check_layout(kv_layout)
        self._workspace = float_workspace_buffer
        self._step: _Step | None = None
        # ALiBi's, by head count. `plan` makes them, since a captured `run` would not fill them in.
        self._slopes: dict[int, Tensor] = {}
        buffers = None
        if use_cuda_graph:
            buffers = graph_buffers(
                paged_kv_indptr_buffer=paged_kv_indptr_buffer,
                paged_kv_indices_buffer=paged_kv_indices_buffer,
                paged_kv_last_page_len_buffer=paged_kv_last_page_len_buffer,
            )
        self._planner = Planner(self.device, buffers)

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        """Plans hold their own integers, so only the first buffer is used."""
        self._workspace = float_workspace_buffer

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DataType | None = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        data_type: DataType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
    ) -> None:
        """Takes one step's table, without waiting for the GPU.

        `fixed_split_size` and `disable_split_kv` exist to make a request's bits independent of its
        batch, so either turns on `batch_invariant`.
        """
        refuse("window_right", window_right, "right window in this wrapper", 0)
        q_dtype = read_dtype("q_data_type", q_data_type or data_type or "float16")
        kv_dtype = read_dtype("kv_data_type", kv_data_type or data_type or q_dtype)
        table = Table(indptr, indices, last_page_len)
        self._planner.check(table)
        self._check_q_len(q_len_per_req)
        step = _Step(
            LayerShape(
                self._kv_layout, num_qo_heads, num_kv_heads, head_dim, page_size, q_dtype, kv_dtype
            ),
            o_data_type=read_dtype("o_data_type", o_data_type or q_dtype),
            sm_scale=sm_scale,
            softcap=logits_soft_cap or 0.0,
            has_alibi=_has_alibi(pos_encoding_mode, logits_soft_cap),
            window_left=window_left,
            batch_invariant=disable_split_kv or (fixed_split_size or 0) > 0,
            requests=table.requests,
            q_len_per_req=q_len_per_req,
        )
        self._planner.load(table, page_size, q_len_per_req, non_blocking)
        self._step = step
        if step.has_alibi and num_qo_heads not in self._slopes:
            self._slopes[num_qo_heads] = alibi_slopes(num_qo_heads, self.device)

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: object,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        """Attention for one layer: [tokens, heads, dim], or (out, lse) with the LSE in base 2."""
        refuse("args", len(args), "custom attention variants, which extra arguments are for", 0)
        refuse("kv_cache_sf", kv_cache_sf, "FP4 cache")
        refuse(
            "skip_softmax_threshold_scale_factor",
            skip_softmax_threshold_scale_factor,
            "approximate softmax",
            0,
        )
        step = self._planned()
        layer = step.shape.unpack(q, paged_kv_cache)
        _check_run(step, q, q_len_per_req, lse if return_lse else None)
        left = step.window_left if window_left is None else window_left
        options = Options(True, (left, -1), step.batch_invariant)
        plan = self._planner.plan_for(layer, options, self._workspace)

        slopes = None
        if step.has_alibi:
            refuse("sinks", sinks, "sinks beside FlashInfer's form of ALiBi")
            slopes = self._slopes.get(q.shape[1])
            if slopes is None:  # only `forward` has asked for them
                slopes = alibi_slopes(q.shape[1], q.device)
        if out is None:
            out = q.new_empty((*q.shape[:2], layer[2].shape[-1]), dtype=step.o_data_type)
        written = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
        is_direct = out.dtype in (written, torch.float32)
        target = out if is_direct else out.new_empty(out.shape, dtype=torch.float32)
        result = plan.run(
            *layer,
            scale=step.sm_scale,
            softcap=step.softcap,
            alibi_slopes=slopes,
            sink_logits=sinks,
            q_scale=q_scale,
            k_scale=k_scale,
            v_scale=v_scale,
            out=target,
            return_lse=return_lse,
        )
        if not is_direct:
            out.copy_(target)
        if not return_lse:
            return out
        if slopes is not None:
            result[1].add_(lse_shift(slopes, self._planner.seq_lens, step.q_len_per_req))
        return out, torch.mul(result[1], LOG2_E, out=lse)

    def run_return_lse(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs, return_lse=True)

    # FlashInfer's older names. There, `forward` takes the options anew, defaults included.

    begin_forward = plan

    def _forward(
        self,
        return_lse: bool,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        self._step = replace(
            self._planned(),
            sm_scale=sm_scale,
            softcap=logits_soft_cap or 0.0,
            has_alibi=_has_alibi(pos_encoding_mode, logits_soft_cap),
            window_left=window_left,
        )
        scales: Any = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
        return self.run(q, paged_kv_cache, **scales, return_lse=return_lse)

    forward = partialmethod(_forward, False)
    forward_return_lse = partialmethod(_forward, True)

    def end_forward(self) -> None:
        """There is nothing to release."""

    def _planned(self) -> _Step:
        if self._step is None:
            raise ValueError("run() has no batch. Call plan() first.")
        return self._step

    def _check_q_len(self, q_len_per_req: int) -> None:
        if q_len_per_req < 1:
            raise ValueError(f"q_len_per_req is {q_len_per_req}. Give 1 or more.")
        if self.is_cuda_graph_enabled and self._step and self._step.q_len_per_req != q_len_per_req:
            raise ValueError(
                f"q_len_per_req is {q_len_per_req}, but with use_cuda_graph the first plan() fixed "
                f"it at {self._step.q_len_per_req}. Use a wrapper for each value."
            )


def _has_alibi(pos_encoding_mode: str, logits_soft_cap: float | None) -> bool:
    if pos_encoding_mode != "ALIBI":
        refuse("pos_encoding_mode", pos_encoding_mode, "rotation of keys as they are read", "NONE")
        return False
    refuse("logits_soft_cap", logits_soft_cap, "cap on scores that have ALiBi's bias", 0)
    return True


def _check_run(step: _Step, q: Tensor, q_len_per_req: int | None, lse: Tensor | None) -> None:
    if q_len_per_req not in (None, step.q_len_per_req):
        raise ValueError(
            f"q_len_per_req is {q_len_per_req}, but plan() had {step.q_len_per_req}. Pass it there."
        )
    if len(q) != step.requests * step.q_len_per_req:
        raise ValueError(
            f"q has {len(q)} tokens, but plan() had {step.requests} requests with a q_len_per_req "
            f"of {step.q_len_per_req}. Plan this step's batch."
        )
    if lse is not None and (lse.shape, lse.dtype, lse.device) != (
        q.shape[:2],
        torch.float32,
        q.device,
    ):
        raise ValueError(
            f"lse is {lse.dtype} {list(lse.shape)} on {lse.device}. Give float32 "
            f"{list(q.shape[:2])} on {q.device}."
        )


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The wrapper with `use_cuda_graph=True`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)
