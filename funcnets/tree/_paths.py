"""Key paths, and one level of a pytree at a time."""

from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

KeyPath = tuple[Hashable, ...]  # as `jax.tree.leaves_with_path` gives


def show_path(root: str, path: KeyPath) -> str:
    return f"`{root}{jax.tree_util.keystr(path)}`"


def by_path(tree: PyTree) -> dict[KeyPath, Any]:
    return dict(jax.tree.leaves_with_path(tree))


def holding(container: eqx.Module, child: object) -> Any:
    """A container with another value in its one field that is not static."""
    return jax.tree.structure(container, lambda x: x is not container).unflatten([child])


def one_level(node: object) -> tuple[list[Any], Any]:
    return jax.tree.flatten(node, lambda x: x is not node)


def children_of(node: object) -> list[Any]:
    return one_level(node)[0]
