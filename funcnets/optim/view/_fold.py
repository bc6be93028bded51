"""Stores lists and dicts that are shaped like a model as its stacks and banks are."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from ...containers.bank import Bank, bank_of_groups, directory_of, groups_of
from ...containers.roll import placed_parts
from ...containers.stack import Stack, from_stored, with_layers
from ...tree import Fixed, PerLayer, children_of, holding, layers_of, one_level
from ._slots import Column, Place, Unlike, is_container, same_node

Describe = Callable[[Any], Hashable]  # equal for leaves that can stack
_Pair = tuple[PyTree, PyTree]  # a part of the plain parameters, and the same part of a copy


class Folder:
    """Walks the stored parameters, `like`, beside the same part of a copy in each of its rows."""

    def __init__(self, describe: Describe, count: Callable[[int, bool], int]):
        self.describe, self.count = describe, count

    def fold(self, like: object, pairs: Sequence[_Pair], sizes: tuple[int, ...]) -> PyTree:
        if isinstance(like, (Fixed, PerLayer)):
            return like
        if not pairs:  # an empty stack
            return jax.tree.map(lambda _: None, like)
        if isinstance(pairs[0][0], Place) or not all(same_node(*pair) for pair in pairs):
            return self._columns(pairs, sizes)
        if not is_container(like):
            children, treedef = one_level(like)
            rows = [zip(*map(children_of, pair), strict=True) for pair in pairs]
            columns = zip(children, zip(*rows, strict=True), strict=True)
            return treedef.unflatten([self.fold(child, own, sizes) for child, own in columns])
        try:
            return self._container(like, pairs, sizes)
        except Unlike:
            if sizes:
                raise
        return self._regrouped(like, *pairs[0]) or self._columns(pairs, ())

    def _container(self, like: Any, pairs: Sequence[_Pair], sizes: tuple[int, ...]) -> PyTree:
        def stack(like: Stack[PyTree], keys: Sequence[Any]) -> Stack[PyTree]:
            items = [(places[key], copy[key]) for places, copy in pairs for key in keys]
            return with_layers(like, self.fold(layers_of(like), items, (*sizes, len(like))))

        if isinstance(like, Stack):
            return stack(like, range(self.count(len(like), False)))
        if isinstance(like, Bank):
            shown = lambda names: names[: self.count(len(names), True)]
            groups = map(stack, groups_of(like), map(shown, directory_of(like).members))
            return holding(like, tuple(groups))
        parts, start = [], 0
        for _, part, period, repeats in placed_parts(like):
            starts = range(start, start := start + period * self.count(repeats, False), period)
            if repeats == 1:
                parts.append(
                    self.fold(part, [(a[start - 1], b[start - 1]) for a, b in pairs], sizes)
                )
            else:
                parts.append(
                    stack(part, [slice(i, i + period) if period > 1 else i for i in starts])
                )
        return holding(like, tuple(parts))

    def _regrouped(self, like: object, places: PyTree, copy: PyTree) -> Bank[PyTree] | None:
        """A bank whose entries differ, with a group for each form that they have."""
        if not isinstance(like, Bank) or len(copy) < len(like):
            return None
        alike: dict[Hashable, list[str]] = {}
        for group, names in enumerate(directory_of(like).members):
            for name in names:
                alike.setdefault((group, self._kind(copy[name])), []).append(name)
        stacks, group_of = [], {}
        for names in alike.values():
            layers = layers_of(groups_of(like)[directory_of(like).place(names[0])[0]])
            try:
                folded = self.fold(layers, [(places[n], copy[n]) for n in names], (len(names),))
            except Unlike:  # within an entry
                return None
            group_of |= dict.fromkeys(names, len(stacks))
            stacks.append(from_stored(folded, len(names)))
        return bank_of_groups(stacks, {name: group_of[name] for name in like.names})

    def _columns(self, pairs: Sequence[_Pair], sizes: tuple[int, ...]) -> PyTree:
        is_shown = [not (isinstance(place, Place) and place.frozen) for place, _ in pairs]
        shown = [part for (_, part), yes in zip(pairs, is_shown, strict=True) if yes]
        if len(set(map(self._kind, shown))) > 1:
            raise Unlike
        if not shown:
            return None

        def column(*leaves: object) -> Column:
            items: Iterator[Any] = iter(leaves)
            return Column([next(items) if yes else None for yes in is_shown], sizes)

        return jax.tree.map(column, *shown)

    def _kind(self, part: PyTree) -> Hashable:
        leaves, treedef = jax.tree.flatten(part)
        return treedef, *map(self.describe, leaves)
