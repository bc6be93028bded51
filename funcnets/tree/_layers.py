"""How a Stack stores n layers as one pytree.

Each array gains a leading axis. Any other leaf becomes `Fixed` if the layers agree on it, and
`PerLayer` if it is a Python float on which they differ. A nested stack keeps its own storage.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ._diff import ArrayType, first_difference, outline
from ._fingerprint import fingerprint
from ._frozen import Frozen, has_frozen, marks_of, thaw, with_marks
from ._host import aligned_empty, suits_numpy
from ._markers import Container, Fixed
from ._paths import show_path


class Stacked(Container):
    """The base of Stack, by which the folders below it know one."""

    _layers: eqx.AbstractVar[PyTree]
    _length: eqx.AbstractVar[int]
    _ranks: eqx.AbstractVar["Ranks"]

    def __len__(self) -> int:
        return self._length

    def axes(self) -> tuple[int, ...]:
        return (self._length,)


def layers_of(stack: Stacked) -> PyTree:
    """One layer's pytree, with a leading axis on every array."""
    return stack._layers


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class PerLayer:
    """One Python float per layer. It is static, so that no optimiser can train a dropout rate."""

    values: tuple[float, ...]

    def array(self) -> Float[Array, " layers"]:
        weak = jnp.full(len(self.values), 0.0)  # promotes as the floats themselves would
        return weak.at[:].set(np.array(self.values, weak.dtype))


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The arrays' ranks when a stack was made. They show if a transform has sliced it since."""

    values: tuple[int, ...] = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return "..."


def ranks(layers: PyTree) -> Ranks:
    return Ranks(tuple(x.ndim for x in jax.tree.leaves(layers) if eqx.is_array(x)))


def checked_layers(stack: Stacked) -> PyTree:
    """`layers_of`, for a caller that will slice them."""
    layers, n, expected = stack._layers, len(stack), stack._ranks
    now = ranks(layers).values
    shifts = {a - b for a, b in zip(now, expected.values, strict=False)}
    shifted = len(now) == len(expected.values) and len(shifts) == 1 and shifts != {0}
    for path, x in jax.tree.leaves_with_path(layers):
        if eqx.is_array(x) and (shifted or x.shape[:1] != (n,)):
            raise ValueError(
                f"In a stack of {n} layers, {show_path('layer', path)} has shape {x.shape}, which "
                "is not one array per layer. Either a transform sliced the stack itself (use "
                "`stack.partition()` or `stack.map`), or this is a batch of stacks (call it "
                "inside `eqx.filter_vmap`)."
            )
    return layers


def hide(layers: PyTree) -> PyTree:
    """Wraps the leaves that are not arrays, so that plain JAX transforms accept the stack."""
    return jax.tree.map(lambda x: x if eqx.is_array(x) else Fixed(x), layers)


def hide_flags(layers: PyTree) -> PyTree:
    """Wraps the bools that `eqx.nn.inference_mode` puts in, so that the structure is as before."""
    if bool not in map(type, jax.tree.leaves(layers)):
        return layers
    flag = (jax.tree_util.GetAttrKey("inference"),)
    wrap = lambda path, x: Fixed(x) if type(x) is bool and path[-1:] == flag else x
    return jax.tree.map_with_path(wrap, layers)


def reveal(layers: PyTree, per_layer: Callable[[PerLayer], object]) -> PyTree:
    """Undoes `hide`, and replaces each `PerLayer` by what `per_layer` makes of it."""
    show = lambda x: per_layer(x) if isinstance(x, PerLayer) else x.value if is_fixed(x) else x
    return jax.tree.map(show, layers, is_leaf=is_slot)


def is_fixed(x: object) -> bool:
    return isinstance(x, Fixed)


def is_slot(x: object) -> bool:
    """The nodes that a stack treats whole."""
    return _is_slot_type(type(x))


@functools.lru_cache(maxsize=1024)  # asking a module's abstract class takes microseconds
def _is_slot_type(cls: type) -> bool:
    return issubclass(cls, (Fixed, PerLayer, Stacked))


def layer_outline(layer: PyTree) -> PyTree:
    """What layers must have in common to stack."""
    return jax.tree.map(_describe, thaw(layer), is_leaf=is_slot)


def _describe(x: Any) -> Any:
    if isinstance(x, Stacked):
        return outline(x)
    x = x.value if is_fixed(x) else x
    return ArrayType.of(x) if eqx.is_array(x) else _ANY_FLOAT if type(x) is float else x


