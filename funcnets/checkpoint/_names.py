"""Names every layer's leaves as they would be named in lists and dicts."""

import collections
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PyTree

from ..containers.bank import Bank, directory_of, groups_of
from ..containers.roll import Rolled, is_intact, placed_parts
from ..containers.stack import Stack
from ..optim import State
from ..tree import Fixed, Frozen, KeyPath, PerLayer, by_path, holding, layers_of
from ._saved import Saved

Name = tuple[Any, ...]  # the parts of a name, escaped


class Named(NamedTuple):
    """One stored leaf: an array with leading axes of `lengths`, or what all those layers share."""

    names: list[str]
    lengths: tuple[int, ...]
    leaf: Any
    in_state: bool = False  # it is an optimiser's
    entries: tuple[int, ...] = ()  # how many parts of each name lead to each bank entry around it
    is_mode: bool = False  # it is a module's `inference` flag


class _Within(NamedTuple):
    """The layers around a part of a tree."""

    lengths: tuple[int, ...] = ()
    entries: tuple[int, ...] = ()

    def repeated(self, n: int) -> "_Within":
        return self._replace(lengths=(*self.lengths, n))


def map_named(
    f: Callable[[Named], object],
    tree: PyTree,
    root: Name = (),
    on_trainer: Callable[[Saved, Name], object] | None = None,
) -> PyTree:
    """Replaces each leaf, `Fixed` and `PerLayer`. What is frozen stays so, and keeps its name."""

    def walk(tree: PyTree, outer: list[Name], within: _Within) -> PyTree:
        def visit(path: Any, node: object) -> Any:
            own = name_of(path)
            here = [parts + own for parts in outer]
            if isinstance(node, Frozen):
                return Frozen(walk(node.value, here, within), node.where)
            if isinstance(node, Saved):
                return (on_trainer or trainer)(node, *here)
            if isinstance(node, Stack):
                return layers(node, here, range(len(node)), within)
            if isinstance(node, Bank) and type(groups_of(node)) is tuple:
                inside = within._replace(entries=(*within.entries, len(here[0]) + 1 if here else 0))
                pairs = zip(groups_of(node), directory_of(node).members, strict=True)
                return holding(
                    node, tuple(layers(g, here, name_of(own), inside) for g, own in pairs)
                )
            if isinstance(node, Rolled) and is_intact(node):
                return rolled(node, [(*parts, 0) for parts in here], within)
            is_mode = own[-1:] == ("inference",) and path[:-1] in with_modes
            names = list(map(joined, here))
            return f(Named(names, within.lengths, node, False, within.entries, is_mode))

        def is_whole(path: KeyPath, node: object) -> bool:
            if "inference" in getattr(type(node), "__dataclass_fields__", ()) and isinstance(
                node, eqx.Module
            ):
                with_modes.add(path)
            return isinstance(node, (Stack, Bank, Rolled, Fixed, PerLayer, Frozen, Saved))

        with_modes: set[KeyPath] = set()
        return jax.tree.map_with_path(visit, tree, is_leaf=is_whole, is_leaf_takes_path=True)

    def trainer(node: Saved, outer: Name) -> Any:
        def field(name: str, tree: PyTree) -> PyTree:
            in_state = name in ("opt_state", "counts")
            return map_named(lambda x: f(x._replace(in_state=in_state)), tree, (*outer, name))

        return node._with_state(State(*map(field, State._fields, node._state())))

    def layers(stack: object, outer: list[Name], labels: Any, within: _Within) -> Any:
        if not isinstance(stack, Stack):  # a tree of flags has left it out
            return walk(stack, outer, within)
        inner = [(*parts, label) for parts in outer for label in labels]
        return holding(stack, walk(layers_of(stack), inner, within.repeated(len(stack))))

    def rolled(node: Rolled, outer: list[Name], within: _Within) -> Rolled:
        """Each of `outer` ends in the position of this list's first layer."""

        def part(start: int, part: PyTree, period: int, repeats: int) -> Any:
            starts = range(start, start + period * repeats, period)
            here = [(*p[:-1], p[-1] + i) for p in outer for i in starts]
            if repeats == 1 or not isinstance(part, Stack):
                return walk(part, here, within)
            inner = rolled if period > 1 and isinstance(layers_of(part), Rolled) else walk
            return holding(part, inner(layers_of(part), here, within.repeated(repeats)))

        return holding(node, tuple(part(*placed) for placed in placed_parts(node)))

    return walk(tree, [root], _Within())


def named_leaves(tree: PyTree, root: Name = ()) -> list[Named]:
    found: list[Named] = []
    map_named(lambda named: found.append(named) or named.leaf, tree, root)
    counts = collections.Counter(name for named in found for name in named.names)
    if clashes := [name for name, n in counts.items() if n > 1]:
        raise ValueError(
            f"Two leaves would both be named {clashes[0]!r}. Rename one of their keys."
        )
    return found


def named_arrays(
    tree: PyTree, is_array: Callable[[object], bool] = eqx.is_array
) -> dict[KeyPath, Named]:
    """By their paths in the tree as it is stored."""
    paths = (path for path, x in by_path(tree).items() if is_array(x))
    return dict(zip(paths, (x for x in named_leaves(tree) if is_array(x.leaf)), strict=True))


def in_moments(names: Iterable[str], state: State, root: Name = ()) -> Iterator[tuple[str, Name]]:
    """Those of the names that are in a trainer's moments, each with the rest after the moment's."""
    starts = [(*map(str, root), "opt_state", *name_of(part.path)) for part in state.moments.value]
    for name in names:
        parts = split_name(name)
        yield from ((name, parts[len(s) :]) for s in starts if parts[: len(s)] == s)


def name_of(keys: Iterable[Any]) -> Name:
    """From a path's keys, or from strings."""
    text = lambda key: key if isinstance(key, str) else jax.tree_util.keystr((key,), simple=True)
    return tuple(_escape(text(key)) for key in keys)


def joined(name: Name) -> str:
    return ".".join(map(str, name)) or "%"


def split_name(name: str) -> Name:
    """Undoes `joined`."""
    return () if name == "%" else tuple(name.split("."))


def is_dropout_rate(name: str) -> bool:
    """A Dropout's rate is an array, but a setting and no weight."""
    return f".{name}".endswith(".rate.value")


def is_adapter_scale(name: str, names: Container[str]) -> bool:
    """Whether it stands beside a LoRA adapter's arrays among these names."""
    *holder, field = split_name(name) or ("",)
    return field == "scale" and joined((*holder, "lora_a")) in names


def starts_of(name: Name) -> Iterator[Name]:
    """The names of all that holds it, and its own."""
    return (name[:end] for end in range(len(name) + 1))


def _escape(part: str) -> str:
    reserved = part == "__metadata__"
    return "%5F" + part[1:] if reserved else part.replace("%", "%25").replace(".", "%2E")
