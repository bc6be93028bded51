"""Choosing parts of a model: to freeze them, or to give them their own learning rates."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, PyTree

from ..tree import (
    Constant,
    Statistics,
    frozen_layers,
    is_frozen,
    map_marks,
    outline,
    thaw,
    with_frozen_layers,
)
from ._levels import Path, by_path, survey

Model = TypeVar("Model")


def freeze(model: Model, where: Callable[[Model], Any] | None = None) -> Model:
    """The model with the arrays in `where(model)` frozen, or without `where` all of them.

    It is called and indexed as before. A Trainer leaves frozen arrays bit-identical, running
    statistics too. `where` may return layers of a stack, entries of a bank, or a list of parts.

    >>> stack = fn.Stack.of([{"w": jnp.ones(())}] * 3)
    >>> loss = lambda stack: sum(layer["w"] for layer in stack)
    >>> trainer, _ = fn.Trainer(fn.freeze(stack, lambda s: s[:2]), optax.sgd(1.0), loss).step()
    >>> [layer["w"].item() for layer in trainer.model]
    [1.0, 1.0, 0.0]
    """
    return _mark(model, where, lambda frozen, chosen: frozen | chosen)


def unfreeze(model: Model, where: Callable[[Model], Any] | None = None) -> Model:
    """Undoes `freeze` for the arrays in `where(model)`, or without `where` for all of them.

    >>> fn.unfreeze(fn.freeze({"w": jnp.ones(())}))
    {'w': Array(1., dtype=float32)}
    """
    if where is None:
        return thaw(model)
    return _mark(model, where, lambda frozen, chosen: frozen & ~chosen)


def _mark(model: PyTree, where: Any, combine: Callable[[Any, Any], Any]) -> PyTree:
    plain = thaw(model)
    if where is not None and (
        not callable(where) or any(map(eqx.is_array, jax.tree.leaves(where)))
    ):
        raise TypeError(
            "`where` must be a function of the model, such as `lambda m: m.blocks[:6]`, but is a "
            f"{type(where).__name__}."
        )
    chosen = where and iter(factors(plain, lambda model: [(where(model), 0)]).values())

    def mark(leaf: Any, lengths: tuple[int, ...]) -> Any:
        flags = next(chosen) == 0 if chosen else np.ones(lengths, bool)
        if not (is_frozen(leaf) or eqx.is_array(leaf)):
            return leaf
        return with_frozen_layers(leaf, combine(frozen_layers(leaf, lengths), flags))

    return map_marks(mark, model)


def factors(
    model: PyTree, pairs: Callable[[Any], Iterable[tuple[Any, float]]]
) -> dict[Path, np.ndarray]:
    """For each layer of each leaf, the product of the numbers paired with the parts that hold it.

    `pairs` sees the model with a serial number for each array, so indexing tells what it picked.
    """
    numbers, total = {}, 0
    for path, levels in survey(model)[0].items():
        shape = tuple(level.size for level in levels)
        numbers[path] = np.arange(total, total := total + math.prod(shape)).reshape(shape)

    def label(path: Path, x: Any) -> Any:
        if not eqx.is_array(x):
            return x
        own = numbers[path].astype(np.uint32)
        return own.reshape(own.shape + (1,) * (x.ndim - own.ndim))

    product = np.ones(total)
    with jax.ensure_compile_time_eval():
        for part, factor in pairs(jax.tree.map_with_path(label, model)):
            arrays = [x for x in jax.tree.leaves(part) if eqx.is_array(x)]
            labels = [np.ravel(np.asarray(x)) for x in arrays if x.dtype == np.uint32]
            if (arrays and not labels) or part is None or isinstance(part, (bool, str)):
                raise ValueError(
                    "Expected parts of the model that the function is given, as in "
                    f"`lambda m: m.blocks[:6]`, but got {outline(part)!r:.200}."
                )
            if labels:
                product[np.concatenate(labels)] *= float(factor)
    return {path: product[own] for path, own in numbers.items()}


class Parts(NamedTuple):
    """A model as an optimiser needs it. Paths are those of `plain`."""

    plain: PyTree  # with nothing marked as frozen
    parameters: PyTree  # `plain` with None for whatever is not trained
    marks: dict[Path, Any]  # each leaf, Frozen or not

    @classmethod
    def of(cls, model: PyTree) -> "Parts":
        plain = thaw(model)
        marks = dict(zip(by_path(plain), jax.tree.leaves(model, is_frozen), strict=True))
        is_data = lambda x: isinstance(x, (Constant, Statistics))
        floats = eqx.filter(plain, jax.tree.map(eqx.is_inexact_array, plain, is_leaf=is_data))
        parts = cls(plain, floats, marks)
        trained = lambda path, x: None if parts.is_frozen(path) else x
        return parts._replace(parameters=jax.tree.map_with_path(trained, floats))

    def is_frozen(self, path: Path) -> bool:
        """Whether all layers of a leaf are."""
        return is_frozen(mark := self.marks[path]) and mark.where is None

    def unfrozen(self) -> dict[Path, Bool[Array, "*layers"]]:
        """For the leaves of which only some layers are frozen, the other layers."""
        some = lambda mark: is_frozen(mark) and mark.where is not None
        return {path: mark.where == 0 for path, mark in self.marks.items() if some(mark)}
