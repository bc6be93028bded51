"""How a Bank stores its entries: one Stack for each shape, sorted by name."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxtyping import PyTree

from ...tree import first_difference, layer_kind, layer_outline, layers_of, merge_alike, show_path
from ..stack import Stack, first_layer, from_stored, join_stacks, pick_layers
from ._directory import Directory, check_names
from ._padding import Shapes, fits_within, outline_of, resize, shapes_of, widest

Members = tuple[Sequence[str], Stack[PyTree]]  # some names, and their entries


class Groups(NamedTuple):
    stacks: tuple[Stack[PyTree], ...]
    directory: Directory

    @classmethod
    def of(
        cls, names: Iterable[str], parts: Sequence[Members], widths: Mapping[str, Shapes]
    ) -> "Groups":
        """Joins the parts whose entries can stack. The order of names changes no leaf."""
        names, by_kind = check_names(names), {}
        for part in parts:
            own = layer_kind(first_layer(part[1])) if len(parts) > 1 else None
            by_kind.setdefault(own, []).append(part)
        stacks, group_of = [], {}
        for alike in sorted(by_kind.values(), key=lambda alike: min(min(own) for own, _ in alike)):
            stored = [name for own, _ in alike for name in own]
            group_of |= dict.fromkeys(stored, len(stacks))
            order = sorted(range(len(stored)), key=stored.__getitem__)
            stacks.append(pick_layers(join_stacks([stack for _, stack in alike]), order))
        groups = tuple(group_of[name] for name in names)
        return cls(tuple(stacks), Directory(names, groups, tuple(sorted(widths.items()))))

    def parts(self) -> list[Members]:
        return list(zip(self.directory.members, self.stacks, strict=True))

    def add(self, entries: Mapping[str, Any]) -> "Groups":
        entries, widths = dict(entries), dict(self.directory.widths)
        if widths:
            like = first_layer(self.stacks[self.directory.place(next(iter(widths)))[0]])
            shapes = shapes_of(like)
            for name, entry in entries.items():
                own = shapes_of(entry)
                wide = resize(entry, shapes) if fits_within(own, shapes) else entry
                if layer_kind(wide) == layer_kind(like):
                    entries[name], widths[name] = wide, own
        return self.of(
            (*self.directory.names, *entries), self.parts() + members_of(entries), widths
        )

    def remove(self, gone: set[str]) -> "Groups":
        parts = []
        for names, stack in self.parts():
            if rows := [row for row, name in enumerate(names) if name not in gone]:
                parts.append(([names[row] for row in rows], pick_layers(stack, rows)))
        widths = {name: shapes for name, shapes in self.directory.widths if name not in gone}
        return self.of([name for name in self.directory.names if name not in gone], parts, widths)

    def padded(self) -> "Groups":
        parts = self.unpadded().parts()
        own = [shapes_of(layers_of(stack), 1) for _, stack in parts]
        if len(set(map(outline_of, own))) > 1:
            _check_alike(parts)
        widths = {name: s for (names, _), s in zip(parts, own, strict=True) for name in names}
        shapes = widest(own)
        parts = [(names, _resized(stack, shapes)) for names, stack in parts]
        _check_alike(parts)
        return self.of(self.directory.names, parts, widths)

    def unpadded(self) -> "Groups":
        if not (widths := dict(self.directory.widths)):
            return self
        parts = []
        for names, stack in self.parts():
            by_shapes: dict[Shapes, list[int]] = {}
            for row, name in enumerate(names):
                by_shapes.setdefault(widths.get(name, ()), []).append(row)
            for shapes, rows in by_shapes.items():
                parts.append(
                    ([names[row] for row in rows], _resized(pick_layers(stack, rows), shapes))
                )
        return self.of(self.directory.names, parts, {})


def members_of(entries: Mapping[str, object]) -> list[Members]:
    by_kind: dict[Hashable, list[str]] = {}
    for name in sorted(check_names(entries)):
        by_kind.setdefault(layer_kind(entries[name]), []).append(name)
    merged = lambda names: merge_alike([entries[name] for name in names])
    return [(names, from_stored(merged(names), len(names))) for names in by_kind.values()]


def _resized(stack: Stack[PyTree], shapes: Shapes) -> Stack[PyTree]:
    return from_stored(resize(layers_of(stack), shapes, 1), len(stack))


def _check_alike(parts: Sequence[Members]) -> None:
    outlines = [layer_outline(first_layer(stack)) for _, stack in parts]
    for (names, _), own in zip(parts, outlines, strict=True):
        if found := first_difference(outlines[0], own):
            raise ValueError(
                f"Padding cannot make these entries alike: {show_path('entry', found.path)} is "
                f"{found.left} in {parts[0][0][0]!r} but {found.right} in {names[0]!r}. They may "
                "differ only in the sizes of their arrays, as Linear layers do. A norm over the "
                "width that varies would count the zeros, so put it on the other side."
            )
