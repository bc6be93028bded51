"""Work on arrays that NumPy does at once, while XLA would compile for each shape."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._index import is_traced


def suits_numpy(x: Any) -> bool:
    """Whether an array is on the host already, and the same after a round trip through NumPy."""
    if is_traced(x) or jnp.issubdtype(x.dtype, jax.dtypes.extended):
        return False
    if isinstance(x, jax.Array) and any(device.platform != "cpu" for device in x.devices()):
        return False
    return not getattr(x, "committed", False) and not getattr(x, "weak_type", False)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """JAX on a CPU adopts such memory, and makes no copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def is_tensor(x: object) -> bool:
    """Whether it is an array of any library."""
    return not isinstance(x, type) and (
        hasattr(x, "__array__") or hasattr(x, "__array_interface__")
    )


def copy_tensor(x: Any) -> np.ndarray:
    """The numbers of another library's array, such as a PyTorch tensor."""
    x = x.detach() if getattr(x, "requires_grad", False) else x
    try:
        return np.asarray(x).copy()
    except TypeError:  # it is on an accelerator, or of a dtype such as bfloat16
        return np.array(jax.dlpack.from_dlpack(x.contiguous() if hasattr(x, "contiguous") else x))
