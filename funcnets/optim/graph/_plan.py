"""Traces a function on lists and dicts, and finds how to run it on stacks.

A node is *aligned* if every row of its owner has it, and it reads only aligned nodes, row by row.
It then runs on the stored arrays as they come, however many rows they have. That is why a plan that
was traced on a sample can run on all layers, and one that was traced on a whole bank on a few of
its entries, unless it has *singled out* their parameters. Any other node gathers the rows it needs.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from ...tracing import Aval, trace
from ...tree import split
from ..view import View
from ._graph import ALL, Graph, Node, Operand, Reducer, Value


@dataclasses.dataclass(frozen=True)
class Traced:
    """An array of the function's result."""

    value: Value
    shape: tuple[int, ...]
    dtype: Any


class Output(NamedTuple):
    """One stored array of the result."""

    items: Sequence[Traced | None]  # for each row shown. None if it is frozen
    sizes: tuple[int, ...]  # of its leading axes
    owner: int | None = None
    owner_rows: Sequence[int] | None = None  # for each of its rows, unless they are the same


class Plan:
    """`f(view.show(arguments))`. Its `result` has a Traced for each array.

    Set `outputs` to the stored arrays that are wanted of it.
    """

    def __init__(
        self,
        f: Callable[[PyTree], PyTree],
        arguments: PyTree,
        view: View,
        nodes: dict[Hashable, Node],
    ):
        self.view, self.shown = view, view.show(arguments)
        self.outputs: list[Output] = []
        leaves = jax.tree.leaves(arguments)
        slots = [x for x in jax.tree.leaves(self.shown) if eqx.is_array(leaves[x.leaf])]
        self.first_slots = {slot.leaf: slot for slot in reversed(slots)}
        types = {i: _row_type(leaves[i], len(x.sizes)) for i, x in self.first_slots.items()}

        def flat(arrays: list[Array]) -> Any:
            fresh = iter(arrays)
            fill = lambda x: next(fresh) if x.leaf in types else leaves[x.leaf]
            return split(f(jax.tree.map(fill, self.shown)))

        program, consts, skeleton = trace(flat, [types[slot.leaf] for slot in slots])
        shown_rows = collections.defaultdict(set)
        for place in jax.tree.leaves(view.places):
            shown_rows[place.parameter].update([] if place.frozen else [place.row])
        self.graph = graph = Graph(nodes, shown_rows)
        owned = lambda x: (x.place.parameter, x.place.row) if x.place else (None, x.row)
        inputs = [graph.input(x.leaf, x.row, *owned(x)) for x in slots]
        consts = map(graph.constant, consts, program.in_types)
        values = graph.read(program.jaxpr, [*consts, *inputs])
        self.result = skeleton.fill(
            Traced(value, t.shape, t.dtype)
            for value, t in zip(values, program.out_types, strict=True)
        )

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Those that the outputs need, in an order to run them in."""
        needed = {x.value.node for output in self.outputs for x in output.items if x}
        needed.update(x.node for x in self.graph.effects)
        for node in reversed(self.graph.nodes.values()):
            if node in needed:
                needed.update(x.node for x in node.operands)
        return [node for node in self.graph.nodes.values() if node in needed]

    @functools.cached_property
    def aligned(self) -> set[Node]:
        aligned: set[Node] = set()
        for node in filter(self.graph.is_whole, self.nodes):
            if isinstance(node.run, int):
                fits = self.first_slots[node.run].sizes == self.view.sizes[node.owner or 0]
            else:
                fits = all(x.node in aligned for x in node.operands if x.node.has_rows)
            aligned.update([node] * fits)
        return aligned

    @functools.cached_property
    def singled_out(self) -> set[int | None]:
        """The parameters whose rows are not all treated alike. None stands for rows of no owner."""
        owners = {x.owner for x in self.nodes if x.has_rows and x not in self.aligned}
        owners |= {
            x.node.owner for n in self.nodes for x in n.operands if x.rows not in (None, ALL)
        }
        return owners | {x.owner for x in self.outputs if not self.source(x) or x.owner_rows}

    def source(self, output: Output) -> Operand | None:
        """The one node that gives all rows of an output, if there is one."""
        values = {row: x.value for row, x in enumerate(output.items) if x}
        node, out, _ = next(iter(values.values()))
        n_rows = math.prod(self.view.sizes[node.owner or 0])
        if node.has_rows and not (node in self.aligned and len(output.items) == n_rows):
            return None
        own = lambda row: Value(node, out, row if node.has_rows else None)
        return Operand(node, out) if all(x == own(row) for row, x in values.items()) else None

    def holds_for_all_layers(self, other: "Plan") -> bool:
        """Given the plan of another sample, whether this one does not depend on their size."""
        summary = lambda plan: [plan.source(x) or x for x in plan.outputs]
        is_short = lambda x: len(x.items) < math.prod(x.sizes)
        return (
            not (self.graph.effects or other.graph.effects)
            and all(plan.singled_out.isdisjoint(self.view.shortened) for plan in (self, other))
            and not any(node.has_rows and node.owner is None for node in self.nodes)
            and not any(is_short(x) and not self.source(x) for x in self.outputs)
            and summary(self) == summary(other)
        )

    def reads(self, owners: set[int]) -> set[Node]:
        """The nodes that follow from these parameters, other than through a sum or the like."""
        found: set[Node] = set()
        for node in self.nodes:
            passes = not isinstance(node.run, Reducer)
            if node.owner in owners or (passes and any(x.node in found for x in node.operands)):
                found.add(node)
        return found


def _row_type(array: Array, depth: int) -> Aval:
    kind = jax.typeof(array)
    sharding = kind.sharding.update(spec=jax.P(*kind.sharding.spec[depth:]))
    return kind.update(shape=kind.shape[depth:], sharding=sharding)
