"""Pairs every array of ours with its place in the source, or says what stands in the way."""

import collections
import fnmatch
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..checkpoint import Saved, is_dropout_rate, listed, named_leaves
from ..tree import is_array
from ._links import Link, Portion, only_splits_axes, scan_axes, without_axes
from ._report import Missing, layout_hint, misfit_hint, once_each, unaccounted, window_hint
from ._rules import Match, Rules, parts_of
from ._source import ForeignPath, Source, is_passing, spelling


class _Wanted(NamedTuple):
    name: str
    parts: ForeignPath  # within the model
    layer: tuple[int, ...]  # the indices that the source has as scanned axes
    kind: jax.ShapeDtypeStruct


class Pairing:
    """`links` has our arrays by their names in a checkpoint."""

    def __init__(self, ours: PyTree, source: Source, rules: Rules, ignore: Iterable[str]):
        self.source, self.rules = source, rules
        self.ignore = {
            pattern: False for pattern in ([ignore] if isinstance(ignore, str) else ignore)
        }
        self.is_trainer = isinstance(ours, Saved)
        self.links: dict[str, Link] = {}
        self.missing: list[Missing] = []
        self.problems: list[tuple[str, str]] = []  # each with its leaf
        leaves = [x for x in named_leaves(ours) if is_array(x.leaf)]
        self.leaf_of = {name: x.names[0] for x in leaves for name in x.names}
        kinds = {
            name: jax.ShapeDtypeStruct(x.leaf.shape[len(x.lengths) :], x.leaf.dtype)
            for x in leaves
            for name in x.names
        }
        root = "model" if self.is_trainer else ""
        self.in_model = {n.removeprefix(root).lstrip(".") for n in kinds if n.startswith(root)}
        expected = [*source.of_model, *(source.optimiser.values() if self.is_trainer else ())]
        self.left_out = set(filter(self._ignores_theirs, expected))
        # Of two collections with the same names, as parameters and their average, the first wins.
        self.model = {
            name: path for name, path in reversed(source.model) if path not in self.left_out
        }
        wanted: dict[tuple[ForeignPath, ...], list[_Wanted]] = collections.defaultdict(list)
        for name, kind in kinds.items():
            if found := self._find(name, kind):
                wanted[found[0]].append(found[1])
        # A function of several arrays may use any share of each.
        takes_all = lambda own: any(rules.conversion(x.parts).takes_all for x in own)
        self.uncounted = {path for paths, own in wanted.items() if takes_all(own) for path in paths}
        for paths, own in wanted.items():
            self._link(paths, own)
        self._check_layouts()
        used = set().union(*wanted)
        accounted = self.left_out.union(used, *map(source.tied_to, used))
        self.unused = [path for path in expected if path not in accounted]

    def check(self, action: str) -> None:
        unused = {self.source.shown(path): self.source.arrays[path].shape for path in self.unused}
        lines = [*once_each(self.problems), *unaccounted(self.missing, unused)]
        lines += [
            f"no path of ours has the key {'.'.join(key)!r}" for key in sorted(self.rules.unused)
        ]
        lines += [f"nothing is ignored by {p!r}" for p, used in self.ignore.items() if not used]
        if lines:
            raise ValueError(
                f"Cannot {action}, since the two sides do not account for each other. Give the "
                f"source's names in `rules`, and what may be left out in `ignore`.{listed(lines)}"
            )

    def _find(
        self, name: str, kind: jax.ShapeDtypeStruct
    ) -> tuple[tuple[ForeignPath, ...], _Wanted] | None:
        section, _, rest = name.partition(".") if self.is_trainer else ("model", "", name)
        source, parts, prefixes = self.source, (), [("step",)]
        if section == "model":
            parts, prefixes = parts_of(rest), [()]
        elif section == "opt_state":
            own = name.split(".")
            cut = next(
                (i for i in range(1, len(own)) if ".".join(own[i:]) in self.in_model), len(own)
            )
            parts, prefixes = (
                parts_of(".".join(own[cut:])),
                [tuple(own[:cut]), (*own[:cut], "params")],
            )
        # A dropout rate, a wrapped module's cache, and a trainer's key and the counts of single
        # arrays are not the source's to give.
        is_ours_alone = is_dropout_rate(name) or ".collections.cache." in name
        if is_ours_alone or section in ("key", "counts") or is_passing(parts):
            return None
        index = self.model if section == "model" else source.optimiser
        if parts or section == "model":
            matches = (self.rules.match(parts, index, prefix) for prefix in prefixes)
        else:  # a count, which no rule renames
            matches = ([Match(own, ())] for own in map(spelling, prefixes) if own in index)
        found = next(filter(None, matches), [])
        paths = tuple(index[match.spelling] for match in found)
        if self._ignores(".".join(parts), name):
            self.left_out.update(paths)
        elif found:
            return paths, _Wanted(name, parts, found[0].layer, kind)
        else:
            sought = self.rules.sought(parts) if parts else [()]
            shown = " and ".join(source.shown((*prefixes[0], *path)) for path in sought)
            self.missing.append(Missing(name, self.leaf_of[name], kind.shape, shown))

    def _ignores_theirs(self, path: ForeignPath) -> bool:
        """In the optimiser's state, the model's paths may start anywhere."""
        starts = (
            range(len(path))
            if "opt_state" in path
            else (0, self.source.start - 1, self.source.start)
        )
        ends = [path[start:] for start in starts if start >= 0]
        return self._ignores(*map("/".join, ends), *map(self.source.shown, ends))

    def _link(self, paths: tuple[ForeignPath, ...], wanted: list[_Wanted]) -> None:
        """For those of ours that are made from these arrays."""
        lengths = [max(column) + 1 for column in zip(*(x.layer for x in wanted), strict=False)]
        taken: dict[tuple[int, ...], int] = collections.Counter()  # by layer, how many columns
        for x in sorted(wanted, key=lambda x: self.rules.place(x.parts)):
            if not (link := self._fitted(paths, x, lengths, taken[x.layer])):
                return self.problems.append((self.leaf_of[x.name], self._misfit(paths, x, lengths)))
            self.links[x.name] = link
            taken[x.layer] += len(link.conversion.columns or ())
        size = sum(math.prod(self.source.arrays[path].shape) for path in paths)
        covered = sum(math.prod(x.kind.shape) for x in wanted)
        if covered != size and self.uncounted.isdisjoint(paths):
            theirs = " with ".join(map(self.source.shown, paths))
            names = ", ".join(x.name for x in wanted[:3]) + ", ..." * (len(wanted) > 3)
            line = f"misshapen: {theirs} has {size} numbers, but {names} take {covered}"
            self.problems.append((self.leaf_of[wanted[0].name], line))

    def _fitted(
        self, paths: tuple[ForeignPath, ...], x: _Wanted, lengths: list[int], first_column: int
    ) -> Link | None:
        arrays, conversion = [self.source.arrays[p] for p in paths], self.rules.conversion(x.parts)
        if len({jnp.issubdtype(a.dtype, jnp.inexact) for a in (*arrays, x.kind)}) > 1:
            return None
        axis = self.rules.scan_axis(x.parts) if x.layer else 0
        for axes in itertools.product(*(scan_axes(a.shape, axis, lengths) for a in arrays)):
            shapes = list(map(without_axes, (a.shape for a in arrays), axes))
            own, shape = conversion, conversion.result_shape(shapes)
            if shape and self.rules.place(x.parts):
                width = math.prod(x.kind.shape) // max(math.prod(shape[:-1]), 1)
                own = conversion._replace(columns=range(first_column, first_column + width))
                shape = own.result_shape(shapes)
            if only_splits_axes(shape, x.kind.shape):
                row = int(np.ravel_multi_index(x.layer, lengths)) if x.layer else None
                pieces = tuple(map(Portion, paths, itertools.repeat(row), axes))
                return Link(pieces, own._replace(shape=x.kind.shape), x.kind.dtype)

    def _check_layouts(self) -> None:
        """A square `weight` fits a `kernel` either way round, as does a square window."""
        hints = {}
        for name, link in self.links.items():
            path, _, axes = link.pieces[0]
            if (name.rpartition(".")[2], *path[-1:]) != ("kernel", "weight"):
                continue
            shape = without_axes(self.source.arrays[path].shape, axes)
            if link.conversion.function is None:
                hints[name] = layout_hint(shape)
            reverses = link.conversion.function in (np.transpose, jnp.transpose)
            if reverses and (hint := window_hint(name, shape)):
                self.problems.append((self.leaf_of[name], f"ambiguous: {name} {hint}"))
        if all(hints.values()):  # or else one that is not square shows the source's layout
            self.problems += [(self.leaf_of[x], f"ambiguous: {x} {hints[x]}") for x in hints]

    def _misfit(self, paths: tuple[ForeignPath, ...], x: _Wanted, lengths: list[int]) -> str:
        arrays, shape = [self.source.arrays[path] for path in paths], x.kind.shape
        layers = f" in each of {' x '.join(map(str, lengths))} layers" if lengths else ""
        theirs = " and ".join(
            f"{self.source.shown(path)} is {array.dtype} of shape {array.shape}"
            for path, array in zip(paths, arrays, strict=True)
        )
        hint = ""
        if len(paths) == 1 and x.parts and not self.rules.conversion(x.parts).function:
            axis = self.rules.scan_axis(x.parts)
            hint = misfit_hint(x.name, shape, paths[0][-1], arrays[0].shape, lengths, axis)
        return f"misshapen: {x.name} is {x.kind.dtype} of shape {shape}{layers}, but {theirs}{hint}"

    def _ignores(self, *names: str) -> bool:
        """Whether a pattern covers one of these spellings of a leaf, or a part that holds it."""
        for pattern in self.ignore:
            if any(
                fnmatch.fnmatchcase(n, pattern) or fnmatch.fnmatchcase(n, pattern + "[./]*")
                for n in names
            ):
                self.ignore[pattern] = True
                return True
        return False