class _AnyFloat:
    def __repr__(self) -> str:
        return "a Python float"


_ANY_FLOAT = _AnyFloat()


def layer_kind(layer: PyTree) -> Hashable:
    """Equal for layers that can stack."""
    leaves, treedef = jax.tree.flatten(layer, lambda x: type(x) is Frozen or is_slot(x))
    if Frozen in map(type, leaves):
        return layer_kind(thaw(layer))

    def leaf(x: Any) -> Hashable:
        if isinstance(x, jax.Array):  # the usual leaf, quickly
            return x.shape, x.dtype
        if eqx.is_array(x):
            return (found := ArrayType.of(x)).shape, found.dtype
        return fingerprint(jax.tree.flatten(_describe(thaw(x))))

    return fingerprint(treedef), *map(leaf, leaves)


def check_stackable(first: PyTree, other: PyTree, names: tuple[str, str]) -> None:
    found = first_difference(layer_outline(first), layer_outline(other))
    if found is None:
        return
    fix = (
        "Layers of one stack may differ only in the values of their arrays and Python floats. "
        "Make them alike, use `fn.roll(layers)`, or pass the setting that varies to `fn.fold` as "
        "a `fn.Static`."
    )
    if found.path[-1:] == (jax.tree_util.GetAttrKey("marker"),):
        fix = (
            "Each `eqx.nn.StateIndex` keys its own state, so merged layers would share statistics. "
            "Build them with `fn.Stack(make, n, key=key)` and run them with `stack.thread`."
        )
    if "SharedNode" in found.left + found.right:
        fix = (
            "`eqx.nn.Shared` cannot tie layers of a stack. Keep the shared array outside the "
            "stack, and pass it to the layers in the call."
        )
    if "PerLayer" in found.left + found.right:
        fix = (
            "Stacks inside a stack must agree on their Python floats. Keep them in a list instead."
        )
    raise ValueError(
        f"These layers cannot stack: {show_path('layer', found.path)} is {found.left} in "
        f"{names[0]} but {found.right} in {names[1]}. {fix}"
    )


def merge(layers: Sequence[PyTree]) -> PyTree:
    """Stores separate layers as one pytree."""
    kinds = list(map(layer_kind, layers))
    for i, layer in enumerate(layers):
        if kinds[i] != kinds[0]:
            check_stackable(layers[0], layer, ("layer 0", f"layer {i}"))
    return merge_alike(layers)


def merge_alike(layers: Sequence[PyTree]) -> PyTree:
    """`merge`, for layers that are known to be of one kind."""
    if not layers:
        return None
    if has_frozen(layers):
        marks = map(np.stack, zip(*map(marks_of, layers), strict=True))
        return with_marks(merge_alike(list(map(thaw, layers))), marks)
    return zip_leaves(_merge_slot, layers, is_slot)


def zip_leaves(f: Callable[..., Any], trees: Sequence[PyTree], is_leaf: Any = None) -> PyTree:
    """`jax.tree.map` for trees that mean the same, though fresh lambdas make them unequal."""
    columns = zip(*(jax.tree.leaves(tree, is_leaf) for tree in trees), strict=True)
    return jax.tree.unflatten(jax.tree.structure(trees[0], is_leaf), [f(*xs) for xs in columns])


def _merge_slot(*slots: Any) -> Any:
    if isinstance(slots[0], Stacked):
        return zip_leaves(_merge_slot, slots)
    values = [x.value if is_fixed(x) else x for x in slots]
    if eqx.is_array(values[0]):
        return _stack_on_host(values) if all(map(suits_numpy, values)) else stack_arrays(values)
    return store_floats(values) if type(values[0]) is float else Fixed(values[0])


def _stack_on_host(arrays: Sequence[Any]) -> Array:
    stacked = aligned_empty((len(arrays), *arrays[0].shape), jax.typeof(arrays[0]).dtype)
    for i, x in enumerate(arrays):
        stacked[i] = np.asarray(x)
    return jax.device_put(stacked)


def stack_arrays(arrays: Sequence[object], join: Callable[..., Array] = jnp.stack) -> Array:
    """`jnp.stack` in groups, since compiling one operation takes time quadratic in its operands."""
    groups = [join(arrays[i : i + 32]) for i in range(0, len(arrays), 32)]
    return groups[0] if len(groups) == 1 else stack_arrays(groups, jnp.concatenate)


def store_floats(values: Sequence[float]) -> Fixed | PerLayer:
    return Fixed(values[0]) if len(set(map(repr, values))) == 1 else PerLayer(tuple(values))
