"""The masks of an ordinary forward pass, as arguments of `attention`. One serves every layer."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

import trunkline as tl
from trunkline.integrations.transformers._patterns import (
    MaskFunction,
    Pattern,
    read_packing,
    read_pattern,
)

USE_ANOTHER = 'Load the model with attn_implementation="sdpa" or "eager".'
_NOT_A_TENSOR = (
    "This model uses its attention mask outside transformers' attention interface ({}), so "
    f"trunkline cannot run it. {USE_ANOTHER}"
)
_HIDES = -1e4  # the mildest value with which models hide a key in an additive mask


class Mask:
    """What the model passes from our mask function to our attention function.

    There is one even when nothing is padded: a model with attention code of its own would take
    None to mean that every key is visible.
    """

    ndim = 4  # so that transformers takes it for a finished mask

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_A_TENSOR.format(f"attention_mask.{name}"))

    def __getitem__(self, index: object) -> NoReturn:
        raise ValueError(_NOT_A_TENSOR.format("it indexes it"))

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        raise ValueError(_NOT_A_TENSOR.format(f"in {function.__name__}"))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        """All arrays are [batch, seq, heads, dim]."""
        return self._call(q, k, v, options)

    def _call(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        causal, window, chunk = self.pattern
        return tl.attention(q, k, v, causal=causal, window=window, attention_chunk=chunk, **options)


class Padded(Mask):
    """Each row's real tokens are adjacent."""

    def __init__(self, pattern: Pattern, bounds: dict[str, Tensor]) -> None:
        super().__init__(pattern)
        self.bounds = bounds

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        return self._call(q, k, v, options | _moved(self.bounds, q))


class Packed(Mask):
    """Sequences lie end to end."""

    def __init__(self, pattern: Pattern, q_starts: Tensor, k_starts: Tensor) -> None:
        super().__init__(pattern)
        self.starts = {"cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        options = options | _moved(self.starts, q)
        out = self._call(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), options)
        return out.unflatten(0, q.shape[:2])


class Ranges(Mask):
    """Any mask in which each query sees adjacent keys, once those that none sees are left out.

    Neighbouring queries that a causal mask, or no mask, would describe make one request.
    """

    def __init__(self, visible: Tensor) -> None:
        """`visible` is bool [batch, queries, keys]."""
        is_used = visible.any(1)
        self.order = None  # which keys move to the front
        if not _are_adjacent(is_used):
            self.order = is_used.argsort(dim=1, descending=True, stable=True)
            visible = visible.gather(2, self.order[:, None].expand_as(visible))
        if not _are_adjacent(visible):
            raise ValueError(
                "attention_mask has a query whose visible keys are not adjacent, which trunkline "
                f"cannot express. {USE_ANOTHER}"
            )
        first, end = _extent(visible)

        def run_starts(growth: int) -> Tensor:
            starts = torch.ones_like(first, dtype=torch.bool)
            starts[:, 1:] = (first.diff() != 0) | (end.diff() != growth)
            return _offsets(starts)

        causal_runs, plain_runs = run_starts(1), run_starts(0)
        super().__init__(Pattern(causal=len(causal_runs) < len(plain_runs)))
        starts = causal_runs if self.pattern.causal else plain_runs
        last = starts[1:] - 1
        self.requests = {
            "cu_seqlens_q": starts,
            "batch_index": last // visible.shape[1],
            "left_pad": first.flatten()[last],
            "seqused_k": end.flatten()[last],
        }

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        if self.order is not None:
            order = self.order.to(k.device)
            rows = torch.arange(len(order), device=k.device)[:, None]
            k, v = k[rows, order], v[rows, order]
        out = self._call(q.flatten(0, 1), k, v, options | _moved(self.requests, q))
        return out.unflatten(0, q.shape[:2])


def _moved(arrays: dict[str, Tensor], like: Tensor) -> dict[str, Tensor]:
    """A model's layers may lie on several GPUs."""
    return {name: array.to(like.device) for name, array in arrays.items()}


def _extent(flags: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last axis, where the true flags start, and where they end if they are adjacent."""
    first = flags.view(torch.uint8).argmax(-1)
    return first, first + flags.count_nonzero(-1)


def _are_adjacent(flags: Tensor) -> bool:
    rises = (flags[..., 1:] & ~flags[..., :-1]).count_nonzero(-1) + flags[..., 0]
    return bool((rises <= 1).all())


def _offsets(starts: Tensor) -> Tensor:
    """The places of the true flags in the flattened array, and then its size."""
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_mask(
    *,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    **arguments: Any,
) -> Mask:
    """Our entry in transformers' `AttentionMaskInterface`."""
    if isinstance(attention_mask, Mask):  # with a static cache, `generate` has made it already
        return attention_mask
    if packing := read_packing(mask_function):
        within, sequences = packing
        starts = _offsets(sequences.diff(prepend=sequences[:, :1] - 1) != 0)
        return Packed(within, starts, starts)
    pattern = read_pattern(mask_function)
    if pattern is not None and (mask := _padded(pattern, attention_mask, **arguments)):
        return mask
    arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    written_out: Any = masking_utils.sdpa_mask(
        mask_function=mask_function, attention_mask=attention_mask, **arguments
    )
    return Ranges(written_out[:, 0])


def _padded(
    pattern: Pattern,
    is_real: Tensor | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    device: torch.device | str = "cpu",
    **_: object,
) -> Mask | None:
    """None if lengths cannot describe the padding."""
    if pattern.attention_chunk and kv_offset:  # the cache has dropped the first chunk's start
        return None
    is_aligned = pattern != Pattern()  # the last query with the last key
    keys = int(q_offset) + q_length - kv_offset if is_aligned else kv_length
    if keys > kv_length or (keys < kv_length and not pattern.causal):
        return None
    if is_real is None:
        if keys == kv_length:
            return Mask(pattern)
        return Padded(pattern, {"seqused_k": torch.full((batch_size,), keys, device=device)})
    whole: Any = masking_utils.prepare_padding_mask(is_real, kv_length, kv_offset)
    real = whole[:, kv_offset : kv_offset + keys].bool().expand(batch_size, -1)
    if keys == kv_length and real.all():
        return Mask(pattern)
    if not _are_adjacent(real):
        return None
    first, end = _extent(real)
    bounds = {"left_pad": first, "seqused_k": end}
    if is_aligned and (end < keys).any():
        bounds["seqused_q"] = (end - (keys - q_length)).clamp(min=0)
    return Padded(pattern, bounds)


def from_tensor(mask: Any, batch: int, queries: int, keys: int) -> Mask:
    """For a mask that the caller or the model wrote out."""
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1] != 1:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask reached the attention layer as {found}, but trunkline takes only "
            f"[batch, 1, queries, keys] there. {USE_ANOTHER}"
        )
    if mask.requires_grad and torch.is_grad_enabled():  # a learnt bias may start as zeros
        raise ValueError(
            "attention_mask requires grad, but trunkline gives a mask no gradient. Pass "
            f"attention_mask.detach(). To learn a bias: {USE_ANOTHER}"
        )
    visible = mask
    if mask.dtype != torch.bool:
        visible = mask == 0
        if not (visible | (mask <= _HIDES)).all():
            raise ValueError(
                "attention_mask holds a bias, which trunkline cannot add to the scores. Pass a "
                f"bool mask, or one of 0 and -inf. For a bias: {USE_ANOTHER}"
            )
    return Ranges(visible[:, 0, :, :keys].expand(batch, queries, keys))
