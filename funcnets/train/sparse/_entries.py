"""The bank entries that one step looks up: how to take them out, and put them back.

This only saves work. Which entries a step *uses* follows from their gradient, in `used`, whether
the gradient is that of a few rows or of the whole bank.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ...containers import Level, Levels, entry_levels
from ...tracing import Program, trace
from ...tree import KeyPath, choose
from ._lookups import Found, Index, Reader, Table


class Entries:
    """Rows of each bank that include all those used. Their number is known while tracing.

    `loss` takes `held`, and then the parameters in the order of `levels`. Its first output is the
    value. Where that reads a bank other than by lookups, all the bank's rows are taken, as they
    are of a bank that is not among the `groups`, or has more lookups than `most_rows`.
    """

    def __init__(
        self,
        loss: Program,
        held: Sequence[Array],
        parameters: Mapping[KeyPath, Array],
        levels: Mapping[KeyPath, Levels],
        groups: Sequence[Levels],
        most_rows: float = math.inf,
    ):
        self.loss, self.held, self.parameters = loss, held, parameters
        self.levels = {path: entry_levels(levels[path]) for path in parameters}
        self._depths = {path: len(levels[path]) for path in parameters}
        found, read_whole = self._find() if groups else ([], set())
        whole = {level for path in read_whole for level in self.levels[path]}
        self.rows: dict[Level, Any] = {}  # sorted, and padded with the size; absent for all rows
        for level in (group[-1] for group in groups if group[-1] not in whole):
            rows = [_inside(indices[-1], level).ravel() for at, indices in found if at[-1] == level]
            if (most := sum(x.size for x in rows)) < level.size and most <= most_rows:
                rows = jnp.concatenate(rows) if rows else np.zeros(0, np.int32)
                self.rows[level] = rows if most < 2 else _unique(rows, level.size)

    def _find(self) -> tuple[list[Found], set[KeyPath]]:
        tables = [path for path, levels in self.levels.items() if levels]

        def search(full: list[Array]) -> tuple[list[Array], Any]:
            args = dict(self.parameters)
            for path, x in zip(tables, full, strict=True):
                args[path] = Table(x, args[path], (), self.levels[path])  # pyright: ignore
            value = (reader := Reader(None))(self.loss.jaxpr, [*self.held, *args.values()])[0]
            indices, treedef = jax.tree.flatten([indices for _, indices in reader.found])
            return [value, *indices], ([at for at, _ in reader.found], treedef)

        full = [self.parameters[path] for path in tables]
        program, held, (where, treedef) = trace(search, full)
        is_value = [i == 0 for i in range(len(program.out_types))]
        read_whole = itertools.compress(tables, program.only(is_value, False)[1][len(held) :])
        program, taken = program.only([not x for x in is_value], False)
        indices = treedef.unflatten(program(*itertools.compress([*held, *full], taken)))
        return list(zip(where, indices, strict=True)), set(read_whole)

    def evaluate(self, parts: Mapping[KeyPath, Array]) -> list[Array]:
        """The loss's outputs, as a function of the parameters' rows."""

        def argument(path: KeyPath, full: Array) -> Array | Table:
            if not (index := self._index(path)):
                return parts[path]
            return Table(full, parts[path], (), self.levels[path]) if _has_rows(index) else full

        args = [*self.held, *itertools.starmap(argument, self.parameters.items())]
        return Reader(self._place)(self.loss.jaxpr, args)

    def take(self, path: KeyPath | None, array: object) -> Any:
        """The rows of a parameter, or of an array that has its leading axes."""
        if not (index := self._index(path)):
            return array
        # Without the barrier, XLA copies the whole array to keep these reads before the writes.
        return jax.lax.optimization_barrier(jnp.asarray(array).at[index].get(mode="clip"))

    def put(self, path: KeyPath | None, array: Array, rows: Array) -> Array:
        if not (index := self._index(path)):
            return rows
        if not _has_rows(index):
            return array
        return array.astype(rows.dtype).at[index].set(rows, mode="drop")

    def spread(self, path: KeyPath, gradient: Array) -> Array:
        """The gradient of a whole parameter, from that of its rows in an outermost bank.

        XLA fuses these selects into the optimiser, while a scatter would be written out and read.
        """
        if not self._index(path):
            return gradient
        bank, whole = self.levels[path][0], jnp.zeros_like(self.parameters[path], gradient.dtype)
        for row, own in zip(self.rows[bank], gradient, strict=True):
            whole = choose(jnp.arange(bank.size) == row, jnp.broadcast_to(own, whole.shape), whole)
        return whole

    def used(
        self, gradients: Mapping[KeyPath, Array], unfrozen: Mapping[KeyPath, object]
    ) -> dict[KeyPath, Bool[Array, "*layers"]]:
        """For each parameter in a bank, its unfrozen rows in the entries that have a gradient."""
        by_bank: dict[Levels, Bool[Array, "*entries"]] = {}
        rows = {}
        for path, levels in self.levels.items():
            if levels:
                shape = gradients[path].shape[: self._depths[path]]
                rows[path] = unfrozen[path] if path in unfrozen else jnp.ones(shape, bool)
                moves = choose(rows[path], gradients[path] != 0, False)
                moves = moves.any(range(len(levels), moves.ndim))
                by_bank[levels] = moves | by_bank.get(levels, False)
        return {path: choose(by_bank[self.levels[path]], x, False) for path, x in rows.items()}

    def _place(self, level: Level, index: Index) -> Index:
        """Where a row of the bank is among those taken. Out of range, if the row is."""
        index = _inside(index, level)
        if level not in self.rows:
            return index
        rows = self.rows[level]
        place = jnp.searchsorted(rows, index, method="compare_all" if len(rows) <= 256 else "scan")
        return jnp.where(index < level.size, place, len(rows)).astype(jnp.int32)

    def _index(self, path: KeyPath | None) -> tuple[Array, ...]:
        levels = () if path is None else self.levels[path]
        if not self.rows.keys() & set(levels):
            return ()
        return jnp.ix_(*(self.rows.get(level, np.arange(level.size)) for level in levels))


def _has_rows(index: tuple[Array, ...]) -> bool:
    return all(rows.size for rows in index)


def _inside(index: Index, level: Level) -> Index:
    """`index`, with the size for whatever is out of range."""
    return jnp.where((index >= 0) & (index < level.size), index, level.size).astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=1)
def _unique(rows: Index, size: int) -> Index:
    rows = jnp.sort(rows)
    return jnp.sort(rows.at[1:].set(jnp.where(rows[1:] == rows[:-1], size, rows[1:])))
