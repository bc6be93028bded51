"""How one layer's array of ours is made from the source's, and the way back."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import DTypeLike

from ._source import ForeignPath

Shape = tuple[int, ...]


class Portion(NamedTuple):
    """One layer's part of an array of the source."""

    path: ForeignPath
    row: int | None  # in a scan's axes, taken as one
    axes: range

    def of(self, array: np.ndarray) -> np.ndarray:
        """A view, for reading or writing."""
        sizes = [array.shape[i] for i in self.axes]
        index = () if self.row is None else np.unravel_index(self.row, sizes)
        return array[(slice(None),) * self.axes.start + (*index, ...)]


class Conversion(NamedTuple):
    """The steps from the pieces to our array, in order."""

    function: Callable[..., Any] | None = None
    takes_all: bool = False  # or else it is given each piece, and the results are joined
    columns: range | None = None  # our share of the last axis
    shape: Shape | None = None

    def __call__(self, *pieces: np.ndarray) -> np.ndarray:
        if self.function is not None:
            pieces = (self.function(*pieces),) if self.takes_all else (*map(self.function, pieces),)
        x = np.asarray(pieces[0]) if len(pieces) == 1 else np.concatenate(pieces, -1)
        if self.columns is not None:
            x = x[..., self.columns.start : self.columns.stop]
        return x if self.shape is None else x.reshape(self.shape)

    def result_shape(self, shapes: Sequence[Shape]) -> Shape | None:
        try:
            return self(*(np.broadcast_to(np.float32(0), shape) for shape in shapes)).shape
        except ValueError, IndexError:  # it is for arrays of another shape
            return None

    def places(self, shapes: Sequence[Shape]) -> np.ndarray | None:
        """Where each number comes from, among all the pieces'. None if it computes new ones."""
        ends = list(itertools.accumulate(map(math.prod, shapes)))

        def converted(numbers: np.ndarray) -> np.ndarray:
            return self(*map(np.reshape, np.split(numbers, ends[:-1]), shapes)).ravel()

        positions = np.arange(ends[-1])
        places, probe = converted(positions), np.sin(positions, dtype=np.float32)
        moves = places.dtype.kind == "i" and (converted(positions + 1) == places + 1).all()
        inside = moves and ((places >= 0) & (places < len(positions))).all()
        return places if inside and (converted(probe) == probe[places]).all() else None


class Link(NamedTuple):
    pieces: tuple[Portion, ...]
    conversion: Conversion
    dtype: DTypeLike


def only_splits_axes(theirs: Shape | None, ours: Shape) -> bool:
    """As from `(in, heads * dim)` to `(in, heads, dim)`. Axes of size 1 may come and go."""
    if theirs is None or math.prod(theirs) != math.prod(ours):
        return False
    cuts = lambda shape: {1, *itertools.accumulate(shape, operator.mul)}
    return cuts(theirs) <= cuts(ours)


def scan_axes(shape: Shape, axis: int, lengths: list[int]) -> list[range]:
    """The runs of axes from `axis` on with one row for each layer. `remat_scan` has several."""
    if not lengths:
        return [range(0)]
    runs = (range(axis, end) for end in range(axis + len(lengths), len(shape) + 1))
    sizes = lambda axes: [shape[i] for i in axes]
    fits = lambda sizes: sizes == lengths or (len(lengths) == 1 and math.prod(sizes) == lengths[0])
    return [axes for axes in runs if fits(sizes(axes))]


def without_axes(shape: Shape, axes: range) -> Shape:
    return tuple(n for i, n in enumerate(shape) if i not in axes)
