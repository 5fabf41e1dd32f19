"""PyTorch's attention kernels, its matrix products and its public function, behind one signature.

Queries are folded to [requests * group, kv_heads, dim], so that the rows of any run of requests
are a view, and a KV head is read once for all its query heads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from trunkline.bench.forest import Node
from trunkline.bench.race import PUBLIC_ATTENTION

State = tuple[Tensor, Tensor | None]
"""Outputs [rows, kv_heads, dim] and their log-sum-exps [rows, kv_heads], if the kernel has them."""
Attend = Callable[[Tensor, Tensor], State]

aten = torch.ops.aten


@dataclass(frozen=True)
class Kernel(ABC):
    name: str
    op: Callable[..., Any]
    scratch_copies: int = 0
    """The memory that a call may take for itself, in copies of its KV."""

    def batches(self, level: Sequence[Node]) -> list[list[Node]]:
        """Cuts a level into runs of adjacent nodes that one call can take."""
        batches: list[list[Node]] = []
        for node in level:
            last = batches[-1][-1] if batches else None
            if last and last.end == node.first and self._alike(last, node):
                batches[-1].append(node)
            else:
                batches.append([node])
        return batches

    @abstractmethod
    def _alike(self, a: Node, b: Node) -> bool: ...

    @abstractmethod
    def kv_shape(self, batch: Sequence[Node], kv_heads: int, dim: int) -> tuple[int, ...]: ...

    @abstractmethod
    def by_node(self, kv: Tensor, batch: Sequence[Node]) -> Sequence[Tensor]:
        """Views a batch's K or V as [tokens, kv_heads, dim] for each node."""

    @abstractmethod
    def bind(self, q: Tensor, batch: Sequence[Node], group: int) -> Attend:
        """Does ahead of time all that does not depend on K and V."""


class Dense(Kernel):
    """Takes nodes of one shape, head-major."""

    def _alike(self, a: Node, b: Node) -> bool:
        return (a.requests, a.tokens) == (b.requests, b.tokens)

    def kv_shape(self, batch: Sequence[Node], kv_heads: int, dim: int) -> tuple[int, ...]:
        return len(batch), kv_heads, batch[0].tokens, dim

    def by_node(self, kv: Tensor, batch: Sequence[Node]) -> Sequence[Tensor]:
        return kv.transpose(1, 2).unbind()

    def bind(self, q: Tensor, batch: Sequence[Node], group: int) -> Attend:
        q = q.view(len(batch), -1, *q.shape[1:]).transpose(1, 2)
        op, rows = self.op, q.shape[:3]

        def attend(k: Tensor, v: Tensor) -> State:
            out, lse, *_ = op(q, k, v)
            if lse is not None:  # cuDNN adds a last dimension of one
                lse = lse.view(rows).transpose(1, 2).flatten(0, 1)
            return out.transpose(1, 2).flatten(0, 1), lse

        return attend


class Varlen(Kernel):
    """Takes nodes of any shapes, packed end to end."""

    def _alike(self, a: Node, b: Node) -> bool:
        return True

    def kv_shape(self, batch: Sequence[Node], kv_heads: int, dim: int) -> tuple[int, ...]:
        return sum(node.tokens for node in batch), kv_heads, dim

    def by_node(self, kv: Tensor, batch: Sequence[Node]) -> Sequence[Tensor]:
        return kv.split_with_sizes([node.tokens for node in batch])

    def bind(self, q: Tensor, batch: Sequence[Node], group: int) -> Attend:
        rows, tokens = [node.requests * group for node in batch], [node.tokens for node in batch]
        starts = [
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=q.device)
            for lengths in (rows, tokens)
        ]
        lengths, by_row = (*starts, max(rows), max(tokens)), self._lse_by_row(rows, q.device)

        def attend(k: Tensor, v: Tensor) -> State:
            out, lse, *_ = self.op(q, k, v, *lengths)
            return out, by_row(lse)

        return attend

    def _lse_by_row(self, rows: list[int], device: torch.device) -> Callable[[Tensor], Tensor]:
        # [heads, rows], but [rows, heads, 1] from cuDNN in older versions of PyTorch.
        return lambda lse: lse.T if lse.dim() == 2 else lse.squeeze(2)


