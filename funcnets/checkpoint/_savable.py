"""Refuses the leaves that a checkpoint could not give back."""

import collections
import functools
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..tree import Fixed, PerLayer, in_library, is_array, is_tensor, is_traced
from ._encoding import as_stored, is_plain
from ._names import Named, named_leaves
from .files import Stored

_MOST_PARTS = 10_000  # of a function, to look through for arrays


def savable_leaves(tree: PyTree) -> list[Stored]:
    leaves = [named for named in named_leaves(tree) if named.names]
    for named in leaves:
        if problem := _problem(named):
            shown = "The tree itself" if named.names[0] == "%" else f"The leaf {named.names[0]!r}"
            raise TypeError(f"{shown} cannot be saved: {problem}")
    if not (stored := as_stored(leaves)):
        raise ValueError(
            f"There is nothing to save in this {type(tree).__name__}: it has no array."
        )
    return stored


def _problem(named: Named) -> str | None:
    leaf = named.leaf
    value = leaf.value if isinstance(leaf, Fixed) else leaf
    if any(x != x.encode("utf-8", "replace").decode() for x in named.names if not x.isascii()):
        return "its name is not valid Unicode. Rename it."
    if is_array(value):
        return _array_problem(value)
    # Steps change nothing in an optimiser's state but arrays, and a `Static` is a static field.
    is_static = named.in_state or (isinstance(leaf, Fixed) and isinstance(value, tuple))
    is_empty = value is None or type(value) is object
    if is_static or is_empty or is_plain(value) or isinstance(value, (PerLayer, type, np.dtype)):
        return None
    if type(value) is int:
        return "it needs more than 64 bits. Save it as a string."
    if not callable(value):
        return (
            f"it is a {type(value).__name__}, and a checkpoint holds only arrays, numbers and "
            "strings, in pytrees such as dicts, lists and modules. Convert it to those. If it is "
            "a setting that the code supplies, put it in an `eqx.field(static=True)`."
        )
    if _holds_array(value):
        return (
            f"it is a {type(value).__name__} that holds an array, but is no pytree. Make it an "
            "`eqx.Module`, or an `eqx.Partial` of a function and its arrays."
        )
    return None


def _array_problem(x: Any) -> str | None:
    if is_traced(x) or isinstance(x, jax.ShapeDtypeStruct):
        return "it has a shape but no values. Save outside `jax.jit`, and not from `eval_shape`."
    if isinstance(x, jax.Array):
        return None
    if isinstance(x, np.ndarray) and type(x) not in (np.ndarray, np.memmap):
        return f"it is a {type(x).__name__}. Save plain arrays, such as its data and its mask."
    is_number = jnp.issubdtype(x.dtype, jnp.number) and x.dtype.char not in "mgG"
    if not is_number and x.dtype != bool:
        return f"it has the dtype {x.dtype}. Convert it to numbers, or to a list of strings."
    return (
        None
        if x.dtype.isnative
        else f"it has the dtype {x.dtype}. Use `.astype('{x.dtype.name}')`."
    )


def _holds_array(code: object) -> bool:
    seen, todo = set(), collections.deque([code])
    while todo and len(seen) < _MOST_PARTS:
        if is_tensor(x := todo.popleft()) and not isinstance(x, np.generic):
            return True
        if id(x) not in seen:
            seen.add(id(x))
            todo.extend(jax.tree.leaves(_parts(x)))
    return False


def _parts(x: object) -> PyTree:
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if isinstance(x, types.MethodType):
        return x.__self__
    if isinstance(x, types.FunctionType):
        cells = [cell.cell_contents for cell in x.__closure__ or () if cell != types.CellType()]
        return cells, x.__defaults__, x.__kwdefaults__
    if isinstance(x, (type, types.ModuleType)) or in_library(type(x).__module__):
        return getattr(x, "__wrapped__", None)
    return list(getattr(x, "__dict__", {}).values())
