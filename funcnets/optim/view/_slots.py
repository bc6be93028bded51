"""The leaves of a model that is shown as lists and dicts, and ways to walk such trees."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from ...containers.bank import Bank
from ...containers.roll import Rolled
from ...containers.stack import Stack


@dataclasses.dataclass(frozen=True)
class Place:
    """One row of one parameter."""

    parameter: int  # in the order of `View.paths`
    row: int | None  # None outside all stacks
    frozen: bool


@dataclasses.dataclass(frozen=True)
class Slot:
    """One row of one leaf of a stored tree."""

    leaf: int
    row: int | None = None
    sizes: tuple[int, ...] = ()  # of the leaf's leading axes, as far as they are shown
    place: Place | None = None


@dataclasses.dataclass(frozen=True)
class Column:
    """What is to become one stored leaf: an item for each row shown, or None if that is frozen."""

    items: Sequence[Any]
    sizes: tuple[int, ...]  # of the leading axes

    def first(self) -> Any:
        return next(item for item in self.items if item is not None)


class Unlike(Exception):
    """A tree is not shaped like the parameters, or its layers are not shaped like each other."""


def same_node(places: PyTree, node: PyTree) -> bool:
    if type(places) is not type(node):
        return False
    if isinstance(node, dict):
        return places.keys() == node.keys()
    return not isinstance(node, (list, tuple)) or len(places) == len(node)


def has_layers(tree: PyTree) -> bool:
    return any(map(is_container, jax.tree.leaves(tree, is_container)))


def is_container(node: object) -> bool:
    return _is_container_type(type(node))


@functools.lru_cache(maxsize=1024)  # asking a module's abstract class takes microseconds
def _is_container_type(cls: type) -> bool:
    return issubclass(cls, (Stack, Bank, Rolled))
