"""Which stacks and banks lie around each leaf of a tree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from ..tree import KeyPath, layers_of
from .bank import Bank
from .stack import Stack

LAYERS = (jax.tree_util.GetAttrKey("_layers"),)


class Level(NamedTuple):
    """One Stack, and so one leading axis of the arrays in it."""

    path: KeyPath
    size: int
    in_bank: bool  # its layers are a bank's entries of one shape


Levels = tuple[Level, ...]


def rebuild(
    tree: PyTree,
    on_leaf: Callable[[KeyPath, object], object],
    on_stack: Callable[[Level, Stack[PyTree]], object],
    path: KeyPath = (),
) -> PyTree:
    """Replaces the outermost stacks, and the leaves that are in none."""

    def visit(path: KeyPath, node: object, in_bank: bool = False) -> Any:
        if isinstance(node, Stack):
            return on_stack(Level(path, len(node), in_bank), node)
        if not isinstance(node, Bank):
            return on_leaf(path, node)
        group = lambda own, x: visit(path + own, x, True)
        return jax.tree.map_with_path(group, node, is_leaf=lambda x: isinstance(x, Stack))

    is_leaf = lambda x: isinstance(x, (Stack, Bank))
    return jax.tree.map_with_path(lambda own, x: visit(path + own, x), tree, is_leaf=is_leaf)


def survey(tree: PyTree) -> tuple[dict[KeyPath, Levels], list[Levels]]:
    """The levels around each leaf, and around and including each bank's groups, in order."""
    leaves: dict[KeyPath, Levels] = {}
    groups: list[Levels] = []

    def walk(tree: PyTree, path: KeyPath, levels: Levels) -> None:
        def on_stack(level: Level, stack: Stack[PyTree]) -> None:
            if level.in_bank:
                groups.append((*levels, level))
            walk(layers_of(stack), level.path + LAYERS, (*levels, level))

        rebuild(tree, lambda path, _: leaves.__setitem__(path, levels), on_stack, path)

    walk(tree, (), ())
    return leaves, groups


def entry_levels(levels: tuple[Any, ...]) -> tuple[Any, ...]:
    """The levels down to the innermost bank, which pick the entry that a leaf belongs to."""
    while levels and not levels[-1].in_bank:
        levels = levels[:-1]
    return levels
