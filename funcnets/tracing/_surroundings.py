"""Whether a function's calls depend on each other, as they do if it draws from a generator.

This follows what the function can reach, and compares that before and after a call. A false alarm
only costs time, since the caller then runs the plain Python loop.
"""

import collections
import dis
import functools
import gc
import hashlib
import io
import itertools
import logging
import operator
import pickle
import random
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ..tree import Identity, in_library, is_key

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_CACHES = functools.cached_property, type(functools.cache(int))
_OPAQUE = types.ModuleType, logging.Logger, io.IOBase, jax.Array, np.ndarray, *_GENERATORS
# Randomness that is made on the spot, and leaves no trace behind.
_FRESH = {"Random", "RandomState", "SystemRandom", "default_rng", "urandom", "uuid4"}
_MOST_OBJECTS, _MOST_NUMBERS = 10_000, 1_000  # nearest first. A function may name a whole data set.


class Surroundings:
    """What a function can reach by its closure, its defaults and the globals that it names."""

    def __init__(self, f: object):
        self._f, self._objects = f, _reached(f)
        self._contents = _contents(self._objects)

    def hide_changes(self) -> bool:
        """Nobody can tell whether an iterator has moved, or a fresh generator was drawn from."""
        codes = (code for x in self._objects for code in _codes(x))
        is_iterator = lambda x: isinstance(x, Iterator) and not isinstance(x, io.IOBase)
        draws = any(not _FRESH.isdisjoint(code.co_names) for code in codes)
        return draws or any(map(is_iterator, self._objects))

    def may_keep_arrays(self) -> bool:
        """A key that it splits, or a cache that it fills, must not be left holding a tracer."""
        is_cache = lambda x: isinstance(x, _CACHES) and not in_library(x.__module__)
        return any(is_key(x) or is_cache(x) for x in self._objects)

    def changed(self) -> bool:
        now = _reached(self._f)
        same = len(now) == len(self._objects) and all(map(operator.is_, now, self._objects))
        return not same or _contents(now) != self._contents


def values_read(f: object) -> Hashable:
    """The numbers, text, arrays and code that `f` can reach now, through globals too."""

    def value(x: object) -> Hashable:
        if isinstance(x, np.ndarray):  # which can change in place
            return Identity(x), x.shape, _digest(x)
        if isinstance(x, jax.Array):
            return Identity(x)
        if isinstance(x, types.FunctionType):
            return x.__code__
        return repr(x) if isinstance(x, (int, float, complex, str, np.generic)) else None

    return tuple(map(value, _reached(f)))


def _digest(x: np.ndarray) -> bytes:
    """In pieces, since it may be a data set. A file that is mapped read-only is not read."""
    digest = hashlib.sha256()
    if x.size and not (isinstance(x, np.memmap) and x.mode == "r"):
        for piece in np.nditer(x, ["buffered", "external_loop", "refs_ok"], order="C"):
            digest.update(piece.tobytes())  # pyright: ignore[reportAttributeAccessIssue]
    return digest.digest()


def uses_name(f: object, name: str) -> bool:
    """Whether any code of the user's that `f` can reach has this name in it."""
    return any(name in code.co_names for x in _reached(f) for code in _codes(x))


def _contents(objects: list[Any]) -> bytes:
    """Of what changes in place: generators, the global ones too, and small NumPy arrays."""
    is_small = lambda x: isinstance(x, np.ndarray) and x.size <= _MOST_NUMBERS
    own = [x.tobytes() for x in objects if is_small(x)]
    own += [x for x in objects if type(x) in _GENERATORS]
    return pickle.dumps([*map(pickle.dumps, own), random.getstate(), np.random.get_state(False)])


def _reached(f: object) -> list[object]:
    found, seen, todo = [], set(), collections.deque([f])
    while todo and len(found) < _MOST_OBJECTS:
        found.append(x := todo.popleft())
        if id(x) not in seen:
            seen.add(id(x))
            todo.extend(itertools.islice(_parts(x), _MOST_OBJECTS - len(found)))
    return found


def _parts(x: object) -> Iterable[object]:
    if isinstance(x, _OPAQUE):
        return ()
    if isinstance(x, types.FunctionType):
        return _read_by(x)
    if isinstance(x, type):
        own = (cls for cls in x.__mro__ if not in_library(cls.__module__))
        # Python adds these to a class as it is used.
        lazy = "__annotations__", "__slotnames__", "_abc_impl"
        return (value for cls in own for name, value in vars(cls).items() if name not in lazy)
    if isinstance(x, _CACHES) and in_library(x.__module__):
        return ()
    getattr(x, "__dict__", None)  # which an object may make only once it is asked for
    return gc.get_referents(x)


def _read_by(f: types.FunctionType) -> Iterator[object]:
    codes = _codes(f)
    steps = (step for code in codes for step in dis.get_instructions(code))
    names = (step.argval for step in steps if step.opname.endswith("_GLOBAL"))
    cells = (cell.cell_contents for cell in f.__closure__ or () if cell != types.CellType())
    attributes = dict.fromkeys(name for code in codes for name in code.co_names)
    for x in *cells, *map(f.__globals__.get, names):
        yield x
        if isinstance(x, types.ModuleType) and not in_library(x.__name__):
            yield from map(vars(x).get, attributes)
    yield from (f.__defaults__, f.__kwdefaults__, vars(f))


def _codes(f: object) -> list[types.CodeType]:
    """Of a function of the user's, and of those inside it."""
    if not isinstance(f, types.FunctionType) or in_library(f.__globals__.get("__name__")):
        return []
    codes = [f.__code__]
    for code in codes:
        codes += (x for x in code.co_consts if isinstance(x, types.CodeType))
    return codes
