"""Frozen arrays.

A frozen array is wrapped, so that the mark goes wherever the array does: into stacks, slices and
other models. The module that holds it becomes a subclass that unwraps it on each read, so that the
module's own code still sees an array.

The wrapper stops the gradient of whatever is put in it. `jax.grad` rebuilds its argument around
tracers, so that covers every way of reading the array, `jax.tree.leaves` included.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from ._index import choose, is_traced
from ._markers import Container


@dataclasses.dataclass(frozen=True)
class Flags:
    """Which layers are frozen, along the innermost stacks. Static, so that no map can alter it."""

    shape: tuple[int, ...]
    bits: bytes
    rank: int  # of one layer's array

    def array(self) -> np.ndarray:
        return np.frombuffer(self.bits, bool).reshape(self.shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """Where no module holds it, as in a dict, it stands in for its array in `jax.numpy`."""

    value: Array
    where: Flags | None = dataclasses.field(default=None, metadata={"static": True})  # None: all

    def __post_init__(self) -> None:
        if is_traced(self.value) and isinstance(self.value, _differentiating()):
            object.__setattr__(self, "value", _detached(self.value, self.where))

    def __jax_array__(self) -> Array:
        return self.value

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(self.value, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "value":
            raise AttributeError(name)
        return getattr(self.value, name)


@functools.cache
def _differentiating() -> tuple[type, ...]:
    """The types of JAX's tracers for reverse and for forward mode."""
    found = []
    note = lambda x: found.append(type(x)) or x
    jax.eval_shape(lambda x: (jax.grad(note)(x), jax.jvp(note, (x,), (x,))), 0.0)
    return tuple(found)


def _detached(x: Any, where: Flags | None) -> Any:
    if not (is_traced(x) and eqx.is_inexact_array(x)):
        return x
    if where is None:
        return jax.lax.stop_gradient(x)
    outer = x.ndim - where.rank - len(where.shape)
    if outer < 0 or x.shape[outer : x.ndim - where.rank] != where.shape:
        return x  # one layer, taken from an array that was detached whole
    flags = where.array().reshape((1,) * outer + where.shape)
    return choose(flags, jax.lax.stop_gradient(x), x)


def _forward(name: str) -> None:
    def method(self: Frozen, *others: Any) -> Any:
        return operator.methodcaller(name, *map(_read, others))(self.value)

    setattr(Frozen, name, method)


for _name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
    _forward(f"__{_name}__")
    _forward(f"__r{_name}__")
