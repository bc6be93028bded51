"""Turns the leaves of a tree into tensors."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..tree import Fixed, PerLayer, is_array
from ._names import Name, Named, named_leaves
from ._saved import Saved
from .files import PLAIN_TYPES, Stored, Tensor


def is_plain(value: object) -> bool:
    """Whether it is a Python value that a tensor can stand for."""
    return type(value) in PLAIN_TYPES and not (type(value) is int and not -(2**63) <= value < 2**63)


def encode(named: Named) -> Tensor | None:
    """All the layers of a leaf, or None for what is not stored."""
    leaf = named.leaf
    if is_array(leaf):
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return Tensor(leaf)
        abstract = isinstance(leaf, jax.ShapeDtypeStruct)
        data = jax.eval_shape(jax.random.key_data, leaf) if abstract else jax.random.key_data(leaf)
        return Tensor(data, str(leaf.dtype))
    value = leaf.value if isinstance(leaf, Fixed) else leaf
    # Whether a layer is in inference mode is up to whoever loads it.
    if named.in_state or (named.is_mode and type(value) is bool):
        return None
    if isinstance(leaf, PerLayer):
        return Tensor(np.broadcast_to(np.array(leaf.values), named.lengths), "float")
    if not is_plain(value):
        return None
    if type(value) is str:
        array = np.frombuffer(value.encode("utf-8", "surrogatepass"), np.uint8)
    else:
        array = np.array(value, np.int64 if type(value) is int else None)
    return Tensor(np.broadcast_to(array, named.lengths + array.shape), type(value).__name__)


def stored_leaves(tree: PyTree, root: Name = ()) -> list[Stored]:
    return as_stored(named_leaves(tree, root))


def as_stored(leaves: Iterable[Named]) -> list[Stored]:
    pairs = ((named, encode(named)) for named in leaves if named.names)
    return [Stored(named.names, len(named.lengths), tensor) for named, tensor in pairs if tensor]


def wanted_leaves(like: PyTree, root: Name = ()) -> list[Stored]:
    """What is read as `like` stores it. A trainer's own counts, and `sparse`, are read by name."""
    bare = lambda x: x._with_state(x._state()._replace(sparse=None, counts={}))
    is_trainer = lambda x: isinstance(x, Saved)
    like = jax.tree.map(lambda x: bare(x) if is_trainer(x) else x, like, is_leaf=is_trainer)
    return stored_leaves(like, root)
