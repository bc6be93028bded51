"""What the layers share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

Initializer = Callable[..., Array]
DType = Any


def promote(dtype: DType, *arrays: ArrayLike | None) -> list[Any]:
    """Casts to `dtype`, or without one to the arrays' common floating type."""
    if dtype is None:
        dtype = jnp.result_type(*(x for x in arrays if x is not None))
        if not jnp.issubdtype(dtype, jnp.inexact):
            dtype = jnp.float32
    return [None if x is None else jnp.asarray(x, dtype) for x in arrays]


def optional_dtype(dtype: DType) -> DType:
    """One spelling for each dtype, so that equal layers have equal static fields."""
    return None if dtype is None else jnp.dtype(dtype)


def along_features(parameter: Array, x: Array) -> Array:
    """Lines a parameter up with the last axes of `x`, also under strict rank promotion."""
    return jax.lax.expand_dims(parameter, range(x.ndim - parameter.ndim))


def check_features(layer: Any, x: ArrayLike, expected: int) -> None:
    shape = jnp.shape(x)
    if shape[-1:] != (expected,):
        fix = f"Build the layer for {shape[-1]} features." if shape else "Add a feature axis."
        if expected in shape:
            fix = "Features go last: move that axis to the end with `jnp.moveaxis`."
        raise ValueError(
            f"{type(layer).__name__} expects {expected} features on the last axis, but its input "
            f"has shape {shape}. {fix}"
        )
