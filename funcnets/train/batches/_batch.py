"""Reads a batch, as any loader gives it, into data, text and what a step is compiled for.

Reading takes a snapshot: nothing in a `Batch` changes when the loader fills its objects again.
Batches of equal `kind` differ only in their data and their text. So whatever else a loss could see
is either part of the kind, by value, or is refused.
"""

import argparse
import collections
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ...containers.bank import Id, make_id
from ...tree import copy_tensor, fingerprint, in_library, is_tensor, outline
from ._text import is_text

MAX_BATCH_NESTING = 100
_NUMBERS = int, float, complex
Where = tuple[Any, ...]  # the keys that lead to a part of the batch


class _Filling(NamedTuple):
    data: Sequence[Any]
    texts: Sequence[Any]
    ids: bool  # in place of a bank's names


Builder = Callable[[_Filling], Any]  # makes a part of the batch again


class Batch(NamedTuple):
    data: Sequence[Any]  # arrays, numbers, and the codes of names
    texts: Sequence[Any]
    kind: Hashable
    places: Sequence[Where]  # of the data
    entries: Mapping[int, Hashable]  # for the data that are names, which shape their entries have
    build: Builder

    def fill(self, data: Sequence[object], texts: Sequence[object]) -> tuple[Any, ...]:
        """The arguments of the loss."""
        return self.build(_Filling(data, texts, ids=True))

    def as_given(self) -> tuple[Any, ...]:
        """What reads as this batch, for any model."""
        return self.build(_Filling(self.data, self.texts, ids=False))

    def with_data(self, data: Sequence[object]) -> "Batch":
        return self._replace(data=data, kind=(self.kind, *map(jax.typeof, data)))


class Batches:
    """Reads the batches for a model with these banks."""

    def __init__(self, banks: Sequence[Any]):
        self.banks = banks
        self.names = frozenset(name for bank in banks for name in bank.names)
        self.encode_one = functools.cache(self.encode)

    def read(self, batch: tuple[object, ...]) -> Batch:
        data, kind = [], []
        for x in batch:  # the usual batch, quickly
            if (
                type(x) is np.ndarray
                and x.dtype.kind in "biuf"
                and x.dtype.isnative
                and fits_32_bits(x)
            ):
                data.append(x.copy())
                kind.append((x.shape, x.dtype))
            elif type(x) in _NUMBERS or isinstance(x, jax.Array):
                data.append(x)
                kind.append(jax.typeof(x))
            else:
                return _Reader(self).batch(batch)
        return Batch(data, (), tuple(kind), _positions(len(data)), {}, _all_data)

    def misspelt(self, batch: Batch) -> Iterator[str]:
        """Says why a list with some of the banks' names did not become an id."""
        for text in batch.texts:
            if type(text) is list and any(isinstance(x, str) and x in self.names for x in text):
                unknown = next(x for x in text if x not in self.names)
                yield f"A list in the batch is text, not ids: no entry is named {unknown!r}."

    def encode(self, names: Any) -> tuple[np.ndarray, frozenset[str] | None]:
        """An Id as one array, since each array that goes to the device costs microseconds."""
        id = make_id(names, self.banks)
        return np.stack([id.high, id.low], axis=-1), id.alike  # pyright: ignore


_positions = functools.cache(lambda n: [(i,) for i in range(n)])
_all_data: Builder = lambda filling: tuple(filling.data)