class PaddedVarlen(Varlen):
    """Its log-sum-exps are [nodes, heads, rows], padded to the most rows of a node or beyond."""

    def _lse_by_row(self, rows: list[int], device: torch.device) -> Callable[[Tensor], Tensor]:
        places = [(node, row) for node, count in enumerate(rows) for row in range(count)]
        node_of, row_of = torch.tensor(places, device=device).T.contiguous()
        return lambda lse: lse[node_of, :, row_of]


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> Any:
    return aten._scaled_dot_product_cudnn_attention(q, k, v, None, compute_log_sumexp=True)


def _flash_varlen(q: Tensor, k: Tensor, v: Tensor, *lengths: Any) -> Any:
    return aten._flash_attention_forward(
        q, k, v, *lengths, dropout_p=0.0, is_causal=False, return_debug_mask=False
    )


def _cudnn_varlen(q: Tensor, k: Tensor, v: Tensor, *lengths: Any) -> Any:
    """Keeps to what PyTorch's own wrapper allows, which the operator does not check."""
    if not hasattr(aten, "_cudnn_attention_forward"):
        raise RuntimeError("this PyTorch has no variable-length cuDNN attention")
    cudnn: Any = torch.backends.cudnn
    version, (*_, max_rows, _) = cudnn.version() or 0, lengths
    if version < (91800 if max_rows > 128 else 92400) or max_rows == 1 or q.shape[-1] > 128:
        raise RuntimeError(f"cuDNN {version} does not take this variable-length batch")
    return aten._cudnn_attention_forward(q, k, v, None, *lengths, compute_log_sumexp=True)


def _efficient(q: Tensor, k: Tensor, v: Tensor) -> Any:
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, None, True)
    return out, lse[..., : q.shape[2]]  # which it pads to a multiple of 32


def _efficient_varlen(q: Tensor, k: Tensor, v: Tensor, *lengths: Any) -> Any:
    out, lse, *_ = aten._efficient_attention_forward(
        q[None],
        k[None],
        v[None],
        None,
        *lengths,
        dropout_p=0.0,
        custom_mask_type=0,
        compute_log_sumexp=True,
    )
    return out[0], lse


def _flash_on_whole_rows(q: Tensor, k: Tensor, v: Tensor) -> Any:
    """The CPU's kernel takes only equal head dims, so all of a latent stands in for V."""
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(q, k, k)
    return out[..., : v.shape[-1]], lse


def _products(q: Tensor, k: Tensor, v: Tensor) -> Any:
    """Beside a latent's rows the scores are small, so little is lost by storing them."""
    if q.is_cpu and not _cpu_multiplies(q.dtype):
        raise RuntimeError(f"this CPU has no matrix product in {q.dtype}")
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    weights = scores.softmax(-1, dtype=torch.float32)
    # Any one weight gives away the sum. Scores are of unit size, so none underflows.
    return weights.to(v.dtype) @ v, scores[..., 0] - weights[..., 0].log()


def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """PyTorch's fallback for 16 bits is so slow that its trial would take minutes."""
    if dtype == torch.float32:
        return True
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", bool)())


def _public(q: Tensor, k: Tensor, v: Tensor) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v), None


# Takes any head dims, but gives no log-sum-exp. Unfused, it widens K and V to fp32 and scales K.
PUBLIC_KERNEL = Dense(PUBLIC_ATTENTION, _public, scratch_copies=4)
CPU_KERNELS: list[Kernel] = [Dense("flash", torch._scaled_dot_product_flash_attention_for_cpu)]
GPU_KERNELS: list[Kernel] = [
    Dense("flash", torch._scaled_dot_product_flash_attention),
    Dense("cuDNN", _cudnn),
    Varlen("flash varlen", _flash_varlen),
    Varlen("cuDNN varlen", _cudnn_varlen),
]
_PRODUCTS = Dense("matmul", _products, scratch_copies=1)
CPU_LATENT_KERNELS: list[Kernel] = [Dense("flash", _flash_on_whole_rows), _PRODUCTS]
# FlashAttention takes neither unequal head dims nor any over 256.
GPU_LATENT_KERNELS: list[Kernel] = [
    _PRODUCTS,
    Dense("cuDNN", _cudnn),
    Dense("efficient", _efficient),
    PaddedVarlen("efficient varlen", _efficient_varlen),
]


def kernels_for(device: str, latent: bool) -> list[Kernel]:
    if device == "cpu":
        return CPU_LATENT_KERNELS if latent else CPU_KERNELS
    return GPU_LATENT_KERNELS if latent else GPU_KERNELS
