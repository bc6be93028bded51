"""The type of a carry, and the ways in which a step may change it."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jaxtyping import Array, PyTree

from ..tracing import Aval
from ..tree import (
    ArrayType,
    KeyPath,
    Skeleton,
    fingerprint,
    first_difference,
    is_traced,
    show_path,
    split,
)

NUMBERS = (bool, int, float, complex)


class CarryType:
    """All that a step's trace depends on: the carry's structure, Python values and array types."""

    def __init__(self, skeleton: Skeleton, types: Sequence[Aval]):
        self.skeleton, self.types = skeleton, tuple(types)
        self._key = fingerprint(skeleton), self.types
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, CarryType) and self._key == other._key)

    def outline(self) -> PyTree:
        return self.skeleton.fill(ArrayType(t.shape, t.dtype) for t in self.types)

    @functools.cached_property
    def leaves(self) -> dict[KeyPath, Any]:
        """By path, each array's type and each other leaf itself."""
        return dict(jax.tree.leaves_with_path(self.skeleton.fill(self.types)))

    def names(self) -> tuple[str, ...]:
        """The path of each array."""
        return tuple(jax.tree_util.keystr(p) for p, x in self.leaves.items() if _is_array(x))


def split_carry(carry: PyTree) -> tuple[list[Array], CarryType]:
    arrays, skeleton = split(carry)
    return arrays, CarryType(skeleton, [jax.typeof(x) for x in arrays])


def keep_arrays(before: CarryType, carry: PyTree) -> PyTree:
    """Where a step returns a Python number in an array's place, makes it an array."""
    if not any(type(x) in NUMBERS for x in jax.tree.leaves(carry)):
        return carry
    return _to_arrays(carry, {path for path, x in before.leaves.items() if _is_array(x)})


def promote_numbers(
    init: PyTree, before: CarryType, after: CarryType, flags: bool
) -> PyTree | None:
    """`init` with arrays for the Python numbers that a step changes. None if there are none.

    Numbers that no step changes stay Python values: they may be sizes, rates or flags.
    """
    if not any(type(x) in NUMBERS for x in before.skeleton.leaves):
        return None
    changed = set()
    for path, old in jax.tree.leaves_with_path(init):
        if type(old) in NUMBERS and type(before.leaves.get(path)) in NUMBERS:
            new = after.leaves.get(path)
            # Unless `flags`, a bool that turns into another stays one, so that the body can branch.
            counts = type(new) in NUMBERS and (flags or type(new) is not bool)
            if _is_array(new) or (counts and repr(new) != repr(before.leaves[path])):
                changed.add(path)
    return _to_arrays(init, changed) if changed else None


def check_shapes(before: CarryType, after: CarryType) -> None:
    """Refuses a change of structure or shape. A Python scalar may broadcast, as in Python."""
    found = first_difference(*(jax.tree.map(lambda _: 0, t.outline()) for t in (before, after)))
    if found:
        exact = first_difference(_at(before, found.path), _at(after, found.path), found.path)
        found = exact or found
        raise TypeError(
            f"The carry changes structure: {show_path('carry', found.path)} goes into a step as "
            f"{found.left} and comes out as {found.right}. Return the structure that you were "
            "given, and give `init` that structure from the start. For layers that return "
            "a state too, use `stack.update` or `stack.thread`."
        )
    for path, old in before.leaves.items():
        new = after.leaves[path]
        if _is_array(old) and _is_array(new) and old.shape != new.shape:
            if old.weak_type and old.shape == ():
                continue
            raise TypeError(
                f"The carry changes shape: {show_path('carry', path)} goes into a step with shape "
                f"{old.shape} and comes out with shape {new.shape}. Each step's output is the next "
                "step's input, so make the output size equal the input size, or apply the layer "
                "that changes it outside the loop. To resize on purpose, loop over "
                "`fn.Static(sizes)`."
                + " For a KV cache, pass `lengths=` before the loop too."
                * _is_cache_index(path)
            )


def never_settles(before: CarryType, after: CarryType) -> TypeError:
    for path, old in before.leaves.items():
        new = after.leaves[path]
        if _is_array(old) and _is_array(new):
            if old != new:
                return TypeError(
                    f"The carry's dtype never settles: {show_path('carry', path)} goes into a step "
                    f"as {old.str_short()} and comes out as {new.str_short()}, and keeps changing. "
                    f"Cast it to one dtype at the end of the step, with `.astype('{old.dtype}')`."
                )
        elif fingerprint(old) != fingerprint(new):
            return TypeError(
                f"The carry never settles: {show_path('carry', path)} goes into a step as {old!r} "
                f"and comes out as {new!r}, and keeps changing. Hold it as an array, or pass its "
                "value for each step in `xs` as a `fn.Static`."
            )
    return TypeError(
        "A step changes an object of the carry in place. Return a new value instead, and keep it "
        "in a pytree, such as an `eqx.Module`."
    )


def check_optional(before: CarryType, after: CarryType) -> None:
    """A step that may not run leaves one carry or the other, so their Python values must agree."""
    check_shapes(before, after)
    for path, old in before.leaves.items():
        new = after.leaves[path]
        if not (_is_array(old) and _is_array(new)) and fingerprint(old) != fingerprint(new):
            raise TypeError(
                f"{show_path('carry', path)} goes into a step as {old!r} and comes out as {new!r}, "
                "but whether that step runs is known only at run time. Hold it as an array."
            )


def check_pytree(tree: PyTree, name: str) -> None:
    """An array inside an object that is no pytree would escape from the trace."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not eqx.is_array(leaf) and is_traced(*getattr(leaf, "__dict__", {}).values()):
            raise TypeError(
                f"{show_path(name, path)} is a {type(leaf).__name__}, which holds arrays but is no "
                "pytree. Make it an `eqx.Module` or a NamedTuple."
            )


def convert(array: Array, like: Any) -> Array:
    """A carry's array as the type that a step, had it run, would have given it."""
    kind = jax.typeof(array)
    if kind.dtype != like.dtype or (kind.weak_type and not like.weak_type):
        array = jnp.asarray(array).astype(like.dtype)
    return array if kind.shape == like.shape else jnp.broadcast_to(array, like.shape)


def _at(carry: CarryType, path: KeyPath) -> PyTree:
    """The part of the carry's outline at `path`, or None for a static field."""
    is_target = lambda here, _: here == path
    pairs = jax.tree.leaves_with_path(carry.outline(), is_target, is_leaf_takes_path=True)
    return dict(pairs).get(path)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, ShapedArray)


def _to_arrays(tree: PyTree, paths: set[KeyPath]) -> PyTree:
    to_array = lambda path, x: jnp.asarray(x) if path in paths and type(x) in NUMBERS else x
    return jax.tree.map_with_path(to_array, tree)


def stack_numbers(y: PyTree) -> PyTree:
    """Python numbers in a step's output stack into arrays. Inside a module they are settings."""
    to_array = lambda x: jnp.asarray(x) if type(x) in NUMBERS else x
    return jax.tree.map(to_array, y, is_leaf=lambda x: isinstance(x, eqx.Module))


def _is_cache_index(path: tuple[object, ...]) -> bool:
    return path[-1:] == (jax.tree_util.GetAttrKey("index"),)