class _Reader:
    """Walks one batch. Within a module or a record, numbers and names are `settings`, not data."""

    def __init__(self, batches: Batches):
        self.batches = batches
        self.data: list[Any] = []
        self.texts: list[Any] = []
        self.kind: list[Hashable] = []
        self.places: list[Where] = []
        self.entries: dict[int, Hashable] = {}

    def batch(self, batch: tuple[object, ...]) -> Batch:
        parts = [self.part(x, (i,), False) for i, x in enumerate(batch)]
        build = lambda filling: tuple(part(filling) for part in parts)
        return Batch(self.data, self.texts, tuple(self.kind), self.places, self.entries, build)

    def part(self, x: Any, where: Where, settings: bool) -> Builder:
        kind = type(x)
        if kind is np.ndarray or isinstance(x, (np.generic, np.memmap)):
            return self._numpy(x, where, settings)
        if isinstance(x, jax.Array) or (kind in _NUMBERS and not settings):
            return self._datum(x, where, jax.typeof(x))
        if is_text(x):
            is_name = not settings and x in self.batches.names
            return self._names(x, where) if is_name else self._text(x, kind)
        if kind is list or kind is tuple:
            return self._sequence(x, where, settings)
        if kind is dict:  # sorted, as under `jax.jit`
            return self._mapping(dict, {key: x[key] for key in sorted(x)}, where, settings)
        if not jax.tree_util.all_leaves([x]):
            return self._pytree(x, where, settings or isinstance(x, eqx.Module))
        return self._object(x, where, settings)

    def _object(self, x: Any, where: Where, settings: bool) -> Builder:
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError(
                f"{show_place(where)} is a masked array, and JAX would drop its mask. Pass "
                "`.filled()` and `.mask` as two arrays."
            )
        if hasattr(x, "columns") and is_tensor(x):  # a table of Arrow's or of pandas'
            names = getattr(x, "column_names", x.columns)
            return self._mapping(dict, {name: x[name] for name in names}, where, settings)
        if is_tensor(x):
            return self._numpy(copy_tensor(x), where, settings)
        if isinstance(x, Mapping):
            named = any(isinstance(key, str) and hasattr(x, key) for key in x)
            return self._mapping(Fields if named else dict, dict(x), where, settings)
        if isinstance(x, (collections.UserList, collections.deque, list)):
            return self._sequence(list(x), where, settings)
        is_namespace = isinstance(x, (argparse.Namespace, types.SimpleNamespace))
        if is_namespace or dataclasses.is_dataclass(type(x)):
            return self._record(x, where)
        value = frozenset(x) if isinstance(x, set) else x
        if not _stays_the_same(value):
            raise TypeError(
                f"{show_place(where)} is a {type(x).__name__}, which could change without the "
                "compiled step seeing it. Pass its contents in a dict or a dataclass."
            )
        self.kind.append(fingerprint(value))
        return lambda _: value

    def _numpy(self, x: Any, where: Where, settings: bool) -> Builder:
        if x.dtype.kind not in "OSTUMm" and not x.dtype.names:
            x = np.array(x, x.dtype if x.dtype.isnative else x.dtype.newbyteorder())
            return self._datum(x, where, (x.shape, x.dtype))
        if x.dtype.names:
            return self._mapping(dict, {name: x[name] for name in x.dtype.names}, where, settings)
        items = x.ravel().tolist() if x.dtype.kind in "OTU" else []
        if items and not settings and all(map(self._is_name, items)):
            return self._names(x.copy(), where)
        if _is_only_text(items, len(where)):
            return self._text(copy.deepcopy(x), type(x))
        rows = x.tolist()
        if x.ndim == 1 and {type(row) is np.ndarray and row.shape for row in rows} == {
            np.shape(rows[0])
        }:
            return self._numpy(np.stack(rows), where, settings)
        return self.part(rows, where, settings)

    def _sequence(self, x: Any, where: Where, settings: bool) -> Builder:
        kind = type(x)
        if kind is list and not settings and (array := _as_numbers(x)) is not None:
            return self._datum(array, where, (array.shape, array.dtype))
        if x and not settings and all(map(self._is_name, x)):
            return self._names(kind(x), where)
        if _is_only_text(x, len(where)):
            leaves, treedef = jax.tree.flatten(x)
            # A list in which only some strings are names is text that happens to have them.
            is_flat_list = kind is list and all(map(is_text, x))
            if leaves and (is_flat_list or self.batches.names.isdisjoint(leaves)):
                shown = (len(x), *set(map(type, x))) if all(map(is_text, x)) else ()
                return self._text(treedef.unflatten(leaves), (kind, *shown))
        parts = self._parts(kind, range(len(x)), x, where, settings)
        return lambda filling: kind(part(filling) for part in parts)

    def _mapping(
        self, kind: type, x: dict[object, object], where: Where, settings: bool
    ) -> Builder:
        keys = tuple(x)
        parts = self._parts(kind, keys, x.values(), where, settings)
        return lambda filling: kind(zip(keys, [part(filling) for part in parts], strict=True))

    def _pytree(self, x: object, where: Where, settings: bool) -> Builder:
        pairs, treedef = jax.tree.flatten_with_path(x, lambda node: node is not x)
        keys = tuple(path[0] for path, _ in pairs)
        parts = self._parts(fingerprint(treedef), keys, (c for _, c in pairs), where, settings)
        return lambda filling: treedef.unflatten([part(filling) for part in parts])

    def _record(self, x: object, where: Where) -> Builder:
        kind, fields = type(x), dataclasses.fields(x) if dataclasses.is_dataclass(x) else ()
        held = {f.name: getattr(x, f.name) for f in fields} | getattr(x, "__dict__", {})
        keys = tuple(map(jax.tree_util.GetAttrKey, held))
        parts = self._parts(kind, keys, held.values(), where, True)

        def build(filling: _Filling) -> object:
            record = kind.__new__(kind)  # pyright: ignore[reportCallIssue]
            for key, part in zip(keys, parts, strict=True):
                object.__setattr__(record, key.name, part(filling))
            return record

        return build

    def _parts(
        self, kind: Hashable, keys: Any, children: Iterable[Any], where: Where, settings: bool
    ) -> list[Builder]:
        if len(where) > MAX_BATCH_NESTING:
            raise ValueError(
                f"{show_place(where[:3])} holds itself, or is nested more than "
                f"{MAX_BATCH_NESTING} deep."
            )
        self.kind.append((kind, keys))
        pairs = zip(keys, children, strict=True)
        return [self.part(child, (*where, key), settings) for key, child in pairs]

    def _datum(self, x: object, where: Where, kind: Hashable) -> Builder:
        i = len(self.data)
        self.data.append(x)
        self.places.append(where)
        self.kind.append((kind, fits_32_bits(x)))
        return lambda filling: filling.data[i]

    def _names(self, names: object, where: Where) -> Builder:
        encode = self.batches.encode_one if isinstance(names, str) else self.batches.encode
        codes, alike = encode(names)
        self.entries[len(self.data)] = alike
        datum = self._datum(codes, where, (Id, alike, codes.shape))
        as_id = lambda codes: Id(codes[..., 0], codes[..., 1], alike)
        return lambda filling: as_id(datum(filling)) if filling.ids else names

    def _text(self, text: object, kind: Hashable) -> Builder:
        i = len(self.texts)
        self.texts.append(text)
        self.kind.append(("text", kind))
        return lambda filling: filling.texts[i]

    def _is_name(self, x: object) -> bool:
        return isinstance(x, str) and x in self.batches.names


