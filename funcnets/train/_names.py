"""Names every layer's leaves as they would be named in lists and dicts."""

import abc
import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PyTree

from ..containers import Bank, Rolled
from ..loops import PerLayer, Stack
from ..tree import Fixed, Frozen
from ._state import State

Parts = tuple[Any, ...]


class Named(NamedTuple):
    """One stored leaf: an array with leading axes of `lengths`, or what all those layers share."""

    names: list[str]
    lengths: tuple[int, ...]
    leaf: Any
    in_state: bool = False  # it is an optimiser's


class Saved(abc.ABC):
    """A Trainer, which is named as its State is."""

    __slots__ = ()

    @abc.abstractmethod
    def _state(self) -> State: ...

    @abc.abstractmethod
    def _with_state(self, state: State) -> Any: ...

    @abc.abstractmethod
    def _files(self) -> set[Any]:
        """The paths that its run has been saved to or loaded from."""


def map_named(f: Callable[[Named], Any], tree: PyTree, root: Parts = ()) -> PyTree:
    """Replaces each leaf, `Fixed` and `PerLayer`. What is frozen stays so, and keeps its name."""

    def walk(tree: PyTree, outer: list[Parts], lengths: tuple[int, ...]) -> PyTree:
        def visit(path: Any, node: Any) -> Any:
            own = tuple(_escape(jax.tree_util.keystr((key,), simple=True)) for key in path)
            here = [parts + own for parts in outer]
            if isinstance(node, Frozen):
                return Frozen(walk(node.value, here, lengths), node.where)
            if isinstance(node, Saved):
                return trainer(node, *here)
            if isinstance(node, Stack):
                return layers(node, here, range(len(node)), lengths)
            if isinstance(node, Bank) and type(node._groups) is tuple:
                pairs = zip(node._groups, node._directory.members, strict=True)
                groups = [layers(g, here, list(map(_escape, names)), lengths) for g, names in pairs]
                return _holding(node, tuple(groups))
            if isinstance(node, Rolled) and type(node._parts) is tuple:
                return rolled(node, [(*parts, 0) for parts in here], lengths)
            return f(Named([".".join(map(str, parts)) or "%" for parts in here], lengths, node))

        whole = Stack, Bank, Rolled, Fixed, PerLayer, Frozen, Saved
        return jax.tree.map_with_path(visit, tree, is_leaf=lambda x: isinstance(x, whole))

    def trainer(node: Saved, outer: Parts) -> Any:
        def field(name: str, tree: PyTree) -> PyTree:
            in_state = name in ("opt_state", "entries")
            return map_named(lambda x: f(x._replace(in_state=in_state)), tree, (*outer, name))

        return node._with_state(State(*map(field, State._fields, node._state())))

    def layers(stack: Any, outer: list[Parts], labels: Any, lengths: tuple[int, ...]) -> Any:
        if not isinstance(stack, Stack):  # an optimiser's mask has left it out
            return walk(stack, outer, lengths)
        inner = [(*parts, label) for parts in outer for label in labels]
        return _holding(stack, walk(stack._layers, inner, (*lengths, len(stack))))

    def rolled(node: Rolled, outer: list[Parts], lengths: tuple[int, ...]) -> Rolled:
        """Each of `outer` ends in the position of this list's first layer."""

        def part(start: int, part: Any, period: int, repeats: int) -> Any:
            at = lambda *starts: [(*p[:-1], p[-1] + i) for p in outer for i in starts]
            starts = range(start, start + period * repeats, period)
            if repeats == 1:
                return walk(part, at(start), lengths)
            inner = lambda x, *a: (rolled if period > 1 and isinstance(x, Rolled) else walk)(x, *a)
            if isinstance(part, Stack):
                return _holding(part, inner(part._layers, at(*starts), (*lengths, repeats)))
            items, treedef = jax.tree.flatten(part, lambda x: x is not part)  # a list, or masked
            return treedef.unflatten(
                inner(x, at(i), lengths) for x, i in zip(items, starts, strict=False)
            )

        return _holding(node, tuple(part(*placed) for placed in node._placed()))

    return walk(tree, [root], ())


def named_leaves(tree: PyTree, root: Parts = ()) -> list[Named]:
    found: list[Named] = []
    map_named(lambda named: found.append(named) or named.leaf, tree, root)
    counts = collections.Counter(name for named in found for name in named.names)
    if clashes := [name for name, n in counts.items() if n > 1]:
        raise ValueError(
            f"Two leaves would both be named {clashes[0]!r}. Rename one of their keys."
        )
    return found


def _holding(container: eqx.Module, child: Any) -> Any:
    """A container with another value in its one field that is not static."""
    return jax.tree.structure(container, lambda x: x is not container).unflatten([child])


def _escape(part: str) -> str:
    reserved = part == "__metadata__"
    return "%5F" + part[1:] if reserved else part.replace("%", "%25").replace(".", "%2E")
