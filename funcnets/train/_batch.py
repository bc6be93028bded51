"""Separates what is data in a batch from what the step must be compiled for."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, UInt32

from ..containers import Id, make_id
from ..tree import Skeleton, fingerprint, outline

_NUMBERS = (int, float, complex)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Names:
    """An Id as one array, since each array that goes to the device costs microseconds."""

    codes: UInt32[Array | np.ndarray, "... 2"]
    alike: frozenset[str] | None = dataclasses.field(metadata={"static": True})


class Batch(NamedTuple):
    data: Sequence[Any]
    parts: Any  # the batch, with names as data
    kind: Hashable  # equal for batches that one compiled step serves

    def fill(self, data: Sequence[Any]) -> Any:
        """The batch as the loss sees it, with other data."""
        is_names = lambda x: isinstance(x, _Names)
        as_id = lambda x: Id(x.codes[..., 0], x.codes[..., 1], x.alike) if is_names(x) else x
        return jax.tree.map(as_id, _split(self.parts)[1].fill(data), is_leaf=is_names)

    def size(self) -> int:
        """The length of the largest array or list of names, or without one, 1."""
        leaves = jax.tree.leaves(self.parts, lambda x: isinstance(x, _Names))
        shapes = (x.codes.shape[:-1] if isinstance(x, _Names) else np.shape(x) for x in leaves)
        return max(filter(None, shapes), key=math.prod, default=(1,))[0]

    def with_data(self, data: Sequence[Any]) -> "Batch":
        return Batch(data, self.parts, (self.kind, *map(_type, data)))


class Batches:
    """Reads the batches for a model with these banks."""

    def __init__(self, banks: Sequence[Any]):
        self.banks = banks
        self.names = frozenset(name for bank in banks for name in bank.names)
        self._one_name = functools.cache(self._encode)

    def read(self, batch: tuple[Any, ...]) -> Batch:
        parts, data, kind = [], [], []
        for x in batch:  # the usual batch, quickly
            if _is_data(x):
                data.append(x)
                kind.append(_type(x))
            elif self._is_names(x):
                data.append((x := self._as_data(x)).codes)
                kind.append((x.alike, x.codes.shape))
            else:
                return self._read_any(batch)
            parts.append(x)
        return Batch(data, tuple(parts), tuple(kind))

    def _read_any(self, batch: tuple[Any, ...]) -> Batch:
        is_leaf = lambda x: (x is not batch and self._is_names(x)) or isinstance(x, eqx.Module)
        parts = jax.tree.map(
            lambda x: self._as_data(x) if self._is_names(x) else x, batch, is_leaf=is_leaf
        )
        data, skeleton = _split(parts)
        return Batch(data, parts, (fingerprint(skeleton), *map(_type, data)))

    def _as_data(self, names: Any) -> _Names:
        return self._one_name(names) if isinstance(names, str) else self._encode(names)

    def _encode(self, names: Any) -> _Names:
        id = make_id(names, self.banks)
        return _Names(np.stack([id.high, id.low], axis=-1), id.alike)  # pyright: ignore

    def _is_names(self, x: Any) -> bool:
        if isinstance(x, str):
            return x in self.names
        if isinstance(x, (list, tuple)):
            return len(x) > 0 and all(isinstance(name, str) and name in self.names for name in x)
        return isinstance(x, np.ndarray) and not _is_data(x)


def check_batches(batches: Any, functions: bool) -> None:
    one = type(batches) is tuple and len(batches) > 1 and all(map(eqx.is_array, batches))
    listed = isinstance(batches, Iterable) and not isinstance(batches, (str, dict))
    if one or not (listed or (functions and callable(batches))):
        raise TypeError(
            f"Expected batches, such as `[(x, y), ...]`, but got {outline(batches)!r:.200}. Put a "
            "single batch in a list."
        )


def arguments(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if type(batch) in (tuple, list) else (batch,)


def _split(parts: Any) -> tuple[list[Any], Skeleton]:
    data, others = [], []
    for part in jax.tree.leaves(parts, lambda x: isinstance(x, eqx.Module)):
        # Numbers inside a module are its settings, not data.
        is_data = eqx.is_array if isinstance(part, eqx.Module) else _is_data
        for leaf in jax.tree.leaves(part):
            data += [leaf] * is_data(leaf)
            others.append(None if is_data(leaf) else leaf)
    return data, Skeleton(jax.tree.structure(parts), tuple(others))


def _is_data(x: Any) -> bool:
    if isinstance(x, (np.ndarray, np.generic)):
        return x.dtype.kind not in "OSTU"
    return type(x) in _NUMBERS or isinstance(x, jax.Array)


def _type(x: Any) -> Hashable:
    return (x.shape, x.dtype) if type(x) is np.ndarray else jax.typeof(x)
