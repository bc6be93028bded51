"""Work on arrays that NumPy does at once, while XLA would compile for each shape."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._index import is_traced


def suits_numpy(x: Any) -> bool:
    """Whether an array is the same after a round trip through NumPy."""
    if is_traced(x) or jnp.issubdtype(x.dtype, jax.dtypes.extended):
        return False
    return not getattr(x, "committed", False) and not getattr(x, "weak_type", False)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """JAX on a CPU adopts such memory, and makes no copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)
