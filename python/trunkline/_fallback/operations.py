"""`merge` and `append` in PyTorch's operations."""

import math

import numpy as np
import torch
from torch import Tensor

from trunkline._arguments import Group
from trunkline._arrays import Array
from trunkline._fallback import checks
from trunkline._fallback.batches import to_device
from trunkline._fallback.caches import scatter


def merge(outs: Tensor, lses: Tensor, out: Tensor | None) -> tuple[Tensor, Tensor]:
    checks.require("outs", outs, outs.device)
    checks.require_rank("outs", outs, "parts", "tokens", "heads", "dim")
    checks.require("lses", lses, outs.device, outs.shape[:-1], (torch.float32,))
    out = outs.new_empty(outs.shape[1:]) if out is None else out
    checks.require("out", out, outs.device, outs.shape[1:])
    is_empty = lses.isinf()
    lses = lses.masked_fill(is_empty, -math.inf)
    parts = (outs * lses.softmax(0)[..., None]).masked_fill_(is_empty[..., None], 0)
    return out.copy_(parts.sum(0)), lses.logsumexp(0)


def append(new: Group, caches: Group, slots: Array, scales: Group, rotary: Group) -> None:
    checks.refuse_scales(k_scale=scales[0], v_scale=scales[1])
    checks.refuse_rotary(rotary)
    (k, v), (k_cache, v_cache) = new, caches
    device = k_cache.device
    checks.refuse_capture(device)
    slots = np.asarray(slots.cpu() if isinstance(slots, Tensor) else slots)
    if slots.size and (slots.ndim != 1 or slots.dtype.kind != "i"):
        raise ValueError(f"slots is {slots.dtype} of shape {slots.shape}. Give it int [tokens].")
    checks.require("k_cache", k_cache, device)
    checks.require_rank("k_cache", k_cache, "pages", "page_size", "kv_heads", "qk_dim")
    checks.require("v_cache", v_cache, device)
    checks.require("v_cache", v_cache, device, k_cache.shape[:-1] + v_cache.shape[-1:])
    for name, rows, cache in (("k", k, k_cache), ("v", v, v_cache)):
        checks.require(name, rows, device, (slots.size, *cache.shape[2:]))
    if (last := slots.max(initial=-1)) >= (count := math.prod(k_cache.shape[:2])):
        raise ValueError(f"slots has {last}, but the caches have {count} slots. Make them larger.")
    writes = [(k, k_cache)] + ([] if checks.is_latent(*new, *caches) else [(v, v_cache)])
    tokens = np.flatnonzero(slots >= 0)
    places, kept = to_device(slots[tokens].astype(np.int64), device), to_device(tokens, device)
    for rows, cache in writes:
        scatter(cache, places, rows[kept])
