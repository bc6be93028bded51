"""Which stacks and banks lie around each leaf of a tree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PyTree

from ..containers import Bank
from ..loops import Stack

Path = tuple[Any, ...]
LAYERS = (jax.tree_util.GetAttrKey("_layers"),)


class Level(NamedTuple):
    """One Stack, and so one leading axis of the arrays in it."""

    path: Path
    size: int
    in_bank: bool  # its layers are a bank's entries of one shape


Levels = tuple[Level, ...]


def rebuild(
    tree: PyTree,
    on_leaf: Callable[[Path, Any], Any],
    on_stack: Callable[[Level, Stack[Any]], Any],
    path: Path = (),
) -> PyTree:
    """Replaces the outermost stacks, and the leaves that are in none."""

    def visit(path: Path, node: Any, in_bank: bool = False) -> Any:
        if isinstance(node, Stack):
            return on_stack(Level(path, len(node), in_bank), node)
        if not isinstance(node, Bank):
            return on_leaf(path, node)
        group = lambda own, x: visit(path + own, x, True)
        return jax.tree.map_with_path(group, node, is_leaf=lambda x: isinstance(x, Stack))

    is_leaf = lambda x: isinstance(x, (Stack, Bank))
    return jax.tree.map_with_path(lambda own, x: visit(path + own, x), tree, is_leaf=is_leaf)


def survey(tree: PyTree) -> tuple[dict[Path, Levels], list[Levels]]:
    """The levels around each leaf, and around and including each bank's groups, in order."""
    leaves: dict[Path, Levels] = {}
    groups: list[Levels] = []

    def walk(tree: PyTree, path: Path, levels: Levels) -> None:
        def on_stack(level: Level, stack: Stack[Any]) -> None:
            if level.in_bank:
                groups.append((*levels, level))
            walk(stack._layers, level.path + LAYERS, (*levels, level))

        rebuild(tree, lambda path, _: leaves.__setitem__(path, levels), on_stack, path)

    walk(tree, (), ())
    return leaves, groups


def entry_levels(levels: tuple[Any, ...]) -> tuple[Any, ...]:
    """The levels down to the innermost bank, which pick the entry that a leaf belongs to."""
    while levels and not levels[-1].in_bank:
        levels = levels[:-1]
    return levels


def by_path(tree: PyTree) -> dict[Path, Any]:
    return dict(jax.tree.leaves_with_path(tree))


def holding(container: eqx.Module, child: Any) -> Any:
    """A container with another value in its one field that is not static."""
    return jax.tree.structure(container, lambda x: x is not container).unflatten([child])