for _name in ("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "len", "iter", "float"):
    _forward(f"__{_name}__")


def is_frozen(x: object) -> bool:
    return isinstance(x, Frozen)


def has_frozen(tree: PyTree) -> bool:
    return any(map(is_frozen, jax.tree.leaves(tree, is_frozen)))


def map_marks(f: Callable[[object, tuple[int, ...]], object], tree: PyTree) -> PyTree:
    """`f(leaf, lengths of the stacks around it)` in order. A leaf is or becomes Frozen, or not."""

    def visit(lengths: tuple[int, ...], node: object) -> Any:
        if not isinstance(node, eqx.Module):
            return f(node, lengths)
        container = isinstance(node, Container)
        inner = functools.partial(visit, (*lengths, *node.axes()) if container else lengths)
        children, treedef = jax.tree.flatten(node, lambda x: x is not node and _is_part(x))
        children = list(map(inner, children))
        module = treedef.unflatten(children)
        kind = plain_type(module)
        if any(map(is_frozen, children)) and not container:
            own = jax.tree.leaves_with_path(module, lambda x: x is not module and _is_part(x))
            kind = _unwrapping(kind, tuple((path, x.where) for path, x in own if is_frozen(x)))
        object.__setattr__(module, "__class__", kind)
        return module

    return jax.tree.map(functools.partial(visit, ()), tree, is_leaf=_is_part)


def thaw(tree: PyTree) -> PyTree:
    """`tree` with nothing frozen."""
    if not has_frozen(tree):
        return tree
    return map_marks(lambda x, _: _read(x), tree)


def frozen_layers(leaf: Any, lengths: tuple[int, ...]) -> np.ndarray:
    """One flag for each layer of a leaf: whether it is frozen."""
    if not is_frozen(leaf) or leaf.where is None:
        return np.full(lengths, is_frozen(leaf))
    flags = leaf.where.array()
    if flags.shape != lengths[max(0, len(lengths) - flags.ndim) :]:
        raise ValueError(
            "This layer was taken from a partly frozen stack or bank by a traced index, so it is "
            "not known whether it is frozen. Apply `fn.unfreeze` to it, then freeze what should be."
        )
    return np.broadcast_to(flags, lengths)


def with_frozen_layers(leaf: Any, flags: Any) -> Any:
    """The leaf frozen where `flags` say, in the simplest form."""
    if not flags.any():
        return _read(leaf)
    array, where = _read(leaf), None
    if not flags.all():
        rank = leaf.where.rank if is_frozen(leaf) and leaf.where else array.ndim - flags.ndim
        where = Flags(flags.shape, flags.tobytes(), rank)
    return Frozen(_detached(array, where), where)  # a `jit` may hide that it is differentiated


def marks_of(tree: PyTree) -> list[np.ndarray]:
    """`frozen_layers` of each array."""
    found = []
    note = lambda x, lengths: found.extend([frozen_layers(x, lengths)] * eqx.is_array(_read(x)))
    map_marks(lambda x, lengths: note(x, lengths) or x, tree)
    return found


def with_marks(tree: PyTree, marks: Iterable[np.ndarray]) -> PyTree:
    marks = iter(marks)
    mark = lambda x, _: with_frozen_layers(x, next(marks)) if eqx.is_array(_read(x)) else x
    return map_marks(mark, tree)


def pick_marks(stack: PyTree, index: object) -> PyTree:
    """A stack with the marks that its layers at a known index are to have."""

    def pick(x: Any, lengths: tuple[int, ...]) -> Any:
        if not is_frozen(x) or x.where is None or len(x.where.shape) < len(lengths):
            return x
        outer = (slice(None),) * (len(x.where.shape) - len(lengths))  # that a loop has sliced
        return with_frozen_layers(x, x.where.array()[(*outer, index)])

    return map_marks(pick, stack) if has_frozen(stack) else stack


def plain_type(module: object) -> type:
    """A module's own class, whether or not it holds frozen arrays."""
    return vars(type(module)).get("_plain_type", type(module))


def standing_for(cls: type, subclass: type) -> type:
    """Makes `cls` the `plain_type` of a subclass's instances."""
    subclass._plain_type = cls
    return subclass


def _read(x: Any) -> Any:
    return x.value if is_frozen(x) else x


def _is_part(x: object) -> bool:
    return isinstance(x, (eqx.Module, Frozen))


@functools.cache
def _unwrapping(cls: Any, marks: tuple[tuple[Any, Flags | None], ...]) -> type:
    """The class of a module that holds frozen arrays at the paths in `marks`."""
    fields = {field.name for field in dataclasses.fields(cls)}

    def __getattribute__(self: Any, name: str) -> Any:
        value = cls.__getattribute__(self, name)
        if name in fields and any(map(is_frozen, jax.tree.leaves(value, _is_part))):
            return jax.tree.map(_read, value, is_leaf=_is_part)
        return value

    def __check_init__(self: object) -> None:
        # `dataclasses.replace` builds a module of this class from fields that it read unwrapped.
        def mark(path: Any, x: Any) -> Any:
            return Frozen(x, dict(marks)[path]) if eqx.is_array(x) and path in dict(marks) else x

        is_leaf = lambda x: x is not self and _is_part(x)
        vars(self).update(vars(jax.tree.map_with_path(mark, self, is_leaf=is_leaf)))

    def __reduce_ex__(self: object, _: int) -> Any:
        return _blank, (cls, marks), vars(self)

    methods = {f.__name__: f for f in (__getattribute__, __check_init__, __reduce_ex__)}
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    subclass = type(cls)(cls.__name__, (cls,), names | methods)
    return standing_for(cls, subclass)


def _blank(cls: type, marks: object) -> object:
    """For `pickle`, which cannot find the subclass by its name."""
    return object.__new__(_unwrapping(cls, marks))
