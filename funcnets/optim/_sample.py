"""Lets an optimiser be traced on a few layers, where that is sure to tell what it does on all.

Code that sees a sample could do anything with the rest: a mask may freeze the first eight leaves.
Optax's own code does not single out leaves by number or name, and where it counts them, samples of
two sizes give different traces. So the rule here is that only Optax's code ever sees a sample.

Optax builds an optimiser from closures. `guarded` rebuilds those, with a guard around each function
that is not Optax's. A guard lets a step count through to a schedule. It calls a mask on all the
layers, and hands back the sample's part of the answer. Whatever else it meets, and whatever
`guarded` does not recognise, raises `NeedsEveryLayer`.
"""

import copy
import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from ..tree import by_path, fingerprint
from .view import View, has_layers

_DATA = bool, int, float, complex, str, type(None), np.dtype, np.generic, np.ndarray, jax.Array
_EPSILONS = "eps", "epsilon"
_OPTAX = "optax._src.", "optax.contrib.", "optax.schedules.", "optax.transforms."


class NeedsEveryLayer(Exception):
    """A sample of the layers might not tell what the optimiser does."""


class SampleGuard:
    """Shows the user's functions `whole`, while Optax's see the `sample` that is set."""

    def __init__(self, whole: View):
        self.whole, self.sample = whole, whole
        self._answers: dict[Hashable, PyTree] = {}
        self.lacks_epsilon = False  # some function that it has rebuilt does
        self._rebuilt: dict[int, Any] = {}

    def guarded(self, value: object) -> Any:
        """`value`, which is part of an optimiser, with guards."""
        if isinstance(value, _DATA) or _is_dtype(value):
            return value
        if isinstance(value, types.FunctionType) and _is_optax(value.__globals__.get("__name__")):
            return self._function(value)
        if isinstance(value, functools.partial):
            function, args, kwargs = self.guarded((value.func, value.args, value.keywords))
            return functools.partial(function, *args, **kwargs)
        if isinstance(value, types.MethodType) and _is_optax(type(value.__self__).__module__):
            return getattr(self.guarded(value.__self__), value.__name__)
        children, treedef = jax.tree.flatten(value, lambda x: x is not value)
        if treedef.node_data() is not None:
            if callable(value):  # a module, which may be a function or a tree of flags
                raise NeedsEveryLayer
            return treedef.unflatten(map(self.guarded, children))
        if _is_optax(type(value).__module__) and hasattr(value, "__dict__"):
            vars(new := copy.copy(value)).update(self.guarded(vars(value)))
            return new
        if not callable(value) or _needs_several_arguments(value):
            raise NeedsEveryLayer
        return functools.wraps(value)(functools.partial(self._call, value))

    def _function(self, f: types.FunctionType) -> Callable[..., object]:
        if not f.__closure__:
            return f
        if id(f) not in self._rebuilt:
            cells = tuple(types.CellType() for _ in f.__closure__)
            new = types.FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__, cells)
            new.__kwdefaults__ = f.__kwdefaults__
            self._rebuilt[id(f)] = f, functools.update_wrapper(new, f)  # `f` keeps its id taken
            self.lacks_epsilon |= _lacks_epsilon(f)
            for cell, old in zip(cells, f.__closure__, strict=True):
                cell.cell_contents = self.guarded(old.cell_contents)
        return self._rebuilt[id(f)][1]

    def _call(self, f: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        is_scalar = lambda x: eqx.is_array_like(x) and not jnp.ndim(x)
        is_count = lambda x: is_scalar(x) and jnp.issubdtype(jnp.result_type(x), jnp.integer)
        if all(map(is_count, args)) and all(map(is_scalar, kwargs.values())):
            return self.guarded(f(*args, **kwargs))  # a schedule, or what builds an optimiser
        if kwargs or len(args) != 1 or not self.sample.is_copy(*args):
            raise NeedsEveryLayer
        stored = self.sample.fold(*args, jax.typeof)
        columns, treedef = jax.tree.flatten(stored)
        question = id(f), treedef, *(jax.typeof(column.first()) for column in columns)
        if question not in self._answers:
            answer = f(self.whole.show_alike(stored))
            if has_layers(answer) or any(isinstance(x, jax.Array) for x in jax.tree.leaves(answer)):
                raise NeedsEveryLayer
            self._answers[question] = self.whole.fold(answer, fingerprint)
        # If the layers' answers differ, they stay apart, and Optax finds that they do not fit.
        return jax.tree.map(self.guarded, self.sample.show_alike(self._answers[question]))


def _is_optax(module: object) -> bool:
    return f"{module}.".startswith(_OPTAX)


def _is_dtype(value: object) -> bool:
    return isinstance(value, type) and (issubclass(value, np.generic) or hasattr(value, "dtype"))


def _needs_several_arguments(f: Callable[..., object]) -> bool:
    """Then it is no mask and no schedule, but most likely an `update` of the user's own."""
    parameters = inspect.signature(f).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return sum(p.default is p.empty for p in named) > 1


def _lacks_epsilon(f: types.FunctionType) -> bool:
    cells = zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
    epsilons = [cell.cell_contents for name, cell in cells if name in _EPSILONS]
    is_positive = lambda x: isinstance(x, (int, float)) and x > 0
    # A trust ratio has none by default, and tests for zero itself.
    return not all(map(is_positive, epsilons)) and "trust_ratio" not in f.__qualname__


def keeps_finite(optimiser: optax.GradientTransformation, state: optax.OptState) -> bool:
    """Whether it is Optax's own, but for masks and schedules, and its epsilons are positive."""
    guard = SampleGuard(View((), {}))
    try:
        guard.guarded(optimiser.update)
    except NeedsEveryLayer, ValueError:  # a function may have no signature, or an empty cell
        return False
    # One that is injected may be set to anything while the run goes on.
    is_injected = lambda path: any(jax.tree_util.DictKey(name) in path for name in _EPSILONS)
    return not guard.lacks_epsilon and not any(map(is_injected, by_path(state)))
