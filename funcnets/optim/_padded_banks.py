"""Refuses to train a padded bank with an optimiser that would notice the padding.

A sum is blind to zeros, but a mean is not, nor is a rule that goes by an array's size. So this
takes a few steps on made-up numbers, both in the smallest entry's shape and padded, and compares
the updates.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from ..containers.bank import Bank, banks_in, directory_of, groups_of
from ..containers.stack import Stack, with_layers
from ..engine import convert
from ..loops import fold
from ..tracing import compile_once, eagerly, select, silent_key, trace
from ..tree import KeyPath, by_path, holding, layers_of
from ._update import Arguments, Stepped, Update, first_state

_MOVES = 3  # steps that change the bank, to compare
_MOST_STEPS = 1024  # a warm-up or an accumulation may hold the first moves back
_GRADIENT_SIZES = 100.0, 1.0, 0.01  # in turn, so that a threshold between them shows


class _Run(NamedTuple):
    """The optimiser's states on the two forms, and what has come of them."""

    states: list[optax.OptState]
    moves: Int[Array, ""]
    differs: Bool[Array, ""]


def check_padding(optimiser: optax.GradientTransformation, parameters: PyTree) -> None:
    if not any(directory.widths for directory in banks_in(parameters)):
        return
    with eagerly():
        wide = jax.eval_shape(lambda: parameters)
        narrow = jax.eval_shape(_narrowest, wide)
        try:
            compare = trace(lambda: ([_differs(optimiser, wide, narrow)], None))
        except TypeError:  # it needs arguments that only the loss can give
            return
        # This drops the work on all other parameters.
        program, taken = compare.program.only([True], effects=False)
        consts = select(compare.consts, taken)
        (differs,) = compile_once(program, [program], "padding", consts)(*consts)
        if differs:
            raise ValueError(
                "This optimiser's steps depend on the size of each array, as those of Adafactor "
                "and Muon do, or those under a mask by size. It would train a padded bank unlike "
                "its unpadded entries. Give the bank an optimiser such as AdamW or LAMB, with "
                "`optax.partition`, or leave it unpadded."
            )


def _narrowest(tree: PyTree) -> PyTree:
    """With all entries of each padded bank cropped to the smallest."""

    def crop(group: Stack[PyTree], sizes: Mapping[KeyPath, np.ndarray]) -> Stack[PyTree]:
        one = lambda path, x: x[:, *map(slice, sizes[path].min(0))] if path in sizes else x
        return with_layers(group, _narrowest(jax.tree.map_with_path(one, layers_of(group))))

    def visit(node: object) -> object:
        if not isinstance(node, Bank):
            return node
        return holding(node, tuple(map(crop, groups_of(node), directory_of(node).sizes)))

    return jax.tree.map(visit, tree, is_leaf=lambda x: isinstance(x, Bank))


def _differs(optimiser: optax.GradientTransformation, wide: PyTree, narrow: PyTree) -> Array:
    """`wide` and `narrow` are the types of the parameters."""
    shapes = {path: x.shape for path, x in by_path(narrow).items()}
    padded = [path for path, x in by_path(wide).items() if x.shape != shapes[path]]

    def numbers(form: PyTree, seed: ArrayLike, size: ArrayLike) -> PyTree:
        def leaf(path: KeyPath, like: jax.ShapeDtypeStruct) -> Array:
            if path not in padded:
                return jnp.zeros(like.shape, like.dtype)
            x = size * jnp.sin(jnp.arange(math.prod(shapes[path])) ** 1.5 + seed)
            padding = [(0, n - own) for n, own in zip(like.shape, shapes[path], strict=True)]
            return jnp.pad(x.reshape(shapes[path]), padding).astype(like.dtype)

        return jax.tree.map_with_path(leaf, form)

    def start(form: PyTree) -> optax.OptState:
        # Noise is drawn anew for another shape, and so is left out of the comparison.
        is_key = lambda x: eqx.is_array(x) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        state, _ = first_state(optimiser, numbers(form, 0.5, 1.0), {})
        return jax.tree.map(lambda x: silent_key() if is_key(x) else x, state)

    def update(form: PyTree, state: optax.OptState, step: Array) -> Stepped:
        gradients = numbers(form, step, jnp.array(_GRADIENT_SIZES)[step % len(_GRADIENT_SIZES)])
        value = lambda tree: jnp.zeros(())
        extra = {"step": step, "value": value(form), "grad": gradients, "value_fn": value}
        arguments = Arguments(gradients, state, numbers(form, 0.5, 1.0), extra)
        return Update(optimiser, arguments, {})(arguments, {}, {})

    def compare(run: _Run, step: Array) -> _Run:
        on_wide, on_narrow = map(update, (wide, narrow), run.states, (step, step))
        moved, differs = jnp.array(False), run.differs
        for path in padded:
            expected = on_narrow.updates[path]
            gap = abs(on_wide.updates[path][tuple(map(slice, shapes[path]))] - expected)
            size, rtol = abs(expected).max(initial=0), max(1e-4, 4 * jnp.finfo(gap.dtype).eps)
            moved, differs = moved | (size > 0), differs | (gap > rtol * size).any()
        return _Run([on_wide.state, on_narrow.state], run.moves + moved, differs)

    def step(run: _Run, i: Array) -> _Run:
        arrays, rest = eqx.partition(run, eqx.is_array)
        like = lambda new, old: convert(new, jax.typeof(old))
        more = lambda: jax.tree.map(like, eqx.filter(compare(run, i), eqx.is_array), arrays)
        return eqx.combine(lax.cond(run.moves < _MOVES, more, lambda: arrays), rest)

    first = _Run([start(wide), start(narrow)], jnp.int32(0), jnp.array(False))
    return fold(step, first, jnp.arange(_MOST_STEPS)).differs
