"""Decides when two static values mean the same."""

import dataclasses
import functools
import sys
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

_EXACT = frozenset({int, bool, str, bytes, type(None)})
_LIBRARIES = {"equinox", "flax", "funcnets", "jax", "jaxlib", "jaxtyping", "numpy", "optax"}
_LIBRARIES |= sys.stdlib_module_names


def in_library(module: object) -> bool:
    """Whether a module's name is of Python's or of the JAX stack's, and so not of the user's."""
    return str(module).partition(".")[0] in _LIBRARIES


class Identity:
    """Compares by `is`, and keeps the object alive so that its id is not reused."""

    def __init__(self, value: object):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


def fingerprint(value: Any, _parents: tuple[int, ...] = ()) -> Hashable:
    """A hashable snapshot that is equal only for values that behave alike.

    Stricter than `==`: `1`, `1.0` and `True` differ, as do `0.0` and `-0.0`. Looser than `==`:
    two lambdas or partials are equal when their code and everything they hold are equal.
    """
    kind = type(value)
    if kind in _EXACT:
        return kind, value
    if kind is tuple:  # the commonest, and never a cycle by itself
        return kind, tuple([fingerprint(part, _parents) for part in value])
    if kind is jax.tree_util.PyTreeDef:
        return kind, _structure(value, _parents)
    if kind is float or kind is complex:
        return kind, repr(value)
    if isinstance(value, (np.dtype, type)):
        return kind, value
    if isinstance(value, (np.ndarray, np.generic)):
        return kind, value.dtype, value.shape, value.tobytes()
    if id(value) in _parents:
        return "cycle", _parents.index(id(value))
    parts = _parts(value)
    if parts is not None:
        _parents += (id(value),)
        parts = *parts, *_attributes(value)
        return kind, tuple([fingerprint(part, _parents) for part in parts])
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    if isinstance(value, Tracer):
        return Identity(value)
    if kind.__eq__ is object.__eq__ or in_library(kind.__module__):
        return kind, value
    # The user's own `==` may overlook what a layer or a step reads.
    return kind, value, fingerprint(tuple(_attributes(value)), (*_parents, id(value)))


def _structure(treedef: Any, parents: tuple[int, ...]) -> Hashable:
    if (node := treedef.node_data()) is None:
        return None
    children = [_structure(child, parents) for child in treedef.children()]
    return node[0], fingerprint(node[1], parents), *children


def _parts(value: object) -> Any:
    """What a compound value consists of, or None if it must be compared whole."""
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, dict):
        return [*value.items(), getattr(value, "default_factory", None)]
    if isinstance(value, types.FunctionType):
        cells = value.__closure__ or ()
        scope = Identity(value.__globals__)
        return value.__code__, scope, value.__defaults__, value.__kwdefaults__, *map(_held, cells)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, set):
        return list(value)
    if dataclasses.is_dataclass(value):
        return [(x.name, getattr(value, x.name, None)) for x in dataclasses.fields(value)]
    return () if isinstance(value, types.SimpleNamespace) else None


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """What has been set on a compound value besides its parts, as `__post_init__` may."""
    kind = type(value)
    if kind is types.MethodType or not (own := getattr(value, "__dict__", None)):
        return []
    fields = {x.name for x in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else ()
    return [
        (name, x)
        for name, x in own.items()
        if name not in fields
        and not (name.startswith("__") and name.endswith("__"))
        and not isinstance(getattr(kind, name, None), functools.cached_property)
        # Flax gives each module a serial number, and a record of how far it is set up.
        and type(x).__name__ not in ("FlaxId", "_ModuleInternalState")
    ]


def _held(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not bound yet
        return Identity(cell)
