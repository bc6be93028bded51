"""Entries of different widths, brought to one shape with zeros."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ...tree import Frozen, KeyPath, is_frozen, is_traced, show_path, thaw

Shapes = tuple[tuple[KeyPath, tuple[int, ...]], ...]  # of an entry's arrays, by path


def shapes_of(entry: PyTree, depth: int = 0) -> Shapes:
    leaves = jax.tree.leaves_with_path(thaw(entry))
    return tuple((path, x.shape[depth:]) for path, x in leaves if eqx.is_array(x))


def widest(all_shapes: Sequence[Shapes]) -> Shapes:
    tables = list(map(dict, all_shapes))
    largest = lambda path: tuple(map(max, zip(*(own[path] for own in tables), strict=True)))
    return tuple((path, largest(path)) for path in tables[0])


def outline_of(shapes: Shapes) -> tuple[tuple[KeyPath, int], ...]:
    """What entries must share to be padded to one shape."""
    return tuple((path, len(shape)) for path, shape in shapes)


def fits_within(shapes: Shapes, within: Shapes) -> bool:
    return outline_of(shapes) == outline_of(within) and widest([shapes, within]) == within


def resize(entry: PyTree, shapes: Shapes, depth: int = 0) -> PyTree:
    """Pads or crops each array, behind `depth` leading axes."""

    def one(x: Any, shape: tuple[int, ...]) -> Array:
        shape = x.shape[:depth] + shape
        if shape == x.shape:
            return x
        # NumPy where it can: hundreds of widths would be hundreds of compilations.
        xp = jnp if is_traced(x) else np
        x = xp.asarray(x)[tuple(map(slice, shape))]
        return jax.device_put(xp.pad(x, [(0, a - b) for a, b in zip(shape, x.shape, strict=True)]))

    return _map(one, entry, dict(shapes))


def size_table(rows: Sequence[Shapes | None]) -> dict[KeyPath, np.ndarray]:
    """By path, the true shape in each row. A row without shapes is not padded."""
    known = next((shapes for shapes in rows if shapes), ())
    whole = tuple((path, (np.iinfo(np.int32).max,) * len(shape)) for path, shape in known)
    tables = [dict(shapes or whole) for shapes in rows]
    return {path: np.array([own[path] for own in tables], np.int32) for path, _ in known}


def mask_padding(entry: PyTree, table: Mapping[KeyPath, np.ndarray], row: Any) -> PyTree:
    """Zeros past a row's true shapes, so that padding gets no gradient."""
    if lost := table.keys() - dict(shapes_of(entry)).keys():
        raise ValueError(
            f"This bank was padded with an array at {show_path('entry', lost.pop())}, which it no "
            "longer has. Change the form of the entries before `padded`, or between `unpadded` and "
            "`padded`."
        )

    def one(x: Array, sizes: np.ndarray) -> Array:
        for axis in (axis for axis in range(x.ndim) if sizes[:, axis].min() < x.shape[axis]):
            size = (jnp.asarray(sizes) if is_traced(row) else sizes)[row, axis]
            inside = jax.lax.broadcasted_iota(jnp.int32, x.shape, axis) < size
            x = jnp.where(inside, x, x * 0)  # a row of NaNs, for a bad index, stays so
        return x

    return _map(one, entry, table)


def _map(f: Callable[[Any, Any], Array], entry: PyTree, sizes: Mapping[KeyPath, Any]) -> PyTree:
    def visit(path: Any, x: Any) -> Any:
        if (found := sizes.get(path)) is None:
            return x
        return Frozen(f(x.value, found), x.where) if is_frozen(x) else f(x, found)

    return jax.tree.map_with_path(visit, entry, is_leaf=is_frozen)
