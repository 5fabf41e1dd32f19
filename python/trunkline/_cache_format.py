"""The dtype and device of a cache, and views of its memory."""

import re
import sys
from typing import Any

import numpy as np

from trunkline._arrays import FLOAT8, Array, numpy_dtype

_DTYPES = ("float16", "bfloat16", "float32", FLOAT8)


def read_dtype(dtype: Any) -> str:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in _DTYPES:
        raise TypeError(f"dtype is {dtype!r}. Give one of {', '.join(_DTYPES)}.")
    return name


def read_gpu(device: object) -> int | None:
    match = re.fullmatch(r"cpu(?::0)?|cuda(?::(\d{1,4}))?", str(device))
    if match is None:
        raise ValueError(f"device is {device!r}. Give 'cpu', 'cuda' or a GPU such as 'cuda:1'.")
    if match[0] != "cuda":
        return None if match[1] is None else int(match[1])
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0


def device_name(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


def names_torch(dtype: object, device: object) -> bool:
    return any(type(each).__module__ == "torch" for each in (dtype, device))


def view_bits(bits: Any, dtype: str, as_tensor: bool) -> Array:
    """The extension's integers as the cache's dtype."""
    if not as_tensor:
        return np.asarray(bits).view(numpy_dtype(dtype))
    torch = sys.modules.get("torch")
    if torch is None:
        raise RuntimeError("A view of a cache on a GPU is a tensor. Import torch first.")
    return torch.from_dlpack(bits).view(getattr(torch, dtype))
