"""A plan that the extension makes on the host, and PyTorch runs on the tensors' device."""

import math
import re

import torch
from torch import Tensor

from trunkline import _arguments, _core
from trunkline._arguments import LAYER_NAMES, SCORING_NAMES, Group
from trunkline._arrays import Array, refuse_gradients
from trunkline._fallback import batches, checks, softmax
from trunkline._fallback.batches import to_device
from trunkline._fallback.caches import is_first_columns, scatter


class FallbackPlan:
    def __init__(self, layer: Group, tables: Group, choices: Group, capacity: object) -> None:
        self._device: torch.device = layer[0].device
        *_, batch_invariant, _ = choices
        checks.refuse_given(batch_invariant=batch_invariant or None)
        checks.refuse_capture(self._device)
        self._layer = self._stand_ins(layer)
        self._has_capacity = capacity is not None
        options = _arguments.plan_options(choices, capacity, None)
        self._core = _core.Plan(_arguments.inputs(self._layer), _on_host(tables), options, 0)
        self._schedule(tables)

    def update(self, tables: Group) -> None:
        checks.refuse_capture(self._device)
        self._core.update(_on_host(tables), 0)
        self._schedule(tables)

    def run(self, layer: Group, new: Group | None, scoring: Group, results: Group) -> Array:
        self._check_layer(layer)
        self._check_scoring(scoring)
        q, k_cache, v_cache, q_rope, k_rope_cache = layer
        scale, softcap, _, sink_logits, *_ = scoring
        out, lse, return_lse = results
        shape = (*q.shape[:-1], v_cache.shape[-1])
        if out is not None:
            checks.require("out", out, self._device, shape, (q.dtype, torch.float32))
        if lse is not None:
            checks.require("lse", lse, self._device, shape[:-1], (torch.float32,))
        if new is not None:
            self._append(layer, new)

        whole_q = (q if q_rope is None else torch.cat([q, q_rope], -1)).flatten(0, -3).float()
        whole_q = whole_q * (whole_q.shape[-1] ** -0.5 if scale is None else scale)
        caches = k_cache, v_cache, k_rope_cache
        found = softmax.attend(self._batches, whole_q, caches, softcap, sink_logits)
        out = (q.new_empty(shape) if out is None else out).copy_(found[0].view(shape))
        if lse is None and not return_lse:
            return out
        lse = q.new_empty(shape[:-1], dtype=torch.float32) if lse is None else lse
        return out, lse.copy_(found[1].view(shape[:-1]))

    def check(self, stream: int) -> None:
        """A bad value has raised already, since the host has read them all."""

    def stats(self, stream: int) -> _core.PlanStats:
        return _core.stats_for_torch(self._core.stats(0), len(self._batches))

    def describe(self, stream: int) -> str:
        work = f": PyTorch's operations on {self._device}, batches: {len(self._batches)}"
        return re.sub(": .*", work, self._core.describe(0), count=1)

    def _stand_ins(self, layer: Group) -> Group:
        """Arrays on the host with the layer's shapes and dtypes, and the memory of one row."""
        rows: list[Tensor | None] = []
        for name, tensor in zip(LAYER_NAMES, layer, strict=True):
            if tensor is None and "rope" in name:
                rows.append(None)
                continue
            checks.require(name, tensor, self._device)
            row = torch.empty(tensor.shape[-1:], dtype=tensor.dtype, device="cpu")
            if name == "v_cache" and rows[1] is not None and is_first_columns(tensor, layer[1]):
                row = rows[1][: len(row)]
            rows.append(row)
        return tuple(
            None if row is None else row.expand(tensor.shape)
            for row, tensor in zip(rows, layer, strict=True)
        )

    def _schedule(self, tables: Group) -> None:
        ranges = batches.Ranges(self._core)
        self._tokens = self._core.stats(0).query_tokens
        self._may_be_padded = self._has_capacity and tables[2] is not None
        self._batches = batches.make_batches(ranges, self._budget(), self._device)
        has_slot = ranges.own_slot >= 0
        self._new_tokens = to_device(ranges.token[has_slot], self._device)
        self._new_slots = to_device(ranges.own_slot[has_slot], self._device)

    def _budget(self) -> batches.Budget:
        q, k_cache, v_cache, q_rope, _ = self._layer
        (q_heads, qk_dim), (kv_heads, v_dim) = q.shape[-2:], v_cache.shape[-2:]
        qk_dim += 0 if q_rope is None else q_rope.shape[-1]
        return batches.Budget(
            batches.CPU_VALUES if self._device.type == "cpu" else batches.ACCELERATOR_VALUES,
            q_heads,
            row_values=q_heads * (qk_dim + v_dim),
            key_values=kv_heads * (qk_dim + (0 if is_first_columns(v_cache, k_cache) else v_dim)),
        )

    def _check_layer(self, layer: Group) -> None:
        checks.refuse_capture(self._device)
        q = layer[0]
        checks.require("q", q, self._device)
        for name, tensor, planned in zip(LAYER_NAMES, layer, self._layer, strict=True):
            if planned is not None:
                first = (planned if "cache" in name else q).shape[:1]
                shape = first + planned.shape[1:]
                checks.require(name, tensor, self._device, shape, (planned.dtype,))
            elif tensor is not None:
                raise ValueError(f"{name} is given, but the plan was made without. Make another.")
        tokens = math.prod(q.shape[:-2])
        if tokens < self._tokens or (tokens > self._tokens and not self._may_be_padded):
            raise ValueError(
                f"q has {tokens} tokens, but the plan is for {self._tokens}. Update the plan."
            )

    def _check_scoring(self, scoring: Group) -> None:
        scale, softcap, alibi_slopes, sink_logits, tree_mask, q_scale, k_scale, v_scale = scoring
        refuse_gradients(SCORING_NAMES, scoring)
        checks.refuse_given(alibi_slopes=alibi_slopes, tree_mask=tree_mask)
        checks.refuse_scales(q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
        if scale is not None and not math.isfinite(scale):
            raise ValueError(f"scale is {scale}. Give a finite value.")
        if not 0 <= softcap < math.inf:
            raise ValueError(f"softcap is {softcap}. Give a finite positive value, or 0 for none.")
        if sink_logits is not None:
            checks.require("sink_logits", sink_logits, self._device, self._layer[0].shape[-2:-1])

    def _append(self, layer: Group, new: Group) -> None:
        q, k_cache, v_cache, _, k_rope_cache = layer
        k, v, k_rope, rotary = new
        checks.refuse_rotary(rotary)
        writes = {"k": (k, k_cache), "v": (v, v_cache), "k_rope": (k_rope, k_rope_cache)}
        if k_rope_cache is None:
            checks.refuse_given(k_rope=writes.pop("k_rope")[0])
        for name, (rows, cache) in writes.items():
            checks.require(name, rows, self._device, q.shape[:-2] + cache.shape[-2:])
        if checks.is_latent(k, v, k_cache, v_cache):
            del writes["v"]
        for rows, cache in writes.values():
            scatter(cache, self._new_slots, rows.flatten(0, -3)[self._new_tokens])


def _on_host(tables: Group) -> Group:
    return _arguments.batch(tuple(x.cpu() if isinstance(x, Tensor) else x for x in tables))
