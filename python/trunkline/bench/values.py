"""Random inputs, and how far an output may be from its fp64 reference."""

import math
from functools import cache
from typing import Any

import numpy as np

from trunkline._arrays import FLOAT8, numpy_dtype
from trunkline.bench.arrays import Array, Arrays, HostArray

DTYPES = {name: numpy_dtype(name) for name in ("bfloat16", "float16", "float32")}
# A few times what rounding costs, and less than losing one page in a thousand would. FP8 tensor
# cores take weights of four bits, whose rounding alone costs up to 3.6%.
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 5e-5, FLOAT8: 6e-2}
NOISE_PERIOD = 1_000_003


def noise(arrays: Arrays, shape: tuple[int, ...], dtype: np.dtype[Any], seed: int) -> Array:
    """Normal values that repeat, which is far quicker. A prime period keeps tokens distinct."""
    array, count = arrays.empty(shape, dtype), math.prod(shape)
    flat, values = array.reshape(-1), arrays.adopt(_normal(dtype, seed)[:count])
    for start in range(0, count, NOISE_PERIOD):
        flat[start : start + NOISE_PERIOD] = values[: count - start]
    return array


@cache
def _normal(dtype: np.dtype[Any], seed: int) -> HostArray:
    return np.random.default_rng(seed).standard_normal(NOISE_PERIOD, np.float32).astype(dtype)


def worst_error(out: Array, reference: Array) -> float:
    """The relative L2 error of the worst token of [..., heads, dim]; infinite if any is NaN."""
    wrong = ((out - reference) ** 2).sum((-2, -1))
    worst = math.sqrt((wrong / (reference**2).sum((-2, -1))).max())
    return math.inf if math.isnan(worst) else worst
