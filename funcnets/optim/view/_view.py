"""Shows an optimiser the model as plain lists and dicts, and stacks what comes back.

A stored array has leading axes for the stacks around it. Its layers, counted through all those
axes, are its *rows*. `View.show` gives the plain tree, with a `Slot` for each row of each array:

    {"blocks": Stack(w)}  ->  {"blocks": [Slot(leaf=0, row=0), Slot(leaf=0, row=1), ...]}

A part of a tree that is shaped like the parameters, as Adam's `mu` is, is a *copy*. Each slot in a
copy has the `Place` of the parameter that it belongs to. `View.fold` stacks copies again. Where the
layers of a copy differ, as under a mask by index, they stay apart: nothing is lost either way.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
import optax
from jaxtyping import Bool, PyTree

from ...containers import survey
from ...containers.bank import Bank, directory_of, groups_of
from ...containers.roll import placed_parts
from ...containers.stack import Stack
from ...tree import KeyPath, children_of, layers_of, one_level, reveal
from ._fold import Describe, Folder
from ._slots import Place, Slot, Unlike, is_container, same_node

SAMPLE_SIZES = 2, 3
Sampled = Literal["all", "banks"]


class View:
    """All layers, or of the long stacks that are `sampled`, only the first `sample`.

    The frozen layers of an array are shown as None, as an array that is frozen whole is. A sample
    stands for any layers, and so leaves none out.
    """

    def __init__(
        self,
        parameters: PyTree,
        unfrozen: Mapping[KeyPath, Bool[np.ndarray, "*layers"]],
        sample: int | None = None,
        sampled: Sampled = "all",
    ):
        # No arrays: the recursive functions below keep a view until the next garbage collection.
        self._structure = jax.tree.map(lambda _: 0, parameters)
        self.sample, self._only_banks = sample, sampled == "banks"
        levels = survey(parameters)[0]
        self.paths = list(levels)
        shown = lambda own: tuple(self._count(level.size, level.in_bank) for level in own)
        self.sizes = list(map(shown, levels.values()))  # of each parameter's leading axes
        whole = [tuple(level.size for level in own) for own in levels.values()]
        self.shortened = {i for i, sizes in enumerate(whole) if sizes != self.sizes[i]}
        self._unfrozen = {
            i: unfrozen[path].ravel()
            for i, path in enumerate(self.paths)
            if path in unfrozen and i not in self.shortened
        }

    @functools.cached_property
    def places(self) -> PyTree:
        """The plain parameters, with a Place for each."""

        def place(slot: Slot) -> Place:
            unfrozen = self._unfrozen.get(slot.leaf)
            frozen = unfrozen is not None and not unfrozen[slot.row]
            return Place(slot.leaf, slot.row, frozen)

        return self._plain(self._structure, place)

    def show(self, tree: PyTree) -> PyTree:
        """`tree` as lists and dicts, with Slots that number its leaves."""

        def placed(place: Place, part: PyTree) -> PyTree:
            own = lambda slot: Slot(slot.leaf, slot.row, slot.sizes, place)
            return None if place.frozen else jax.tree.map(own, part)

        return self.map_copies(
            lambda _, copy: _zip(placed, self.places, copy), self._plain(tree, lambda slot: slot)
        )

    def show_alike(self, copy: PyTree) -> PyTree:
        """What `fold` gave, as lists and dicts, with each Column's first item in all its rows."""
        items = [column.first() for column in jax.tree.leaves(copy)]
        plain = self._plain(copy, lambda slot: items[slot.leaf])
        if not self._unfrozen:
            return plain
        return _zip(lambda place, part: None if place.frozen else part, self.places, plain)

    def map_copies(self, f: Callable[[KeyPath, PyTree], object], plain: PyTree) -> PyTree:
        """Replaces each copy by `f(path, copy)`."""

        def visit(path: KeyPath, node: object) -> Any:
            if self.is_copy(node):
                return f(path, node)
            inner = lambda key, child: child if child is node else visit(path + key, child)
            return jax.tree.map_with_path(inner, node, is_leaf=lambda x: x is not node)

        return visit((), plain)

    def is_copy(self, node: object) -> bool:
        def check(_: Place, part: PyTree) -> PyTree:
            # A chain's states are no copy of a tuple of arrays, though they are as many.
            if any(map(_is_optax_state, jax.tree.leaves(part, _is_optax_state))):
                raise Unlike
            return part

        try:
            return not _is_absent(node) and _zip(check, self.places, node) is not None
        except Unlike:
            return False

    def owners(self, copy: PyTree) -> set[KeyPath]:
        """The parameters that a copy holds something for."""
        found: set[int] = set()

        def note(place: Place, part: PyTree) -> PyTree:
            found.update([place.parameter] if jax.tree.leaves(part) else [])
            return part

        _zip(note, self.places, copy)
        return {self.paths[i] for i in found}

    def fold(self, copy: PyTree, describe: Describe) -> PyTree:
        """A copy, or a prefix of one, stored as the parameters are, with Columns for leaves."""
        return Folder(describe, self._count).fold(self._structure, [(self.places, copy)], ())

    def _count(self, size: int, in_bank: bool) -> int:
        is_long = size > max(SAMPLE_SIZES) and (in_bank or not self._only_banks)
        return self.sample if self.sample and is_long else size

    def _plain(self, tree: PyTree, on_slot: Callable[[Slot], Any]) -> PyTree:
        def rows_of(tree: PyTree, rows: Sequence[int | None], sizes: tuple[int, ...]) -> list[Any]:
            leaves, treedef = jax.tree.flatten(tree, is_container)
            columns = [column(leaf, rows, sizes) for leaf in leaves]
            return [treedef.unflatten([own[k] for own in columns]) for k in range(len(rows))]

        def layers(stack: Any, rows: Any, sizes: Any, in_bank: bool = False) -> list[list[Any]]:
            n = self._count(len(stack), in_bank)
            inner = [(row or 0) * n + i for row in rows for i in range(n)]
            items = rows_of(_as_filtered(layers_of(stack)), inner, (*sizes, n))
            return [items[k * n : (k + 1) * n] for k in range(len(rows))]

        def column(node: PyTree, rows: Sequence[int | None], sizes: tuple[int, ...]) -> list[Any]:
            if isinstance(node, Slot):
                return [on_slot(Slot(node.leaf, row, sizes)) for row in rows]
            if isinstance(node, Stack):
                return layers(node, rows, sizes)
            if isinstance(node, Bank):
                dicts: list[dict[str, Any]] = [{} for _ in rows]
                for group, names in zip(groups_of(node), directory_of(node).members, strict=True):
                    for own, items in zip(dicts, layers(group, rows, sizes, True), strict=True):
                        own.update(zip(names, items, strict=False))
                return dicts
            lists: list[list[Any]] = [[] for _ in rows]
            for _, part, period, repeats in placed_parts(node):
                if repeats == 1:
                    runs = [[item] for item in rows_of(_as_filtered(part), rows, sizes)]
                else:
                    runs = layers(part, rows, sizes)
                for own, run in zip(lists, runs, strict=True):
                    own += run if period == 1 else (item for items in run for item in items)
            return lists

        treedef = jax.tree.structure(tree)
        return rows_of(treedef.unflatten(map(Slot, range(treedef.num_leaves))), [None], ())[0]


def _zip(f: Callable[[Place, PyTree], object], places: PyTree, node: object) -> PyTree:
    """`node` with `f(place, part)` for the part that it has at each parameter."""
    if isinstance(places, Place):
        return f(places, node)
    if places is None or _is_absent(node):
        return node
    if not same_node(places, node):
        raise Unlike
    children, treedef = one_level(node)
    return treedef.unflatten(map(functools.partial(_zip, f), children_of(places), children))


def _is_absent(node: object) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def _is_optax_state(node: object) -> bool:
    return type(node).__module__.startswith("optax.") and not _is_absent(node)


def _as_filtered(layers: PyTree) -> PyTree:
    """None for the Python values that a container hides, as `eqx.filter` gives on a list."""
    shown = reveal(layers, lambda floats: floats.values[0])
    return jax.tree.map(lambda x: x if isinstance(x, Slot) else None, shown)
