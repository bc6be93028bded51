"""Separates what is data in a batch from what the step must be compiled for."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..containers import Id, make_id
from ..tree import Skeleton, fingerprint

_NUMBERS = (int, float, complex)


class Batch(NamedTuple):
    data: Sequence[Any]
    skeleton: Skeleton | None  # None if the batch is just its data
    kind: Hashable  # equal for batches that one compiled step serves

    def fill(self, data: Sequence[Any]) -> Any:
        return tuple(data) if self.skeleton is None else self.skeleton.fill(data)


class Batches:
    """Reads the batches for a model with these banks."""

    def __init__(self, banks: Sequence[Any]):
        self.banks = banks
        self.names = frozenset(name for bank in banks for name in bank.names)
        self.id = functools.cache(lambda name: make_id(name, banks))

    def read(self, batch: tuple[Any, ...]) -> Batch:
        if all(map(_is_data, batch)):
            return Batch(batch, None, tuple(map(_type, batch)))
        # Numbers inside a module are its settings, not data.
        is_leaf = lambda x: (x is not batch and self._is_names(x)) or isinstance(x, eqx.Module)
        parts, outer = jax.tree.flatten(batch, is_leaf)
        parts = list(map(self._as_id, parts))
        data, others, kind = [], [], [fingerprint(outer)]
        for part in parts:
            module = isinstance(part, eqx.Module)
            if module or isinstance(part, Id):
                kind.append(fingerprint(jax.tree.structure(part)) if module else part.alike)
            for leaf in jax.tree.leaves(part):
                traced = eqx.is_array(leaf) if module else _is_data(leaf)
                data += [leaf] * traced
                others.append(None if traced else leaf)
                kind.append(_type(leaf) if traced else fingerprint(leaf))
        treedef = jax.tree.structure(outer.unflatten(parts))
        return Batch(data, Skeleton(treedef, tuple(others)), tuple(kind))

    def _as_id(self, x: Any) -> Any:
        if isinstance(x, str) and x in self.names:
            return self.id(x)
        return make_id(x, self.banks) if self._is_names(x) else x

    def _is_names(self, x: Any) -> bool:
        if isinstance(x, (list, tuple)):
            return len(x) > 0 and all(isinstance(name, str) and name in self.names for name in x)
        return isinstance(x, np.ndarray) and not _is_data(x)


def _is_data(x: Any) -> bool:
    if isinstance(x, (np.ndarray, np.generic)):
        return x.dtype.kind not in "OTU"
    return isinstance(x, jax.Array) or type(x) in _NUMBERS


def _type(x: Any) -> Hashable:
    return (x.shape, x.dtype) if type(x) is np.ndarray else jax.typeof(x)
