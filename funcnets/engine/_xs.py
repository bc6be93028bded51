"""Reads `xs`: any pytree of arrays, Stacks and Statics."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from ..tracing import whole_first_axis
from ..tree import (
    Container,
    KeyPath,
    PerLayer,
    Stacked,
    checked_layers,
    fingerprint,
    is_symbolic,
    reveal,
    show_path,
    split,
)
from ._options import MAX_DISTINCT_STEPS, check_count, too_many_steps
from ._static import Static


@dataclasses.dataclass
class Inputs:
    length: int
    arrays: list[Array]
    statics: list[Static]
    at: Callable[[int, Iterable[Array]], PyTree]  # step i's `x`, from one slice of each array
    floats: dict[int, PerLayer]  # by id, the arrays that stand for a stack's Python floats
    blank: bool  # no step, and nothing to show what a step would look like

    def runs(self, reverse: bool) -> list[tuple[int, int]]:
        """The steps in running order, as runs that see equal static values.

        A run is `(position, count)`. Runs with equal values give the same position.
        """
        if not self.statics:
            return [(0, self.length)]
        known: dict[int, Any] = {}
        first: dict[Any, int] = {}
        runs: list[tuple[int, int]] = []
        for i, values in enumerate(zip(*self.statics, strict=True)):
            known.update((id(v), fingerprint(v)) for v in values if id(v) not in known)
            position = first.setdefault(tuple(known[id(v)] for v in values), i)
            if len(first) > MAX_DISTINCT_STEPS:
                raise too_many_steps("`xs` holds more than", "distinct static values")
            if runs and runs[-1][0] == position:
                runs[-1] = position, runs[-1][1] + 1
            else:
                runs.append((position, 1))
        return runs[::-1] if reverse else runs


def read_xs(xs: PyTree, length: int | None, length_name: str = "length") -> Inputs:
    lengths: list[tuple[Any, int]] = []
    if length is not None:
        lengths.append((None, length if is_symbolic(length) else check_count(length, length_name)))
    statics: list[Static] = []
    floats: dict[int, PerLayer] = {}
    blank = False

    if isinstance(xs, list) and xs and all(callable(x) and not isinstance(x, Stacked) for x in xs):
        raise TypeError(
            "`xs` is a list of layers, but a loop slices the arrays in `xs`, not the list. "
            "Pass `fn.Stack.of(layers)`, or `fn.Static(layers)` if they cannot stack."
        )

    def as_array(per_layer: PerLayer) -> Array:
        array = per_layer.array()
        floats[id(array)] = per_layer
        return array

    def visit(outer: KeyPath, tree: PyTree, in_module: bool) -> PyTree:
        def node(path: KeyPath, x: Any) -> object:
            nonlocal blank
            path = outer + path
            if isinstance(x, Static):
                lengths.append((path, len(x)))
                statics.append(x)
                blank |= len(x) == 0
                return _Slot(x)
            if isinstance(x, Stacked):
                lengths.append((path, len(x)))
                layers = checked_layers(x)
                blank |= layers is None
                return reveal(layers, as_array)
            if isinstance(x, Container):
                raise TypeError(
                    f"{show_path('xs', path)} is a {type(x).__name__}, whose layers a loop cannot "
                    "step through. Call it, close over it, or loop over a `fn.Stack`."
                )
            if isinstance(x, eqx.Module):
                return visit(path, x, True)
            if eqx.is_array(x) and x.ndim:
                lengths.append((path, x.shape[0]))
            elif eqx.is_array(x) or not in_module:
                raise ValueError(
                    f"{show_path('xs', path)} is {x!r}, which has no leading axis to loop over. "
                    "Give per-step numbers as one array, other per-step values as "
                    "`fn.Static(values)` and layers as a `fn.Stack`. Close over what all "
                    "steps share."
                )
            return x

        is_leaf = lambda x: isinstance(x, (Static, Container) if in_module else eqx.Module)
        return jax.tree.map_with_path(node, tree, is_leaf=is_leaf)

    arrays, skeleton = split(visit((), xs, False))

    def at(i: int, slices: Iterable[Array]) -> PyTree:
        leaves = (x.static[i] if isinstance(x, _Slot) else x for x in skeleton.leaves)
        slices = iter(slices)
        pairs = zip(skeleton.leaves, leaves, strict=True)
        return skeleton.treedef.unflatten([next(slices) if old is None else x for old, x in pairs])

    n = _common_length(lengths, length_name)
    return Inputs(n, list(map(whole_first_axis, arrays)), statics, at, floats, blank)


class _Slot:
    """A leaf that marks where a Static stood."""

    def __init__(self, static: Static):
        self.static = static


def _common_length(lengths: list[tuple[object, int]], length_name: str) -> int:
    if not lengths:
        raise ValueError(
            "`xs` holds no array, Stack or Static to take a length from. Pass `length=`."
        )

    def describe(path: Any, n: int) -> str:
        return f"`{length_name}` is {n}" if path is None else f"{show_path('xs', path)} has {n}"

    for path, n in lengths:
        if n != lengths[0][1]:
            raise ValueError(
                f"The lengths in `xs` differ: {describe(*lengths[0])} but {describe(path, n)}. "
                "Give each one entry per step along its first axis, and close over what all "
                "steps share."
            )
    return lengths[0][1]
