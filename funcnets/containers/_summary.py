"""A table of what a model holds."""

import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..tree import frozen_layers, is_array, is_data, is_frozen, layers_of
from .bank import Bank, directory_of, groups_of
from .roll import Rolled, placed_parts
from .stack import Stack


class Row(NamedTuple):
    path: str
    what: str
    shapes: Sequence[tuple[int, ...]] = ()  # of one layer's array; none for a container
    parameters: int = 0
    frozen: int = 0
    bytes: int = 0

    def counts(self) -> tuple[int, int, int]:
        return self.parameters, self.frozen, self.bytes

    def joined(self, other: "Row") -> "Row":
        counts = map(operator.add, self.counts(), other.counts())
        return Row(self.path, self.what, [*self.shapes, *other.shapes], *counts)


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table. Statistics and integer arrays count among the bytes only."""

    rows: tuple[Row, ...]
    parameters: int
    trainable: int
    bytes: int

    def __repr__(self) -> str:
        count = lambda n: f"{n:,}" if n else ""
        table = [("", "", "parameters", "frozen", "bytes")]
        table += [(row.path, _describe(row), *map(count, row.counts())) for row in self.rows]
        totals = self.parameters, self.parameters - self.trainable, self.bytes
        table += [("total", "", *map(count, totals))]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        cells = (zip(line, "<<>>>", widths, strict=True) for line in table)
        return "\n".join(
            "  ".join(f"{c:{side}{n}}" for c, side, n in line).rstrip() for line in cells
        )


def summary(model: PyTree) -> Summary:
    """Shapes, parameters and bytes, with one row for all layers of a stack or entries of a bank.

    >>> fn.summary({"blocks": fn.Stack.of([{"w": jnp.ones((4, 2))}] * 3), "b": jnp.ones(2)})
                                       parameters  frozen  bytes
    ['b']               float32[2]              2              8
    ['blocks']          Stack of 3
    ['blocks'][:]['w']  float32[4, 2]          24             96
    total                                      26            104
    """
    merged: dict[tuple[str, str], Row] = {}
    for row in _rows(model, "", (), False):
        key = row.path, row.what
        merged[key] = merged[key].joined(row) if key in merged else row
    rows = tuple(merged.values())
    parameters, frozen = sum(row.parameters for row in rows), sum(row.frozen for row in rows)
    return Summary(rows, parameters, parameters - frozen, sum(row.bytes for row in rows))


def _rows(tree: PyTree, outer: str, lengths: tuple[int, ...], in_data: bool) -> Iterator[Row]:
    starts_data = lambda x: not in_data and is_data(x)
    is_part = lambda x: isinstance(x, (Stack, Bank, Rolled)) or starts_data(x) or is_frozen(x)
    for path, node in jax.tree.leaves_with_path(tree, is_part):
        name = (outer + jax.tree_util.keystr(path)).removeprefix(".")
        inside = lambda stack, index, name=name: _rows(
            layers_of(stack), name + index, (*lengths, len(stack)), in_data
        )
        if isinstance(node, Stack):
            yield Row(name, f"Stack of {len(node):,}")
            yield from inside(node, "[:]")
        elif isinstance(node, Bank):
            shapes = f" in {len(groups_of(node))} shapes" * (len(groups_of(node)) > 1)
            yield Row(
                name,
                f"Bank of {len(node):,}{shapes}" + ", padded" * bool(directory_of(node).widths),
            )
            for group in groups_of(node):
                yield from inside(group, "[name]")
        elif isinstance(node, Rolled):
            yield Row(name, f"{len(node):,} rolled layers")
            for start, part, period, repeats in placed_parts(node):
                if repeats == 1:
                    yield from _rows(part, f"{name}[{start}]", lengths, in_data)
                else:
                    yield from inside(part, f"[{start}:{start + period * repeats}]")
        elif starts_data(node):
            yield from _rows(node, name, lengths, True)
        elif is_array(array := node.value if is_frozen(node) else node):
            yield _array_row(name, node, array, lengths, in_data)


def _array_row(
    name: str, node: object, array: Array, lengths: tuple[int, ...], in_data: bool
) -> Row:
    size, shape = math.prod(array.shape), array.shape[len(lengths) :]
    counted = not in_data and jnp.issubdtype(array.dtype, jnp.inexact)
    frozen = int(frozen_layers(node, lengths).sum()) * math.prod(shape)
    return Row(
        name,
        str(array.dtype),
        [shape],
        size * counted,
        frozen * counted,
        size * array.dtype.itemsize,
    )


def _describe(row: Row) -> str:
    if not row.shapes:
        return row.what
    if len(set(map(len, row.shapes))) > 1:
        return f"{row.what}[...]"
    span = lambda sizes: f"{min(sizes)}..{max(sizes)}" if len(set(sizes)) > 1 else str(sizes[0])
    return f"{row.what}[{', '.join(map(span, zip(*row.shapes, strict=True)))}]"
