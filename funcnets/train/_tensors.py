"""Turns leaves into plain arrays, one for each layer."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..loops import PerLayer
from ..tree import Fixed
from ._mesh import on_host
from ._names import Named

VERSION = 2
_PLAIN = (bool, int, float, complex, str)


class Tensor(NamedTuple):
    """An array. For a random key or a Python value, `kind` names what it stands for."""

    array: Any
    kind: str | None = None

    def __str__(self) -> str:
        if self.kind in [plain.__name__ for plain in _PLAIN]:
            return f"a Python {self.kind}"
        if self.kind:
            return f"{self.kind} of shape {self.array.shape[:-1]}"
        return f"{self.array.dtype} of shape {self.array.shape}"


class Stored(NamedTuple):
    """A leaf for all its layers, which are the first `depth` axes."""

    names: list[str]
    depth: int
    tensor: Tensor


class Contents(NamedTuple):
    tensors: Mapping[str, Tensor]  # of one layer each
    whole: Mapping[tuple[str, ...], Tensor]  # of all layers, where they are stored as wanted
    version: int | None = VERSION  # None if another program wrote them


def contents_for(stored: list[Stored], wanted: list[Stored]) -> Contents:
    """Takes apart only the leaves that are wanted in another form."""
    form = lambda x: (tuple(x.names), x.tensor.array.shape, x.tensor.array.dtype, x.tensor.kind)
    forms = set(map(form, wanted))
    tensors = dict(pair for leaf in stored if form(leaf) not in forms for pair in by_name(leaf))
    return Contents(tensors, {tuple(x.names): x.tensor for x in stored if form(x) in forms})


def is_array(x: Any) -> bool:
    return eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


def is_plain(value: Any) -> bool:
    """Whether it is a Python value that a tensor can stand for."""
    return type(value) in _PLAIN and not (type(value) is int and not -(2**63) <= value < 2**63)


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


def by_name(stored: Stored) -> Iterable[tuple[str, Tensor]]:
    names, depth, tensor = stored
    if isinstance(tensor.array, jax.ShapeDtypeStruct):  # it has not been read
        layer = tensor.array.update(shape=tensor.array.shape[depth:])
        return ((name, Tensor(layer, tensor.kind)) for name in names)
    array = on_host(tensor.array)
    rows = array.reshape(len(names), *array.shape[depth:])
    return ((name, Tensor(rows[i, ...], tensor.kind)) for i, name in enumerate(names))
