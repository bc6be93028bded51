"""Separates a pytree's arrays from everything else."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


class Skeleton(NamedTuple):
    """A pytree without its arrays. None is never a leaf, so it marks where an array belongs."""

    treedef: Any
    leaves: tuple[Any, ...]

    def fill(self, arrays: Iterable[object]) -> PyTree:
        arrays = iter(arrays)
        return self.treedef.unflatten([next(arrays) if x is None else x for x in self.leaves])


def split(
    tree: PyTree, is_array: Callable[[object], bool] = eqx.is_array
) -> tuple[list[Array], Skeleton]:
    leaves, treedef = jax.tree.flatten(tree)
    arrays, others = [], []
    for leaf in leaves:
        if is_array(leaf):
            arrays.append(leaf)
            others.append(None)
        else:
            others.append(leaf)
    return arrays, Skeleton(treedef, tuple(others))


def is_array(x: Any) -> bool:
    return eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


def arrays_of(tree: PyTree) -> list[Array]:
    return list(filter(eqx.is_array, jax.tree.leaves(tree)))


def is_key(x: Any) -> bool:
    """Whether it is one random key, typed or raw."""
    if not eqx.is_array(x):
        return False
    typed = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return x.ndim == 0 if typed else (x.ndim == 1 and x.dtype == jnp.uint32)
