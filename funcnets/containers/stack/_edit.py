"""`container.at[index].set(value)`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ...tree import (
    PerLayer,
    Stacked,
    has_frozen,
    holding,
    is_slot,
    is_traced,
    marks_of,
    store_floats,
    thaw,
    unwrap,
    with_marks,
    zip_leaves,
)


class Editor[Edited]:
    """The object behind `container.at`."""

    def __init__(self, replace: Callable[[Any, Any], Edited], index: object = None):
        self._replace, self._index = replace, index

    def __getitem__(self, index: object) -> "Editor[Edited]":
        return Editor(self._replace, index)

    def set(self, value: object) -> Edited:
        return self._replace(self._index, value)


def with_layer(stack: Stacked, index: Any, layer: PyTree) -> Any:
    """The stack with another layer, which fits, at an index that is in range."""
    if has_frozen((stack, layer)):
        return _with_marked_layer(stack, index, layer)

    def put(old: object, new: Any) -> Any:
        if isinstance(old, Stacked):
            return zip_leaves(put, [old, new])
        if eqx.is_array(old):
            return jnp.asarray(old).at[index].set(new)
        if type(new := unwrap(new)) is not float:
            return old
        floats = list(old.values) if isinstance(old, PerLayer) else [unwrap(old)] * len(stack)
        if not is_traced(index):
            floats[index] = new
        elif set(floats) != {new}:
            raise ValueError(
                f"A traced index cannot set the Python float {new} among {floats[:4]}. "
                "Use a Python int as the index, or hold that value as an array."
            )
        return store_floats(floats)

    return holding(stack, zip_leaves(put, [stack._layers, layer], is_slot))


def _with_marked_layer(stack: Stacked, index: Any, layer: PyTree) -> object:
    """Marks are static, so a traced index leaves them as they are."""
    new = with_layer(thaw(stack), index, thaw(layer))
    if is_traced(index):
        return jax.tree.unflatten(jax.tree.structure(stack), jax.tree.leaves(new))
    marks = list(map(np.array, marks_of(stack)))
    for flags, own in zip(marks, marks_of(layer), strict=True):
        flags[index] = own
    return with_marks(new, marks)
