"""PyTorch at its best, on unpaged KV: per request, and as a cascade over the forest's levels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from trunkline.bench import torch_kernels
from trunkline.bench.arrays import Array
from trunkline.bench.decode import Decode
from trunkline.bench.devices import Device, Sweep, copies_for
from trunkline.bench.forest import Node
from trunkline.bench.race import CASCADE, CannotRun, Contestant, fastest
from trunkline.bench.tensors import as_tensor
from trunkline.bench.torch_kernels import Attend, Kernel, State
from trunkline.bench.values import DTYPES

# Leaves room for trunkline's cache, the other peer, and a second form of this one on trial.
SHARE_OF_MEMORY = 0.2
# A kernel that needs more calls than this for a level cannot beat one that needs a single call.
MAX_CALLS_ON_TRIAL = 8


@dataclass(frozen=True)
class Level:
    sweep: Sweep
    attend: Callable[[int], list[State]]
    """Runs on one copy of the KV. The states cover all rows, in order."""
    kernel: str


def enter_peer(name: str, case: Decode, device: Device) -> Contestant:
    if name == CASCADE:
        levels, sources = case.forest.levels(), {node: [node] for node in case.forest.nodes}
    else:
        paths = enumerate(case.forest.paths())
        sources = {Node(r, r + 1, sum(n.tokens for n in path), 0): path for r, path in paths}
        levels = [list(sources)]
    # Tensor cores take bfloat16 and float16 at one speed.
    dtypes = list(reversed(DTYPES)) if device.name == "cpu" else [case.dtype]
    peers = [_Peer(case, device, sources, dtype) for dtype in dtypes]
    kernels = torch_kernels.kernels_for(device.name, case.heads.latent)
    try:
        return fastest([partial(peer.enter, levels, kernels) for peer in peers])
    except CannotRun:
        if name == CASCADE:  # its merge needs the log-sum-exps
            raise
    return fastest([partial(peer.enter, levels, [torch_kernels.PUBLIC_KERNEL]) for peer in peers])


class _Peer:
    """A peer in one dtype. `sources` maps each range that it attends to onto the forest's nodes."""

    def __init__(
        self, case: Decode, device: Device, sources: dict[Node, list[Node]], dtype: str
    ) -> None:
        self.case, self.device, self.sources, self.dtype = case, device, sources, dtype
        heads = case.heads
        token_bytes = heads.values_per_token * DTYPES[dtype].itemsize
        self.kv_bytes = sum(node.tokens for node in sources) * token_bytes
        self.copies = copies_for(self.kv_bytes, case.features.most_copies)
        self.group = heads.q_heads // heads.kv_heads
        q = as_tensor(case.q).to(device.name, getattr(torch, dtype))
        q = q.view(-1, heads.kv_heads, self.group, heads.qk_dim)
        self.q = q.transpose(1, 2).flatten(0, 1).contiguous()

    def enter(self, nodes_by_level: list[list[Node]], kernels: list[Kernel]) -> Contestant:
        copies = self.copies + max(kernel.scratch_copies for kernel in kernels)
        if self.kv_bytes * copies > SHARE_OF_MEMORY * self.device.memory_bytes:
            raise CannotRun(f"its unpaged KV ({self.kv_bytes / 1e9:.1f} GB) takes too much memory")
        levels = [self._best_level(nodes, kernels) for nodes in nodes_by_level]

        def attend(copy: int) -> list[Tensor]:
            outs, lses = zip(*(s for level in levels for s in level.attend(copy)), strict=True)
            return list(outs) if len(levels) == 1 else [_merge(outs, lses, len(levels))]

        names = " + ".join(dict.fromkeys(level.kernel for level in levels))
        return Contestant(self._sweep(attend), self._unfold, self.dtype, names)

    def _best_level(self, nodes: list[Node], kernels: list[Kernel]) -> Level:
        allowed = max(MAX_CALLS_ON_TRIAL, min(len(kernel.batches(nodes)) for kernel in kernels))
        builders = [
            partial(self._level, kernel, nodes)
            for kernel in kernels
            if len(kernel.batches(nodes)) <= allowed
        ]
        return builders[0]() if len(builders) == 1 else fastest(builders)

    def _level(self, kernel: Kernel, nodes: list[Node]) -> Level:
        steps: list[Callable[[int], State]] = []
        row = 0
        for batch in kernel.batches(nodes):
            first, end = batch[0].first * self.group, batch[-1].end * self.group
            steps += self._gap(first - row)
            k, v = self._unpaged_kv(kernel, batch)
            steps.append(partial(_on_copy, kernel.bind(self.q[first:end], batch, self.group), k, v))
            row = end
        steps += self._gap(len(self.q) - row)

        def attend(copy: int) -> list[State]:
            return [step(copy) for step in steps]

        return Level(self._sweep(attend), attend, kernel.name)

    def _gap(self, rows: int) -> list[Callable[[int], State]]:
        """The empty state of rows that have no node at a level."""
        out = self.q.new_zeros(rows, self.case.heads.kv_heads, self.case.heads.v_dim)
        lse = out.new_full(out.shape[:2], -math.inf, dtype=torch.float32)
        return [lambda copy: (out, lse)] if rows else []

    def _unpaged_kv(
        self, kernel: Kernel, batch: list[Node]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        case = self.case
        keys = self._unpaged(case.k, kernel, batch)
        if case.heads.latent:
            return keys, [k[..., : case.heads.v_dim] for k in keys]
        return keys, self._unpaged(case.v, kernel, batch)

    def _unpaged(self, paged: Array, kernel: Kernel, batch: list[Node]) -> Sequence[Tensor]:
        @cache
        def gathered(part: Node) -> Tensor:
            return as_tensor(self.case.gather(paged, part))

        copies = self._empty(self.copies, *kernel.kv_shape(batch, *paged.shape[2:]))
        for node, tokens in zip(batch, kernel.by_node(copies[0], batch), strict=True):
            parts = self.sources[node]
            places = tokens.split_with_sizes([part.tokens for part in parts])
            for part, place in zip(parts, places, strict=True):
                place.copy_(gathered(part))
        copies[1:] = copies[0]
        return copies.unbind()

    def _empty(self, *shape: int) -> Tensor:
        # NumPy asks for huge pages and PyTorch does not; the peer gets the memory that we get.
        return as_tensor(self.device.arrays.empty(shape, DTYPES[self.dtype]))

    def _sweep(self, attend: Callable[[int], object]) -> Sweep:
        return self.device.sweep([partial(attend, copy) for copy in range(self.copies)])

    def _unfold(self, outs: list[Tensor]) -> Tensor:
        out = torch.cat(outs).float()
        by_request = out.reshape(-1, self.group, *out.shape[1:])
        return by_request.swapaxes(1, 2).reshape(self.case.out_shape)


def _on_copy(attend: Attend, k: Sequence[Tensor], v: Sequence[Tensor], copy: int) -> State:
    return attend(k[copy], v[copy])


def _merge(outs: tuple[Tensor, ...], lses: tuple[Tensor, ...], levels: int) -> Tensor:
    out, lse = torch.cat(outs), torch.cat(lses)
    weights = lse.view(levels, -1, lse.shape[1], 1).softmax(0).to(out.dtype)
    return out.view(levels, -1, *out.shape[1:]).mul_(weights).sum(0)