@jax.tree_util.register_pytree_with_keys_class
class Fields(dict[str, Any]):
    """A mapping whose items are attributes too, as those of a tokenizer's output are."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The batch's mapping has no {name!r}. It has {list(self)}.")
        return self[name]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(key), x) for key, x in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[str, ...], values: Iterable[object]) -> "Fields":
        return cls(zip(keys, values, strict=True))


def _as_numbers(x: list[object]) -> np.ndarray | None:
    """A list of numbers, or of equally long such lists, as an array."""
    first: Any = x
    for _ in range(MAX_BATCH_NESTING):
        if type(first) not in (list, tuple) or not first:
            break
        first = first[0]
    if not isinstance(first, (*_NUMBERS, np.number, np.bool_)):
        return None
    try:
        array = np.array(x)
    except TypeError, ValueError:  # it is ragged, or holds a tracer
        return None
    return array if array.dtype.kind in "biufc" else None


def fits_32_bits(x: object) -> bool:
    """False for 64-bit integers that would wrap around in JAX's 32 bits."""
    if type(x) is not np.ndarray or x.dtype.kind not in "iu" or x.itemsize < 8:
        return True
    return bool((x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) == x).all())


def _is_only_text(x: Any, depth: int) -> bool:
    if type(x) in (list, tuple, dict) and depth < MAX_BATCH_NESTING:
        return all(_is_only_text(y, depth + 1) for y in (x.values() if type(x) is dict else x))
    return x is None or is_text(x)


def _stays_the_same(x: object) -> bool:
    """Code does, and by Python's rule for hashes, so does what is hashed by value."""
    kind = type(x)
    is_code = isinstance(x, type) or (callable(x) and in_library(kind.__module__))
    is_constant = kind in (object, slice, types.EllipsisType)
    return is_code or is_constant or kind.__hash__ not in (None, object.__hash__)


def show_place(where: Where) -> str:
    is_key = lambda key: type(key).__module__.startswith("jax")
    return f"`batch{''.join(str(key) if is_key(key) else f'[{key!r}]' for key in where)}`"


def check_batches(batches: object, functions: bool) -> None:
    one = type(batches) is tuple and len(batches) > 1 and all(map(is_tensor, batches))
    listed = isinstance(batches, Iterable) and not isinstance(batches, (str, Mapping))
    if one or not (listed or (functions and callable(batches))):
        raise TypeError(
            f"Expected batches, such as `[(x, y), ...]`, but got {outline(batches)!r:.200}. Put a "
            "single batch in a list, or of a dict of splits, pick one."
        )


def as_arguments(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if type(batch) in (tuple, list) else (batch,)
