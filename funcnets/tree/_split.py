"""Separates a pytree's arrays from everything else."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, PyTree


class Skeleton(NamedTuple):
    """A pytree without its arrays. None is never a leaf, so it marks where an array belongs."""

    treedef: Any
    leaves: tuple[Any, ...]

    def fill(self, arrays: Iterable[Any]) -> PyTree:
        arrays = iter(arrays)
        return self.treedef.unflatten([next(arrays) if x is None else x for x in self.leaves])


def split(tree: PyTree) -> tuple[list[Array], Skeleton]:
    leaves, treedef = jax.tree.flatten(tree)
    arrays, others = [], []
    for leaf in leaves:
        if eqx.is_array(leaf):
            arrays.append(leaf)
            others.append(None)
        else:
            others.append(leaf)
    return arrays, Skeleton(treedef, tuple(others))
