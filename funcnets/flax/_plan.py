"""Pairs every array of ours with its place among Flax's, or says what stands in the way."""

import collections
import difflib
import fnmatch
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..checkpoint import listed, named_leaves
from ..train import Trainer
from ..tree import is_array
from ._rules import Match, Rules, parts_of
from ._source import FlaxPath, Source, is_passing, spelling


class Link(NamedTuple):
    """Where one layer's array lies in one of Flax's."""

    path: FlaxPath
    row: int | None  # in a scan's axes, taken as one
    axes: range
    change: Callable[[Any], Any] | None
    dtype: Any

    def layer_of(self, array: np.ndarray) -> np.ndarray:
        """A view, for reading or writing."""
        index = np.unravel_index(self.row, [array.shape[i] for i in self.axes]) if self.axes else ()  # pyright: ignore
        return array[(slice(None),) * self.axes.start + (*index, ...)]

    def read(self, array: np.ndarray) -> np.ndarray:
        return (
            np.asarray(self.change(self.layer_of(array))) if self.change else self.layer_of(array)
        )


class _Wanted(NamedTuple):
    name: str
    parts: FlaxPath  # within the model
    layer: tuple[int, ...]
    kind: Any


class Pairing:
    """`links` has our arrays by their names in a checkpoint."""

    def __init__(self, ours: PyTree, source: Source, rules: Rules, ignore: Iterable[str]):
        self.source, self.rules = source, rules
        self.ignore = {
            pattern: False for pattern in ([ignore] if isinstance(ignore, str) else ignore)
        }
        self.is_trainer = isinstance(ours, Trainer)
        self.links: dict[str, Link] = {}
        self.missing: list[tuple[str, str, Any]] = []
        self.problems: list[str] = []
        leaves = [x for x in named_leaves(ours) if is_array(x.leaf)]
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
        wanted: dict[FlaxPath, list[_Wanted]] = collections.defaultdict(list)
        for name, kind in kinds.items():
            if found := self._find(name, kind):
                wanted[found[0]].append(found[1])
        for path, parts in wanted.items():
            self._link(path, parts)
        self.unused = [
            path for path in expected if path not in wanted and path not in self.left_out
        ]

    def check(self, action: str) -> None:
        lines = list(self.problems)
        unused = {"/".join(path): self.source.arrays[path].shape for path in self.unused}
        for i, (name, sought, shape) in enumerate(self.missing):
            # Shapes only rank the suggestions. Nothing is ever matched by them.
            alike = (
                [n for n, own in unused.items() if shape in (own, own[1:], own[2:])]
                if i < 30
                else []
            )
            near = difflib.get_close_matches(sought, alike[:500], n=2, cutoff=0.3)
            hint = f"; perhaps {' or '.join(near)}" if near else ""
            lines.append(f"missing: {name}, {shape}, sought as {sought}{hint}")
        lines += [f"unused: {name}, {shape}" for name, shape in unused.items()]
        lines += [
            f"no path of ours has the key {'.'.join(key)!r}" for key in sorted(self.rules.unused)
        ]
        lines += [f"nothing is ignored by {p!r}" for p, used in self.ignore.items() if not used]
        if lines:
            raise ValueError(
                f"Cannot {action}, since the two sides do not account for each other. Name Flax's "
                f"parts in `rules`, and what may be left out in `ignore`.{listed(lines)}"
            )

    def _find(self, name: str, kind: Any) -> tuple[FlaxPath, _Wanted] | None:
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
        # arrays are not Flax's to give.
        ours = name.endswith("rate.value") or ".collections.cache." in name
        ours = ours or section in ("key", "counts")
        if ours or is_passing(parts):
            return None
        index = self.model if section == "model" else source.optimiser
        if parts or section == "model":
            matches = (self.rules.match(parts, index, prefix) for prefix in prefixes)
        else:  # a count, which no rule renames
            matches = (Match(own, ()) for own in map(spelling, prefixes) if own in index)
        match = next(filter(None, matches), None)
        if self._ignores(".".join(parts), name):
            self.left_out.update([index[match.spelling]] if match else [])
        elif match:
            return index[match.spelling], _Wanted(name, parts, match.layer, kind)
        else:
            sought = "/".join([*prefixes[0], self.rules.shown(parts) if parts else ""])
            self.missing.append((name, sought.strip("/"), kind.shape))

    def _ignores_theirs(self, path: FlaxPath) -> bool:
        """In the optimiser's state, the model's paths may start anywhere."""
        starts = (
            range(len(path))
            if "opt_state" in path
            else (0, self.source.start - 1, self.source.start)
        )
        return self._ignores(*("/".join(path[start:]) for start in starts if start >= 0))

    def _link(self, path: FlaxPath, wanted: list[_Wanted]) -> None:
        array, theirs = self.source.arrays[path], "/".join(path)
        layers = {x.layer for x in wanted}
        lengths = [max(column) + 1 for column in zip(*layers, strict=False)]
        covered = 0
        for x in wanted:
            change, axis = (
                self.rules.change(x.parts),
                self.rules.scan_axis(x.parts) if x.layer else 0,
            )
            fits = (
                axes
                for axes in _scan_axes(array.shape, axis, lengths)
                if _layer_shape(array, axes, change) == x.kind.shape
            )
            axes = next(fits, None)
            floats = {jnp.issubdtype(dtype, jnp.inexact) for dtype in (array.dtype, x.kind.dtype)}
            if axes is None or len(floats) > 1:
                return self.problems.append(_misfit(x, theirs, array, lengths, axis))
            row = int(np.ravel_multi_index(x.layer, lengths)) if x.layer else None
            self.links[x.name] = Link(path, row, axes, change, x.kind.dtype)
            covered += math.prod(x.kind.shape)
        if covered != (size := math.prod(array.shape)):
            names = ", ".join(x.name for x in wanted[:3]) + ", ..." * (len(wanted) > 3)
            self.problems.append(
                f"misshapen: {theirs} has {size} numbers, but {names} take {covered}"
            )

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


