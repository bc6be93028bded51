"""Indexing that never clamps."""

from typing import Any

import equinox as eqx
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Int

TAKE = "_gather"  # how a lookup shows in a trace


def is_traced(*values: object) -> bool:
    return any(isinstance(x, Tracer) for x in values)


def is_symbolic(size: Any) -> bool:
    """Whether a size is left open, for `jax.export`."""
    return jax.export.is_symbolic_dim(size)


def choose(chosen: Any, x: Any, y: Any) -> Array:
    """`jnp.where` with the condition on the leading axes."""
    return jnp.where(jax.lax.expand_dims(chosen, range(jnp.ndim(chosen), jnp.ndim(x))), x, y)


def check_index(
    index: Any, size: int, what: str, *, from_end: bool = False
) -> Int[ArrayLike, "..."]:
    """Checks an integer, or an array of them, as far as it is known.

    With `from_end`, negative indices count from the end, as in a list.
    """
    if not is_traced(index):
        index = np.asarray(index)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"An index into {what} must be an integer, but got {index.dtype}.")
    lowest = -size if from_end else 0
    index = jnp.asarray(index) if is_symbolic(size) else index
    if is_traced(index) and size > 0:
        if index.dtype.itemsize < 4:  # `size` itself may not fit
            index = index.astype(jnp.int32)
        return jnp.where(index < 0, index + size, index) if from_end else index
    bad = [index] if is_traced(index) else index[(index < lowest) | (index >= size)]
    if len(bad):
        fix = f"Use an index from {lowest} to {size - 1}." if size else "It is empty."
        raise IndexError(f"Index {bad[0]} is out of range for {what}. {fix}")
    return index.astype(np.int32) % np.int32(size or 1)


def take(arrays: list[Array], index: Int[ArrayLike, "..."], size: int, what: str) -> list[Array]:
    """`array[index]` for each array, given an index from `check_index`.

    A traced index out of range gives NaN. Where some array cannot hold NaN, it raises instead.
    """
    if is_traced(index) and not all(map(eqx.is_inexact_array, arrays)):
        index = refuse_outside(index, size, what)
    return _gather(arrays, index)


def refuse_outside(index: Any, size: int, what: str) -> Int[Array, "..."]:
    """`index`, which raises at run time where it is used, if it is out of range."""
    outside = (index < 0) | (index >= size)
    return eqx.error_if(index, outside, f"A traced index is out of range for {what}.")


def watch_outside(index: ArrayLike, size: int, what: str) -> None:
    """Raises at run time for an index that no array depends on."""

    def check(index: Array) -> None:
        check_index(index, size, what)

    jax.debug.callback(check, index)


@jax.jit
def _gather(arrays: list[Array], index: Int[Array, "..."]) -> list[Array]:
    def rows(array: Array) -> Array:
        mode = "fill" if eqx.is_inexact_array(array) else "clip"
        sharding = _sharding_of_rows(array, index)
        return array.at[index].get(mode=mode, wrap_negative_indices=False, out_sharding=sharding)

    return [rows(array) for array in arrays]


def _sharding_of_rows(array: Array, index: Array) -> jax.NamedSharding | None:
    """Under explicit sharding, JAX leaves this to the caller. The index's axes come first."""
    of_array, of_index = (jax.typeof(x).sharding for x in (array, index))
    if not any((*of_array.spec, *of_index.spec)):
        return None
    used = set(jax.tree.leaves(tuple(of_index.spec)))
    rest = (x if used.isdisjoint(jax.tree.leaves(x)) else None for x in tuple(of_array.spec)[1:])
    mesh = of_index.mesh if any(of_index.spec) else of_array.mesh
    return jax.NamedSharding(mesh, jax.P(*of_index.spec, *rest))
