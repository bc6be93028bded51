"""Tensors, which a file holds for each layer apart or for all layers of a leaf at once."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax

from ...tree import on_host

VERSION = 3
PLAIN_TYPES = (bool, int, float, complex, str)


class Tensor(NamedTuple):
    """An array. For a random key or a Python value, `kind` names what it stands for."""

    array: Any
    kind: str | None = None

    def __str__(self) -> str:
        if self.kind in [plain.__name__ for plain in PLAIN_TYPES]:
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


def by_name(stored: Stored) -> Iterable[tuple[str, Tensor]]:
    names, depth, tensor = stored
    if isinstance(tensor.array, jax.ShapeDtypeStruct):  # it has not been read
        layer = tensor.array.update(shape=tensor.array.shape[depth:])
        return ((name, Tensor(layer, tensor.kind)) for name in names)
    array = on_host(tensor.array)
    rows = array.reshape(len(names), *array.shape[depth:])
    return ((name, Tensor(rows[i, ...], tensor.kind)) for i, name in enumerate(names))
