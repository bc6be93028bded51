"""Finds where two pytrees differ, for error messages."""

import dataclasses
import reprlib
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PyTree

from ._fingerprint import fingerprint
from ._markers import Fixed
from ._paths import KeyPath

_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 80


@dataclasses.dataclass(frozen=True)
class ArrayType:
    """Stands for an array in an outline."""

    shape: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, array: object) -> "ArrayType":
        kind = jax.typeof(array)  # a NumPy float64 counts as what JAX makes of it
        return cls(kind.shape, kind.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


class Difference(NamedTuple):
    path: KeyPath
    left: str
    right: str


def outline(tree: PyTree) -> PyTree:
    """`tree` with each array replaced by its shape and dtype."""
    return jax.tree.map(lambda x: ArrayType.of(x) if eqx.is_array(x) else x, tree)


def first_difference(left: PyTree, right: PyTree, path: KeyPath = ()) -> Difference | None:
    """The first node, static field or leaf at which two outlines differ."""
    left_children, left_node = _children(left)
    right_children, right_node = _children(right)
    if left_children is None or right_children is None:
        same = left_children is right_children and fingerprint(left) == fingerprint(right)
        return None if same else _differ(path, left, right)
    if type(left) is not type(right) or list(left_children) != list(right_children):
        return _differ(path, left, right)
    if fingerprint(left_node) != fingerprint(right_node):
        for field in dataclasses.fields(left) if dataclasses.is_dataclass(left) else ():
            pair = getattr(left, field.name), getattr(right, field.name)
            if field.metadata.get("static") and fingerprint(pair[0]) != fingerprint(pair[1]):
                return Difference((*path, jax.tree_util.GetAttrKey(field.name)), *map(_repr, pair))
        return Difference(path, _repr(left), _repr(right))
    for key, child in left_children.items():
        if found := first_difference(child, right_children[key], (*path, key)):
            return found
    return None


def _children(node: object) -> tuple[dict[object, object] | None, object]:
    """A node's direct children by key and its own structure. A leaf has no children: None."""
    pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    if treedef.node_data() is None:
        return None, None
    return {path[0]: child for path, child in pairs}, treedef.node_data()


def _differ(path: KeyPath, left: object, right: object) -> Difference:
    one, other = _describe(left), _describe(right)
    if one == other and type(left) is not type(right):
        other += " of another class with that name, as when a class is defined twice"
    return Difference(path, one, other)


def _describe(node: PyTree) -> str:
    if isinstance(node, dict):
        return f"a dict with keys {_repr(list(node))}"
    if type(node) in (tuple, list):
        return f"a {type(node).__name__} of {len(node)}"
    if node is None or isinstance(node, Fixed) or _children(node)[0] is None:
        return _repr(node)
    return f"a {type(node).__name__}"


def _repr(value: object) -> str:
    return _brief.repr(value)
