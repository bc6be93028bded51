"""A trace over separate layers, as a graph in which what they do alike is one node.

Each value belongs to one layer, to the parameters in no stack, or to nobody. Equal operations
on the same nodes, each within one layer, are the same node. A sum, maximum or the like across
layers is one node too, whichever order it was written in.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ..loops import bind, interpret, operation
from ..tree import fingerprint
from ._levels import entry_levels
from ._view import Axes, Axis


class Member(NamedTuple):
    """One layer, or if it is at None, all of them. Without axes, the parameters in no stack."""

    axes: Axes
    at: tuple[int, ...] | None

    def entry(self) -> "Member | None":
        """The bank entry that this is part of."""
        axes = entry_levels(self.axes)
        return Member(axes, self.at and self.at[: len(axes)]) if axes else None


class Value(NamedTuple):
    node: "Node"
    out: int
    member: Member | None  # in a node's operands, None also means: whichever the node is run for


@dataclasses.dataclass(eq=False)
class Node:
    run: Any  # a function of the operands; a Reducer; or for an input, whatever describes it
    operands: tuple[Value, ...] | None  # None for an input
    axes: Axes | None  # None if it belongs to nobody
    counts: bool = False  # it follows from step counts, of which each entry has its own
    apart: bool = False  # it reads particular layers, and cannot be computed for all at once


class Reducer(NamedTuple):
    kind: Any  # the dtypes that it suits
    neutral: Any
    reduce: Callable[..., Any]
    combine: Callable[..., Any]


_REDUCERS = {
    "add": Reducer(jnp.number, 0, lambda x: jnp.sum(x, dtype=x.dtype), jnp.add),
    "max": Reducer(jnp.floating, -np.inf, jnp.max, jnp.maximum),
    "min": Reducer(jnp.floating, np.inf, jnp.min, jnp.minimum),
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
    mixed: bool  # its parts belong to different layers

    @functools.cached_property
    def value(self) -> Value:
        return self.finish()


class Graph:
    """One trace. Graphs that share `nodes` use the same node for the same thing."""

    def __init__(self, nodes: dict[Hashable, Node], shown: Callable[[Axis], int]):
        self.nodes, self.shown = nodes, shown
        self.indices: dict[Node, set[Any]] = collections.defaultdict(set)
        self.effects: list[Value] = []

    def is_whole(self, node: Node) -> bool:
        """Whether every layer has this node."""
        if node.axes is None or node.apart:
            return False
        return len(self.indices[node]) == self._count(node.axes)

    def input(self, key: Hashable, source: Any, member: Member | None, counts: bool) -> Value:
        node = Node(source, None, member and member.axes, counts)
        return self._intern(("input", key), node, member)

    def read(self, jaxpr: Any, args: Sequence[Any]) -> list[Value]:
        return list(map(_finished, interpret(jaxpr, args, self._equation, self.constant)))

    def constant(self, value: Any, kind: Any) -> Value:
        held = isinstance(value, jax.Array)
        key = id(value) if held else fingerprint(np.asarray(value, kind.dtype))
        return self._intern(("constant", key, kind), Node(lambda: [value], (), None), None)

    def _count(self, axes: Axes) -> int:
        return int(np.prod([self.shown(axis) for axis in axes]))

    def _intern(self, key: Hashable, node: Node, member: Member | None) -> Value:
        node = self.nodes.setdefault(key, node)
        if member is not None:
            self.indices[node].add(member.at)
        return Value(node, 0, member)

    def _equation(self, eqn: JaxprEqn, *args: Any) -> list[Any]:
        name = eqn.primitive.name
        kinds: list[Any] = [v.aval for v in eqn.outvars]
        plain = lambda: self._apply(eqn, list(map(_finished, args)))
        reducer = _REDUCERS.get(_OVER_AN_ARRAY.get(name, name))
        scalar = reducer and not kinds[0].shape and jnp.issubdtype(kinds[0].dtype, reducer.kind)
        if scalar and name in _OVER_AN_ARRAY and _is_chain(args[0], "join"):
            return [self._reduction(_OVER_AN_ARRAY[name], args[0], kinds[0])]
        if not _is_mixed(args):
            outs = plain()
            chains = scalar and name in _REDUCERS and outs[0].member is not None
            return [_Chain(name, args, lambda: outs[0], False)] if chains else outs
        if scalar and name in _REDUCERS:
            chain = _Chain(name, args, lambda: self._reduction(name, chain, kinds[0]), True)
            return [chain]
        if name in ("concatenate", "stack"):
            return [_Chain("join", args, lambda: plain()[0], True)]
        if name == "jit":
            return self.read(eqn.params["jaxpr"], args)
        if name == "cond" and not eqn.effects:
            branches = [self.read(branch, args[1:]) for branch in eqn.params["branches"]]
            select = lambda *xs: [jax.lax.select_n(*xs)]
            index = _finished(args[0])
            return [
                self._node("select", select, [index, *xs]) for xs in zip(*branches, strict=True)
            ]
        return plain()

    def _apply(self, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
        key = object() if eqn.effects else operation(eqn, set())
        value = self._node(key, functools.partial(bind, eqn), args)
        if eqn.effects:
            self.effects.append(value)
        return [value._replace(out=i) for i in range(len(eqn.outvars))]

    def _node(self, key: Hashable, run: Callable[..., Any], args: list[Value]) -> Value:
        members = {x.member for x in args} - {None}
        if len(members) > 1:
            entries = {member.entry() for member in members if member}
            member, counts = entries.pop() if len(entries) == 1 else None, False
        else:
            member = next(iter(members), None)
            counts = member is None and any(x.node.counts for x in args)
            args = [x._replace(member=None) for x in args]
        apart = member is not None and (len(members) > 1 or any(x.node.apart for x in args))
        node = Node(run, tuple(args), member and member.axes, counts, apart)
        return self._intern((key, node.operands), node, member)

    def _reduction(self, name: str, chain: _Chain, kind: Any) -> Value:
        groups: dict[tuple[Node, int], list[Value]] = {}
        todo: list[Any] = [chain]
        while todo:
            if _is_chain(part := todo.pop(), chain.name):
                todo += reversed(part.parts)
            else:
                part = _finished(part)
                groups.setdefault(part[:2], []).append(part)
        terms: list[Value] = []
        for (node, out), parts in groups.items():
            every = node.axes and self.is_whole(node)
            every = every and len(set(parts)) == len(parts) == len(self.indices[node])
            terms += [Value(node, out, Member(node.axes or (), None))] if every else parts
        return self._intern((name, kind, *terms), Node(_REDUCERS[name], tuple(terms), None), None)


def _is_chain(x: Any, name: str) -> bool:
    return isinstance(x, _Chain) and x.name == name


def _finished(x: Any) -> Value:
    return x.value if isinstance(x, _Chain) else x


def _is_mixed(args: Sequence[Any]) -> bool:
    if any(isinstance(x, _Chain) and x.mixed for x in args):
        return True
    return len({_finished(x).member for x in args} - {None}) > 1
