"""A trace over separate layers, as a graph in which what they do alike is one node.

A value that follows from one row of one parameter, from its gradient or from its state is *owned*
by that row. The same operation on the same nodes, for other rows of that parameter, is the same
node with further rows. So Adam on a thousand layers has as many nodes as Adam on one:

    mu[0] * 0.9, mu[1] * 0.9, ...  ->  Node(mul, (mu, 0.9)), with rows 0, 1, ...

A sum, maximum or the like across layers is one node too, whichever order it was written in. Any
other operation across layers is a node of its own, whose operands are particular rows.
It holds that:

- Only the size of the graph depends on what is recognised, and never its meaning. An unknown
  primitive is a node like any other.
- A node is added after its operands, so `nodes` is in an order to run them in.
- For each of its rows, a node records which row it reads of each operand.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...tracing import Equation, Jaxpr, bind, interpret, operation, vmaps_exactly
from ...tree import fingerprint

ALL = "all"
Rows = tuple[int, ...] | Literal["all"]


class Value(NamedTuple):
    node: "Node"
    out: int
    row: int | None  # None if the node has no rows


class Operand(NamedTuple):
    node: "Node"
    out: int
    rows: Rows | None = None  # the particular ones that it reads, if not its user's own


class Reducer(NamedTuple):
    kind: Any  # the dtypes that it suits
    neutral: Any
    reduce: Callable[..., Any]
    combine: Callable[..., Any]


@dataclasses.dataclass(eq=False)
class Node:
    run: Callable[..., Any] | Reducer | int  # for an input, the number of its leaf
    operands: tuple[Operand, ...] = ()
    owner: int | None = None  # a parameter's number
    has_rows: bool = False


_REDUCERS = {
    "add": Reducer(jnp.number, 0, lambda x: jnp.sum(x, dtype=x.dtype), jnp.add),
    "max": Reducer(jnp.floating, -np.inf, functools.partial(jnp.max, initial=-np.inf), jnp.maximum),
    "min": Reducer(jnp.floating, np.inf, functools.partial(jnp.min, initial=np.inf), jnp.minimum),
    "and": Reducer(jnp.bool_, True, jnp.all, jnp.logical_and),
    "or": Reducer(jnp.bool_, False, jnp.any, jnp.logical_or),
}
_OVER_AN_ARRAY = {"reduce_sum": "add"} | {f"reduce_{name}": name for name in _REDUCERS}


@dataclasses.dataclass(eq=False)
class _Chain:
    """A result that may turn out to be part of a longer reduction."""

    name: str
    parts: Sequence[Any]
    finish: Callable[[], Value]
    mixed: bool  # its parts have different owners

    @functools.cached_property
    def value(self) -> Value:
        return self.finish()


class Graph:
    """One trace. Graphs that share `nodes` use the same node for the same thing.

    `nodes` is in an order to run them in. `shown` has, for each parameter, the rows in the trace.
    """

    def __init__(self, nodes: dict[Hashable, Node], shown: dict[int, set[int]]):
        self.nodes, self.shown = nodes, shown
        # For each row of a node, the row that it reads of each operand, or of an input's leaf.
        self.rows: dict[Node, dict[int, tuple[int | None, ...]]] = collections.defaultdict(dict)
        self.effects: list[Value] = []

    def is_whole(self, node: Node) -> bool:
        """Whether all rows of its owner have this node, and each reads its own of the operands."""
        rows = self.rows[node]
        return (
            node.owner is not None
            and rows.keys() == self.shown.get(node.owner)
            and all(read in (row, None) for row, reads in rows.items() for read in reads)
        )

    def input(self, leaf: int, stored: int | None, owner: int | None, row: int | None) -> Value:
        """Row `stored` of a leaf, which belongs to that `row` of a parameter."""
        node = self.nodes.setdefault(("input", leaf), Node(leaf, (), owner, row is not None))
        if row is not None:
            self.rows[node][row] = (stored,)
        return Value(node, 0, row)

    def read(self, jaxpr: Jaxpr, args: Sequence[object]) -> list[Value]:
        return list(map(_finished, interpret(jaxpr, args, self._equation, self.constant)))

    def constant(self, value: Any, kind: Any) -> Value:
        held = isinstance(value, jax.Array)
        key = id(value) if held else fingerprint(np.asarray(value, kind.dtype))
        return Value(self.nodes.setdefault(("constant", key, kind), Node(lambda: [value])), 0, None)

    def _equation(self, eqn: Equation, *args: Any) -> list[Any]:
        name = eqn.primitive.name
        kinds: list[Any] = [v.aval for v in eqn.outvars]
        plain = lambda: self._apply(eqn, list(map(_finished, args)))
        reducer = _REDUCERS.get(_OVER_AN_ARRAY.get(name, name))
        scalar = reducer and not kinds[0].shape and jnp.issubdtype(kinds[0].dtype, reducer.kind)
        if scalar and name in _OVER_AN_ARRAY and _is_chain(args[0], "join"):
            return [self._reduction(_OVER_AN_ARRAY[name], args[0], kinds[0])]
        mixed = any(isinstance(x, _Chain) and x.mixed for x in args)
        owners = set() if mixed else _owners(list(map(_finished, args)))
        mixed = mixed or len(owners) > 1
        if scalar and name in _REDUCERS and (mixed or owners):
            reduce = lambda: self._reduction(name, chain, kinds[0]) if mixed else plain()[0]
            return [chain := _Chain(name, args, reduce, mixed)]
        if mixed and name in ("concatenate", "stack"):
            return [_Chain("join", args, lambda: plain()[0], True)]
        # A call on a whole tree holds what belongs to different owners, and to none.
        if mixed or (owners and len(kinds) > 1):
            if name == "jit":
                return self.read(eqn.params["jaxpr"], args)
            if name == "cond" and not eqn.effects and not eqn.params.get("branches_platforms"):
                return self._both_branches(eqn, _finished(args[0]), args[1:])
        return self._keys(eqn, *args) or plain()

    def _both_branches(self, eqn: Equation, chosen: Value, args: Sequence[object]) -> list[Value]:
        branches = [self.read(branch, args) for branch in eqn.params["branches"]]
        select = lambda *xs: [jax.lax.select_n(*xs)]
        return [self._node("select", select, [chosen, *xs]) for xs in zip(*branches, strict=True)]

    def _keys(self, eqn: Equation, keys: object = None, *_: object) -> list[Value] | None:
        """Random keys that are handed out one to a leaf, as the rows of one node."""
        if eqn.primitive.name not in ("slice", "unstack"):
            return None
        keys = _finished(keys)
        kind: Any = eqn.invars[0].aval
        is_keys = jnp.issubdtype(kind.dtype, jax.dtypes.prng_key) and kind.ndim == 1
        if not is_keys or not vmaps_exactly([kind]) or keys.node.owner is not None:
            return None
        if eqn.primitive.name == "unstack":
            rows, run = range(len(eqn.outvars)), lambda keys: [keys]
        elif eqn.params["limit_indices"][0] == (start := eqn.params["start_indices"][0]) + 1:
            rows, run = [start], lambda keys: [keys[:, None]]
        else:
            return None
        node = Node(run, (_particular(keys),), has_rows=True)
        node = self.nodes.setdefault((eqn.primitive.name, keys), node)
        self.rows[node] = self.rows[node] or dict.fromkeys(range(kind.shape[0]), (None,))
        return [Value(node, 0, row) for row in rows]

    def _apply(self, eqn: Equation, args: list[Value]) -> list[Value]:
        key = object() if eqn.effects else operation(eqn, set())
        alone = bool(eqn.effects) or not vmaps_exactly([v.aval for v in eqn.invars])
        node, _, row = self._node(key, functools.partial(bind, eqn), args, alone)
        if eqn.effects:
            self.effects.append(Value(node, 0, row))
        return [Value(node, i, row) for i in range(len(eqn.outvars))]

    def _node(
        self, key: Hashable, run: Callable[..., object], args: list[Value], alone: bool = False
    ) -> Value:
        owners, reads = _owners(args), tuple(x.row for x in args)
        owner, row = next(iter(owners)) if len(owners) == 1 else (None, None)
        if not owners:
            row = next((read for read in reads if read is not None), None)
        if row is None or alone:
            node = Node(run, tuple(map(_particular, args)), owner if row is None else None)
            return Value(self.nodes.setdefault((key, node.operands), node), 0, None)
        operands = tuple(Operand(x.node, x.out) for x in args)
        node = self.nodes.setdefault((key, operands), Node(run, operands, owner, True))
        if self.rows[node].setdefault(row, reads) != reads:  # such as a second key for this row
            node = self.nodes.setdefault((key, operands, reads), Node(run, operands, owner, True))
            self.rows[node][row] = reads
        return Value(node, 0, row)

    def _reduction(self, name: str, chain: _Chain, kind: object) -> Value:
        groups: dict[tuple[Node, int], list[Any]] = {}
        todo: list[Any] = [chain]
        while todo:
            # A step that every row takes, such as adding an epsilon, is part of each term.
            if _is_chain(part := todo.pop(), chain.name) and (
                part.mixed or not self.is_whole(part.value.node)
            ):
                todo += reversed(part.parts)
            else:
                node, out, row = _finished(part)
                groups.setdefault((node, out), []).append(row)
        terms: list[Operand] = []
        for (node, out), rows in groups.items():
            if not node.has_rows:
                terms += [Operand(node, out)] * len(rows)
            else:
                each_once = self.is_whole(node) and sorted(rows) == sorted(self.rows[node])
                terms.append(Operand(node, out, ALL if each_once else tuple(rows)))
        node = Node(_REDUCERS[name], tuple(terms))
        return Value(self.nodes.setdefault((name, kind, *terms), node), 0, None)


def _is_chain(x: object, name: str) -> bool:
    return isinstance(x, _Chain) and x.name == name


def _finished(x: Any) -> Value:
    return x.value if isinstance(x, _Chain) else x


def _particular(x: Value) -> Operand:
    return Operand(x.node, x.out, None if x.row is None else (x.row,))


def _owners(values: Sequence[Value]) -> set[tuple[int, int | None]]:
    return {(x.node.owner, x.row) for x in values if x.node.owner is not None}
