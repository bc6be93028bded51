"""Joins stacks and picks layers from them, without taking the layers apart."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ...tree import (
    PerLayer,
    Stacked,
    checked_layers,
    has_frozen,
    is_slot,
    marks_of,
    reveal,
    stack_arrays,
    store_floats,
    suits_numpy,
    thaw,
    unwrap,
    with_marks,
    zip_leaves,
)
from ._stack import Stack, from_stored


def first_layer(stack: Stack[PyTree]) -> PyTree:
    """The form of a stack's layers, with stand-ins for the arrays. It costs no computation."""

    def stand_in(x: Any) -> Any:
        if not eqx.is_array(x) or jnp.issubdtype(x.dtype, jax.dtypes.extended):
            return x[0] if eqx.is_array(x) else x
        return np.broadcast_to(np.zeros((), x.dtype), x.shape[1:])

    return jax.tree.map(stand_in, reveal(checked_layers(stack), lambda floats: floats.values[0]))


def join_stacks(stacks: Sequence[Stack[PyTree]]) -> Stack[PyTree]:
    """The layers of stacks of one kind, in one."""
    if len(stacks) == 1:
        return stacks[0]
    if has_frozen(stacks):
        marks = map(np.concatenate, zip(*map(marks_of, stacks), strict=True))
        return with_marks(join_stacks(list(map(thaw, stacks))), marks)
    lengths = list(map(len, stacks))

    def join(*slots: Any) -> Any:
        if isinstance(slots[0], Stacked):
            return zip_leaves(join, slots)
        if eqx.is_array(slots[0]):
            if all(map(suits_numpy, slots)):
                return jax.device_put(np.concatenate(slots))
            return stack_arrays(slots, jnp.concatenate)
        if not (isinstance(slots[0], PerLayer) or type(unwrap(slots[0])) is float):
            return slots[0]
        each = lambda x, n: x.values if isinstance(x, PerLayer) else [unwrap(x)] * n
        return store_floats([value for own in map(each, slots, lengths) for value in own])

    layers = [stack._layers for stack in stacks]
    return from_stored(zip_leaves(join, layers, is_slot), sum(lengths))


def pick_layers(stack: Stack[PyTree], rows: Sequence[int]) -> Stack[PyTree]:
    """`[stack[i] for i in rows]`, for rows that are in range."""
    if list(rows) == list(range(len(stack))):
        return stack
    index = np.array(rows, np.int32)
    take = lambda x: jax.device_put(np.asarray(x)[index]) if suits_numpy(x) else x[index]
    return stack._pick(index, take)
