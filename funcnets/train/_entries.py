"""The bank entries that one step uses: how to take them out, and how to put them back."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ..loops import Program, trace
from ..tree import choose
from ._levels import Level, Levels, Path, entry_levels
from ._lookups import Found, Index, Reader, Table
from ._view import Axis

# There XLA fuses the write of a single row with reads of other arrays, and so copies those whole.
COPIES_FOR_ONE_ROW = jax.__version_info__ < (0, 11)


class Entries:
    """Rows of each bank that include all those used. Their number is known while tracing.

    `loss` takes `held`, and then the parameters in the order of `levels`. Its first output is the
    value. Where that reads a bank other than by lookups, all the bank's rows are taken.
    """

    def __init__(
        self,
        loss: Program,
        held: Sequence[Array],
        parameters: Mapping[Path, Array],
        levels: Mapping[Path, Levels],
        groups: Sequence[Levels],
    ):
        self.loss, self.held, self.parameters, self.groups = loss, held, parameters, groups
        self.used: dict[Level, Bool[Array, "*rows"]] = {}
        self.levels = {path: entry_levels(levels[path]) for path in parameters}
        self.found, self.read_whole = self._find() if groups else ([], set())
        whole = {level for path in self.read_whole for level in self.levels[path]}
        self.rows: dict[Level, Any] = {}  # sorted, and padded with the size; absent for all rows
        for level in (group[-1] for group in groups if group[-1] not in whole):
            rows = [
                _inside(found[-1], level).ravel() for at, found in self.found if at[-1] == level
            ]
            if COPIES_FOR_ONE_ROW and sum(x.size for x in rows) == 1:
                rows.append(jnp.full(1, level.size, jnp.int32))
            if (most := sum(x.size for x in rows)) < level.size:
                rows = jnp.concatenate(rows) if rows else np.zeros(0, np.int32)
                self.rows[level] = rows if most < 2 else _unique(rows, level.size)

    def _find(self) -> tuple[list[Found], set[Path]]:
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

    def evaluate(self, parts: Mapping[Path, Array]) -> list[Array]:
        """The loss's outputs, as a function of the parameters' rows."""

        def argument(path: Path, full: Array) -> Any:
            levels = self.levels[path]
            if path not in parts:
                return full
            return Table(full, parts[path], (), levels) if self._index(levels) else parts[path]

        args = [*self.held, *itertools.starmap(argument, self.parameters.items())]
        return Reader(self._place)(self.loss.jaxpr, args)

    def size(self, level: Level) -> int:
        return len(self.rows[level]) if level in self.rows else level.size

    def takes(self, levels: Levels) -> bool:
        """Whether the step may touch anything under these levels."""
        return all(map(self.size, levels))

    def axis(self, level: Level) -> Axis:
        return Axis(level.path if level.in_bank else None, self.size(level), level.in_bank)

    def take(self, array: Any, levels: Levels) -> Any:
        if not self.takes(levels):
            return np.empty((*map(self.size, levels), *array.shape[len(levels) :]), bool)
        index = self._index(levels)
        # Without the barrier, XLA copies the whole array to keep these reads before the writes.
        return (
            jax.lax.optimization_barrier(jnp.asarray(array).at[index].get(mode="clip"))
            if index
            else array
        )

    def put(self, array: Array, rows: Array, levels: Levels) -> Array:
        index = self._index(levels)
        return array.astype(rows.dtype).at[index].set(rows, mode="drop") if index else rows

    def note_use(self, gradients: Mapping[Path, Array]) -> None:
        """Finds which of the rows were looked up, or else have a gradient."""
        for group in filter(self.takes, self.groups):
            used = jnp.zeros(tuple(map(self.size, group)), bool)
            for indices in (indices for at, indices in self.found if at == group):
                places = jnp.broadcast_arrays(*map(self._place, group, indices))
                used = used.at[tuple(places)].set(True, mode="drop")
            for path in self.parameters:
                if path in self.read_whole and self.levels[path] == group:
                    used |= (gradients[path] != 0).reshape(*used.shape, -1).any(-1)
            self.used[group[-1]] = used

    def present(self, levels: Levels, unfrozen: Any = None) -> Bool[Array, "*layers"] | None:
        """Which of the layers that `take` gives are to be stepped. None for all."""
        unfrozen = None if unfrozen is None else self.take(unfrozen, levels)
        if not (group := entry_levels(levels)):
            return unfrozen
        everywhere = jnp.ones(tuple(map(self.size, levels)), bool)
        return choose(self.used[group[-1]], everywhere if unfrozen is None else unfrozen, False)

    def _place(self, level: Level, index: Index) -> Index:
        """Where a row of the bank is among those taken. Out of range, if the row is."""
        index = _inside(index, level)
        if level not in self.rows:
            return index
        rows = self.rows[level]
        place = jnp.searchsorted(rows, index, method="compare_all" if len(rows) <= 256 else "scan")
        return jnp.where(index < level.size, place, len(rows)).astype(jnp.int32)

    def _index(self, levels: Levels) -> tuple[Array, ...]:
        levels = entry_levels(levels)
        if not self.rows.keys() & set(levels):
            return ()
        return jnp.ix_(*(self.rows.get(level, np.arange(level.size)) for level in levels))


def _inside(index: Index, level: Level) -> Index:
    """`index`, with the size for whatever is out of range."""
    return jnp.where((index >= 0) & (index < level.size), index, level.size).astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=1)
def _unique(rows: Index, size: int) -> Index:
    rows = jnp.sort(rows)
    return jnp.sort(rows.at[1:].set(jnp.where(rows[1:] == rows[:-1], size, rows[1:])))
