"""Which of trunkline's masks a mask function of transformers stands for.

transformers hands a mask over as a tree of closures. Each is known by its code, and its
parameters are the variables that it closes over.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import masking_utils

MaskFunction = Callable[..., Any]


class Pattern(NamedTuple):
    """The mask options of `attention` and `plan`."""

    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    attention_chunk: int = 0

    @property
    def is_local(self) -> bool:
        return self.window != (-1, -1) or self.attention_chunk != 0


def _code(factory: Any, *arguments: object) -> object:
    return factory(*arguments).__code__


_ALL_OF = _code(masking_utils.and_masks)
_ANY_OF = _code(masking_utils.or_masks)
_WINDOW = _code(masking_utils.sliding_window_overlay, 1)
_TWO_SIDED_WINDOW = _code(masking_utils.sliding_window_bidirectional_overlay, 1)
_CHUNK = _code(masking_utils.chunked_overlay, 1, None)
_BLOCKS = _code(masking_utils.blockwise_overlay, None)
_PACKED = _code(masking_utils.packed_sequence_mask_function, None)
_BY_POSITION = _code(masking_utils.remap_positions_for_packed_sequence, None, None)


def _variables(function: MaskFunction, code: object) -> dict[str, Any]:
    """What the function closes over, or nothing unless it has this code."""
    if getattr(function, "__code__", None) is not code:
        return {}
    values = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, values, strict=True))


def read_pattern(function: MaskFunction) -> Pattern | None:
    """None for a mask that no options describe."""
    if function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if found := _variables(function, _ALL_OF):
        overlay, *rest = found["mask_functions"]
        base = read_pattern(rest[0]) if len(rest) == 1 else None
        return None if base is None or base.is_local else _narrowed(base, overlay)
    if found := _variables(function, _ANY_OF):
        first, *others = found["mask_functions"]
        return read_pattern(first) if all(map(_has_no_block, others)) else None
    return None


def _narrowed(base: Pattern, overlay: MaskFunction) -> Pattern | None:
    if found := _variables(overlay, _WINDOW):
        return base._replace(window=(found["sliding_window"] - 1, -1))
    if found := _variables(overlay, _TWO_SIDED_WINDOW):
        return base._replace(window=(found["sliding_window"], found["sliding_window"]))
    if found := _variables(overlay, _CHUNK):
        return base._replace(attention_chunk=found["chunk_size"])
    return None


def _has_no_block(overlay: MaskFunction) -> bool:
    """Whether this is the overlay for images, in a text that has none."""
    found = _variables(overlay, _BLOCKS)
    return bool(found and (found["block_sequence_ids"] < 0).all())


def read_packing(function: MaskFunction) -> tuple[Pattern, Any] | None:
    """For sequences packed into rows: the pattern within each, and each token's sequence."""
    parts = _variables(function, _ALL_OF).get("mask_functions", ())
    if len(parts) != 2:
        return None
    within, packed = _variables(parts[0], _BY_POSITION), _variables(parts[1], _PACKED)
    pattern = read_pattern(within["mask_function"]) if within and packed else None
    if pattern is None or pattern.attention_chunk:  # whose edges depend on the first position
        return None
    return pattern, packed["packed_sequence_mask"]
