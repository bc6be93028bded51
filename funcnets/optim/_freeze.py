"""Choosing parts of a model: to freeze them, or to give them their own learning rates."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..containers import survey
from ..tree import (
    KeyPath,
    by_path,
    frozen_layers,
    is_frozen,
    map_marks,
    outline,
    show_path,
    thaw,
    with_frozen_layers,
)

_EXPECTED = "Expected whole parts of the given model, as from `lambda m: m.blocks[:6]`"


def freeze[Model](model: Model, where: Callable[[Model], Any] | None = None) -> Model:
    """The model with the arrays in `where(model)` frozen, or without `where` all of them.

    It is called and indexed as before. Frozen arrays get no gradient, and a Trainer leaves them
    bit-identical, running statistics too. `where` may return layers of a stack, entries of a bank,
    or a list of parts.

    >>> stack = fn.Stack.of([{"w": jnp.ones(())}] * 3)
    >>> loss = lambda stack: sum(layer["w"] for layer in stack)
    >>> trainer, _ = fn.Trainer(fn.freeze(stack, lambda s: s[:2]), optax.sgd(1.0), loss).step()
    >>> [layer["w"].item() for layer in trainer.model]
    [1.0, 1.0, 0.0]
    """
    return _mark(model, where, lambda frozen, chosen: frozen | chosen)


def unfreeze[Model](model: Model, where: Callable[[Model], Any] | None = None) -> Model:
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

    def pairs(model: PyTree) -> list[tuple[Any, float]]:
        if not where or (part := where(model)) is None:
            raise ValueError(f"{_EXPECTED}, but `where` returned None.")
        return [(part, 0)]

    chosen = where and iter(factors(plain, pairs).values())

    def mark(leaf: object, lengths: tuple[int, ...]) -> Any:
        flags = next(chosen) == 0 if chosen else np.ones(lengths, bool)
        if not (is_frozen(leaf) or eqx.is_array(leaf)):
            return leaf
        return with_frozen_layers(leaf, combine(frozen_layers(leaf, lengths), flags))

    return map_marks(mark, model)


def factors(
    model: PyTree, pairs: Callable[[object], Iterable[tuple[object, float]]]
) -> dict[KeyPath, np.ndarray]:
    """For each layer of each leaf, the product of the numbers paired with the parts that hold it.

    `pairs` sees the model with a serial number for each array, so indexing tells what it picked.
    """
    numbers, total = {}, 0
    for path, levels in survey(model)[0].items():
        shape = tuple(level.size for level in levels)
        numbers[path] = np.arange(total, total := total + math.prod(shape)).reshape(shape)

    def label(path: KeyPath, x: Any) -> Any:
        if not eqx.is_array(x):
            return x
        own = numbers[path].astype(np.uint32)
        # Its true shape takes no memory, until a stack is indexed. Flax checks that shape.
        extent = (1,) * (x.ndim - own.ndim) if own.ndim else x.shape
        return np.broadcast_to(own.reshape(own.shape + (1,) * len(extent)), own.shape + extent)

    # Part of a label would pass for all of it. The true shapes tell.
    shapes: list[list[Any]] = []
    note = lambda part: [jnp.shape(x) for x in jax.tree.leaves(part) if eqx.is_array(x)]
    eqx.filter_eval_shape(lambda model: shapes.extend(note(p) for p, _ in pairs(model)), model)
    leaves, starts = by_path(model), np.cumsum([0, *(own.size for own in numbers.values())])
    product, paths, others, found = np.ones(total), list(numbers), [], False
    with jax.ensure_compile_time_eval():
        labelled = pairs(jax.tree.map_with_path(label, model))
        for pair, true in itertools.zip_longest(labelled, shapes):
            part, factor = pair or (None, 1)
            arrays = [np.asarray(x) for x in jax.tree.leaves(part) if eqx.is_array(x)]
            if not pair or true is None or len(arrays) != len(true):
                raise ValueError(
                    f"{_EXPECTED}, chosen by name or position, but got {outline(part)!r:.200}."
                )
            others += jax.tree.leaves(part)
            for labels, shape in zip(arrays, true, strict=True):
                if labels.dtype != np.uint32:
                    continue
                if labels.size:
                    path = paths[np.searchsorted(starts, labels.flat[0], "right") - 1]
                    _check_whole(path, shape, leaves[path].shape[numbers[path].ndim :])
                elif 0 not in shape:
                    raise ValueError(f"{_EXPECTED}, but got part of an array, of shape {shape}.")
                own = labels[tuple(slice(None if step else 1) for step in labels.strides)].ravel()
                product[own], found = product[own] * float(factor), True
    if not found and any(eqx.is_array(x) or isinstance(x, (bool, str)) for x in others):
        raise ValueError(
            f"{_EXPECTED}, but got a mask, names or other arrays: {outline(others)!r:.200}."
        )
    return {path: product[own] for path, own in numbers.items()}


def _check_whole(path: KeyPath, shape: tuple[int, ...], whole: tuple[int, ...]) -> None:
    if shape[max(0, len(shape) - len(whole)) :] != whole:
        raise ValueError(
            f"{_EXPECTED}, but got part of {show_path('model', path)}: shape {shape} of {whole}. "
            "To treat the rows of an array unalike, hold them as two arrays."
        )
