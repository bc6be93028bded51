"""Whether a function's calls depend on each other, as they do if it draws from a generator."""

import collections
import dis
import functools
import itertools
import operator
import pickle
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

_STREAMS = Iterator, np.random.Generator, np.random.RandomState, random.Random
# Their functions and classes keep nothing from call to call that would show in a layer.
_LIBRARIES = {
    "builtins",
    "equinox",
    "flax",
    "funcnets",
    "jax",
    "jaxlib",
    "numpy",
    "optax",
    "typing",
}
_MOST_OBJECTS = 10_000  # nearest first. A function may name a whole data set.


class Surroundings:
    """What a function can reach by its closure, its defaults and the globals that it names."""

    def __init__(self, f: Any):
        self._f, self._before, self._generators = f, _reached(f), _global_generators()

    def hold_a_stream(self) -> bool:
        """An iterator or a random generator, of which nobody can tell whether it has moved."""
        return any(isinstance(x, _STREAMS) or _is_nnx_stream(x) for x in self._before)

    def hold_a_key(self) -> bool:
        """The function might split it and keep the result, which must then be no tracer."""
        is_typed = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        is_key = lambda x: is_typed(x) or (x.dtype == jnp.uint32 and x.shape in ((2,), (4,)))
        return any(isinstance(x, jax.Array) and is_key(x) for x in self._before)

    def changed(self) -> bool:
        now = _reached(self._f)
        same = len(now) == len(self._before) and all(map(operator.is_, now, self._before))
        return not same or _global_generators() != self._generators


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def _reached(f: Any) -> list[Any]:
    found, seen, todo = [], set(), collections.deque([f])
    while todo and len(found) < _MOST_OBJECTS:
        found.append(x := todo.popleft())
        if id(x) not in seen:
            seen.add(id(x))
            todo.extend(itertools.islice(_parts(x), _MOST_OBJECTS - len(found)))
    return found


def _parts(x: Any) -> Iterable[Any]:
    if isinstance(x, (tuple, list, set, collections.deque)):
        return x
    if isinstance(x, dict):
        return x.values()
    if isinstance(x, functools.partial):
        return x.func, x.args, *x.keywords.values()
    if isinstance(x, types.MethodType):
        return x.__func__, x.__self__
    if isinstance(x, (types.BuiltinMethodType, types.MethodWrapperType)):  # such as `keys.pop`
        return [x.__self__]
    if isinstance(x, types.FunctionType):
        return _read_by(x)
    if isinstance(x, type):
        own = (cls for cls in x.__mro__ if not _in_library(cls.__module__))
        return (value for cls in own for name, value in vars(cls).items() if not _is_cache(name))
    if isinstance(x, types.ModuleType) or eqx.is_array(x):
        return ()
    return type(x), *getattr(x, "__dict__", {}).values()


def _read_by(f: types.FunctionType) -> Iterator[Any]:
    for cell in f.__closure__ or ():
        if cell != types.CellType():
            yield cell.cell_contents
    yield from (*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values(), *vars(f).values())
    codes = [] if _in_library(f.__globals__.get("__name__")) else [f.__code__]
    for code in codes:
        codes += (x for x in code.co_consts if isinstance(x, types.CodeType))
        names = (x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL"))
        yield from (f.__globals__.get(name) for name in names)


def _in_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_cache(name: str) -> bool:
    """Python adds such attributes to a class as it is used."""
    return name in ("__annotations__", "__slotnames__")


def _is_nnx_stream(x: Any) -> bool:
    return type(x).__name__ == "RngStream" and _in_library(type(x).__module__)
