"""The lines of the error for a port that fails. Shapes only pick hints, and never pair arrays."""

import collections
import difflib
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ._links import Shape, only_splits_axes, scan_axes, without_axes

_MOST_HINTS = 30
_INDEX = re.compile(r"(?<![^./_])\d+(?![^./])")
_KINDS = {
    "bias": "bias|beta|offset|b",
    "mean": "mean",
    "var": "var|variance",
    "scale": "scale|weight|gamma|g",
    "kernel": "kernel|weight|w",
    "embedding": "embeddings?|weight",
}


class Missing(NamedTuple):
    name: str
    leaf: str  # the name of its first layer, which all the layers of a stack share
    shape: Shape
    sought: str


def once_each(lines: Iterable[tuple[Hashable, str]], fewest: int = 2) -> Iterator[str]:
    """One line for each group of `fewest` or more."""
    groups = collections.defaultdict(list)
    for group, line in lines:
        groups[group].append(line)
    for first, *rest in groups.values():
        if len(rest) + 1 < fewest:
            yield from (first, *rest)
        else:
            yield f"{first} (and {len(rest)} more like it)"


def unaccounted(missing: list[Missing], unused: Mapping[str, Shape]) -> Iterator[str]:
    firsts = list({x.leaf: x for x in reversed(missing)}.values())
    hints = {x.name: _perhaps(x, unused) for x in firsts[-_MOST_HINTS:]}
    line = lambda x: f"missing: {x.name}, {x.shape}, sought as {x.sought}{hints.get(x.name, '')}"
    yield from once_each((x.leaf, line(x)) for x in missing)
    groups = ((_INDEX.sub("*", name, count=1), shape) for name, shape in unused.items())
    lines = (f"unused: {name}, {shape}" for name, shape in unused.items())
    yield from once_each(zip(groups, lines, strict=True), fewest=3)


def _perhaps(x: Missing, unused: Mapping[str, Shape]) -> str:
    """Names an unused array of this kind, for this layer, whose numbers would fit."""
    kind = _KINDS.get(x.name.rpartition(".")[2], ".*")
    layer = [part for part in x.name.split(".") if part.isdecimal()]

    def is_plausible(name: str, shape: Shape) -> bool:
        fits = any(only_splits_axes(own, x.shape) for own in (shape, *_moved(shape)))
        same_layer = _INDEX.findall(name)[: len(layer)] == layer
        is_scanned = bool(layer) and x.shape in (shape[1:], shape[2:])
        is_alike = re.search(rf"(^|[./_])({kind})(_\w+)?$", name, re.IGNORECASE)
        return bool(is_alike) and ((fits and same_layer) or is_scanned)

    alike = [name for name, shape in unused.items() if is_plausible(name, shape)]
    near = difflib.get_close_matches(x.sought, alike[:500], n=2, cutoff=0)
    return f"; perhaps {' or '.join(near)}" if near else ""


def _moved(shape: Shape) -> dict[Shape, str]:
    """From PyTorch's `(out, in, *window)` to ours, and the function that does it."""
    order = *range(2, len(shape)), 1, 0
    function = f"lambda x: x.transpose{order}" if len(shape) > 3 else "np.transpose"
    return {tuple(shape[i] for i in order): function} if len(shape) > 1 else {}


def layout_hint(theirs: Shape) -> str:
    """For a `weight` whose shape would be the same in PyTorch's layout and in ours."""
    function = _moved(theirs).get(theirs)
    if not function or set(theirs) == {1}:
        return ""
    return (
        f"fits a weight of shape {theirs} whether or not it is transposed; for PyTorch's layout, "
        f"use the rule `'kernel': ('weight', {function})`, and to keep it, `('weight', np.asarray)`"
    )


def window_hint(leaf: str, theirs: Shape) -> str:
    """For a convolution's `weight` whose rule reverses all its axes."""
    if sum(n > 1 for n in theirs[2:]) < 2:
        return ""
    rule = f"{_rule_key(leaf, theirs)!r}: ('weight', {_moved(theirs).popitem()[1]})"
    return f"would have its height and width swapped by `transpose`; give it the rule `{rule}`"


def _rule_key(leaf: str, theirs: Shape) -> str:
    """A convolution's names its layer too, so that it can stand beside the rule for `Linear`."""
    *layers, field = leaf.split(".")
    named = [part for part in layers[-1:] if len(theirs) > 3 and not part.isdecimal()]
    return ".".join([*named, field])


def misfit_hint(
    leaf: str, ours: Shape, name: str, theirs: Shape, lengths: list[int], axis: int
) -> str:
    for other in range(len(theirs) if lengths else 0):
        layers = (without_axes(theirs, axes) for axes in scan_axes(theirs, other, lengths))
        if other != axis and ours in layers:
            return f"; if the source scans along axis {other}, pass `axis={other}`"
    for shape, function in _moved(theirs).items():
        if not lengths and only_splits_axes(shape, ours) and not only_splits_axes(theirs, ours):
            rule = f"{_rule_key(leaf, theirs)!r}: ({name!r}, {function})"
            return f"; to transpose it, use the rule `{rule}`"
    return ""
