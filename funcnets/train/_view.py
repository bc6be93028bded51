"""Shows an optimiser each Stack as the list of its layers, and stacks what it returns."""

import itertools
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import jax
from jax.tree_util import DictKey, SequenceKey
from jaxtyping import PyTree

from ..loops import Stack, from_stored, zip_leaves
from ..tree import fingerprint
from ._levels import LAYERS, Level, Path, rebuild


class Axis(NamedTuple):
    """Leaves that share an Axis have their layers paired up, as parameters and gradients do."""

    name: Hashable
    size: int
    in_bank: bool


Axes = tuple[Axis, ...]

# A mask must be a prefix of the tree. "lists" suits one that is mapped from the tree. In "by leaf"
# the Stacks stay and each array in them becomes Layers, which suits a mask shaped like the model.
# "plain lists" suits one that is written out, but leaves the optimiser's state unstacked.
View = Literal["lists", "by leaf", "plain lists"]


def axis_by_size(level: Level) -> Axis:
    return Axis(None, level.size, level.in_bank)


class NeedsEveryLayer(Exception):
    """A sample of the layers was asked something that only all of them can answer."""


class Shell(NamedTuple):
    axis: Axis
    stack: tuple[Any, ...] | None  # the Stack's length and options; None around a single array
    sampled: bool
    key: Any  # how the layers appear in a path, if not by their index


@jax.tree_util.register_pytree_with_keys_class
class Layers(Sequence[Any]):
    """A list of layers that remembers its Stack. It may hold a sample only."""

    def __init__(self, items: Sequence[Any], shell: Shell):
        self.items, self.shell = list(items), shell

    def whole(self) -> list[Any]:
        if self.shell.sampled:
            raise NeedsEveryLayer
        return self.items

    def __getitem__(self, index: Any) -> Any:
        if self.shell.axis.in_bank:
            raise TypeError(
                "An optimiser cannot pick a bank's entries by name. Use `fn.freeze`, or give the "
                "Trainer `fn.per_layer(optimiser, rates=...)` with nothing chained around it."
            )
        return self.whole()[index]

    def __len__(self) -> int:
        return len(self.whole())

    def __repr__(self) -> str:
        return f"a list of {self.shell.axis.size} layers"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Shell]:
        key = lambda i: self.shell.key or (_UNTOLD if self.shell.sampled else SequenceKey(i))
        return [(key(i), item) for i, item in enumerate(self.items)], self.shell

    @classmethod
    def tree_unflatten(cls, shell: Shell, items: Sequence[Any]) -> "Layers":
        return cls(items, shell)


class _Untold:
    """Stands in a path for the index of a sampled layer, and objects when it is read."""

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        return SequenceKey  # for `isinstance` and `match`

    @property
    def idx(self) -> NoReturn:
        raise NeedsEveryLayer

    def __eq__(self, other: object) -> bool:
        if type(other) is SequenceKey:
            raise NeedsEveryLayer
        return self is other

    def __hash__(self) -> NoReturn:
        raise NeedsEveryLayer

    def __repr__(self) -> str:
        # JAX prints paths to name a function's arguments. Anyone else may act on the text.
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        callers = (name for name in modules if name != __name__)
        if all("tree" in name for name in itertools.takewhile(_is_jax, callers)):
            raise NeedsEveryLayer
        return "[?]"


def _is_jax(module: str) -> bool:
    return module.partition(".")[0] == "jax"


_UNTOLD = _Untold()
_ANY_ENTRY = DictKey("*")


def unstack(
    tree: PyTree,
    leaf: Callable[[Any, Axes, tuple[int, ...]], Any],
    axis_of: Callable[[Level], Axis],
    sample: Callable[[Axis], int | None] = lambda _: None,
    view: View = "lists",
) -> PyTree:
    """`tree` with Layers for Stacks, and `leaf(array, its axes, one index on each)` for leaves.

    `sample` tells how many layers of an axis to show, if not all.
    """

    def count(axis: Axis) -> range:
        return range(sample(axis) or axis.size)

    def as_lists(tree: PyTree, path: Path, axes: Axes, index: tuple[int, ...]) -> PyTree:
        def on_stack(level: Level, stack: Stack[Any]) -> Layers:
            axis, inner = axis_of(level), level.path + LAYERS
            key = _ANY_ENTRY if axis.in_bank else None
            items = [
                as_lists(stack._layers, inner, (*axes, axis), (*index, i)) for i in count(axis)
            ]
            options = len(stack), stack.remat, stack.unroll
            return Layers(items, Shell(axis, options, bool(sample(axis)), key))

        return rebuild(tree, lambda _, x: leaf(x, axes, index), on_stack, path)

    def by_leaf(tree: PyTree, path: Path, axes: Axes) -> PyTree:
        def on_leaf(path: Path, x: Any, index: tuple[int, ...] = ()) -> Any:
            if len(index) == len(axes):
                return leaf(x, axes, index)
            axis = axes[len(index)]
            items = [on_leaf(path, x, (*index, i)) for i in count(axis)]
            return Layers(items, Shell(axis, None, bool(sample(axis)), path[-1]))  # ends as it did

        def on_stack(level: Level, stack: Stack[Any]) -> Stack[Any]:
            return stack._with(by_leaf(stack._layers, level.path + LAYERS, (*axes, axis_of(level))))

        return rebuild(tree, on_leaf, on_stack, path)

    return by_leaf(tree, (), ()) if view == "by leaf" else as_lists(tree, (), (), ())


def as_shown(view: View, tree: PyTree) -> PyTree:
    def plain(node: Any) -> Any:
        if not is_layers(node):
            return node
        if node.shell.axis.in_bank:
            return Layers(as_shown(view, node.items), node.shell)
        return as_shown(view, node.whole())

    return jax.tree.map(plain, tree, is_leaf=is_layers) if view == "plain lists" else tree


def restack(
    tree: PyTree, join: Callable[..., Any], describe: Callable[[Any], Hashable] = jax.typeof
) -> PyTree:
    """Undoes `unstack`, with `join(layers, *leaves)`. Layers that differ stay a list."""

    def kind(item: PyTree) -> Hashable:
        leaves, treedef = jax.tree.flatten(item)
        return fingerprint(treedef), tuple(map(describe, leaves))

    def visit(node: Any) -> Any:
        if not isinstance(node, Layers):
            return node
        items = [restack(item, join, describe) for item in node.items]
        if len(set(map(kind, items))) > 1:
            node.whole()
            return Layers(items, node.shell)
        layers = zip_leaves(lambda *xs: join(node, *xs), items) if items else None
        return layers if node.shell.stack is None else from_stored(layers, *node.shell.stack)

    return jax.tree.map(visit, tree, is_leaf=is_layers)


def is_layers(x: Any) -> bool:
    return isinstance(x, Layers)
