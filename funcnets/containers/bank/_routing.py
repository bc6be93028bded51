"""Sorts examples by their entry, in tiles of one size, so that a tile shares its entry's weights.

    rows 2 0 2 2 0, in tiles of two  ->  examples [1 4] [0 2] [3 3], for the entries 0, 2, 2

Each entry's last tile is filled up with its last example, so no entry ever runs on an input that it
was not given. That adds less than a tile for each entry, so the number of tiles is known while
tracing, and no example is dropped however the rows are spread.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree

from ...engine import key_at
from ...tracing import Arrays, for_each, size_in_bytes
from ...tree import arrays_of, show_path, split
from ..stack import Stack, take_layers

_LITTLE_COPYING = 2**20  # bytes


class Routes(NamedTuple):
    rows: Int[Array, " tiles"]  # of each tile's entry
    examples: Int[Array, "tiles size"]
    places: Int[Array, " examples"]  # of each example, counted through all the tiles


def call_each(
    call: Callable[[PyTree, Array, PyTree, PRNGKeyArray | None], PyTree],
    stack: Stack[PyTree],
    rows: Int[Array, "examples *choices"],
    x: PyTree,
    key: PRNGKeyArray | None,
    what: str,
) -> PyTree:
    """`call(stack[row], row, x[i], its key)` for each example `i` and each of its rows, stacked."""
    _check_batch(x, rows.shape[0])
    (inputs, skeleton), shape, flat = split(x), rows.shape, rows.ravel()
    choices = math.prod(shape[1:])

    def one(entry: PyTree, row: Array, x: Arrays, n: Array) -> PyTree:
        own = key_at(key, n // choices)
        own = key_at(own, n % choices) if len(shape) > 1 else own
        return call(entry, row, skeleton.fill(x), own)

    size = _tile_size(flat.size, len(stack), size_in_bytes(arrays_of(stack)) // len(stack))
    if size == 1:
        entries, rebuild = take_layers(stack, flat, what)
        inputs = inputs if len(shape) == 1 else [jnp.repeat(x, choices, 0) for x in inputs]
        each = lambda arrays, *rest: one(rebuild(arrays), *rest)
        y = for_each(each, entries, flat, inputs, jnp.arange(flat.size))
    else:
        routes = _route(flat, len(stack), size)
        entries, rebuild = take_layers(stack, routes.rows, what)

        def tile(arrays: Arrays, row: Array, inputs: Arrays, numbers: Array) -> PyTree:
            return for_each(functools.partial(one, rebuild(arrays), row), inputs, numbers)

        inputs = [jnp.asarray(x)[routes.examples // choices] for x in inputs]
        y = for_each(tile, entries, routes.rows, inputs, routes.examples)
        y = _map_arrays(lambda y: jax.lax.collapse(y, 0, 2)[routes.places], y)
    return _map_arrays(lambda y: y.reshape(*shape, *y.shape[1:]), y)


def _map_arrays(f: Callable[[Array], Array], tree: PyTree) -> PyTree:
    arrays, skeleton = split(tree)
    return skeleton.fill(map(f, arrays))


def _check_batch(x: PyTree, n: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(x):
        if eqx.is_array(leaf) and leaf.shape[:1] != (n,):
            raise ValueError(
                f"The bank got {n} ids, but {show_path('x', path)} has shape {leaf.shape}. "
                "Give one example per id along the first axis, or a single id for the whole batch."
            )


def _tile_size(examples: int, entries: int, entry_bytes: int) -> int:
    """A power of two, near half an entry's fair share. With 1, each example copies its entry."""
    if not isinstance(examples, int) or examples * entry_bytes <= _LITTLE_COPYING:
        return 1
    return 1 << max((examples // (2 * entries)).bit_length() - 1, 0)


def _route(rows: Int[ArrayLike, " examples"], entries: int, size: int) -> Routes:
    """Rows that are out of range get tiles of their own, whose row is `entries`."""
    rows = jnp.asarray(rows)
    rows = jnp.where((rows < 0) | (rows >= entries), entries, rows)
    order, counts = jnp.argsort(rows, stable=True), jnp.bincount(rows, length=entries + 1)
    first_example, tile_counts = jnp.cumsum(counts) - counts, (counts + size - 1) // size
    tile_ends = jnp.cumsum(tile_counts)
    first_tile = tile_ends - tile_counts

    # Tiles that are left over repeat the last one.
    most_tiles = (len(rows) + (entries + 1) * (size - 1)) // size
    tiles = jnp.minimum(jnp.arange(most_tiles), tile_ends[-1] - 1)
    own = jnp.searchsorted(tile_ends, tiles, side="right")[:, None]
    within = (tiles[:, None] - first_tile[own]) * size + jnp.arange(size)[None]
    examples = order[first_example[own] + jnp.minimum(within, counts[own] - 1)]
    rank = jnp.zeros_like(order).at[order].set(jnp.arange(len(rows), dtype=order.dtype))
    return Routes(own[:, 0], examples, first_tile[rows] * size + rank - first_example[rows])