def _scan_axes(shape: tuple[int, ...], axis: int, lengths: list[int]) -> list[range]:
    """The runs of axes from `axis` on with one row for each layer. `remat_scan` has several."""
    if not lengths:
        return [range(0)]
    runs = (range(axis, end) for end in range(axis + len(lengths), len(shape) + 1))
    sizes = lambda axes: [shape[i] for i in axes]
    fits = lambda sizes: sizes == lengths or (len(lengths) == 1 and math.prod(sizes) == lengths[0])
    return [axes for axes in runs if fits(sizes(axes))]


def _layer_shape(array: Array, axes: range, change: Any) -> tuple[int, ...] | None:
    shape = tuple(n for i, n in enumerate(array.shape) if i not in axes)
    try:
        return np.shape(change(np.broadcast_to(np.float32(0), shape))) if change else shape
    except (ValueError, IndexError):  # the function is for arrays of another shape
        return None


def _misfit(wanted: _Wanted, theirs: str, array: Array, lengths: list[int], axis: int) -> str:
    shape = wanted.kind.shape
    layers = f" in each of {' x '.join(map(str, lengths))} layers" if lengths else ""
    others = (i for i in range(array.ndim) if i != axis and lengths)
    fitting = [
        i
        for i in others
        for a in _scan_axes(array.shape, i, lengths)
        if _layer_shape(array, a, None) == shape
    ]
    hint = f"; if Flax scans along axis {fitting[0]}, pass `axis={fitting[0]}`" if fitting else ""
    if not lengths and len(shape) > 1 and array.shape == shape[::-1]:
        rule = f"{wanted.parts[-1]!r}: ({theirs.rpartition('/')[2]!r}, np.transpose)"
        hint = f"; to transpose it, use the rule `{rule}`"
    return (
        f"misshapen: {wanted.name} is {wanted.kind.dtype} of shape {shape}{layers}, but {theirs} "
        f"is {array.dtype} of shape {array.shape}{hint}"
    )
