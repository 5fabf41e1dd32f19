"""How every drop-in module turns down a feature that trunkline lacks, or an argument."""

from torch import Tensor


def refuse_for(
    library: str, name: str, value: object, feature: str, neutral: object = None
) -> None:
    """Unless `value` is None or `neutral`, which turn the feature off."""
    if value is not None and ((is_tensor := isinstance(value, Tensor)) or value != neutral):
        raise NotImplementedError(
            f"{name} is {'a tensor' if is_tensor else repr(value)}, but trunkline has no "
            f"{feature}. Pass {neutral!r}, or keep {library} for this layer."
        )


def require_tensor(name: str, indices: object) -> None:
    """trunkline's own calls take lists, but these modules compute with their indices."""
    if not isinstance(indices, Tensor):
        raise TypeError(f"{name} is of type {type(indices).__name__}. Give a tensor of int32.")
