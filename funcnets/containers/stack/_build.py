"""Makes the layers of a stack, or the entries of a bank, in one compiled call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ...engine import NEEDS_PYTHON_VALUE, Static, check_key, key_first, read_xs
from ...tracing import Surroundings, TreeTrace, initialise, map_examples, trace_example
from ...tree import hide, merge


class Calls(NamedTuple):
    """`make(*(x[i] for x in arguments()))` for each `i`. Made inside, they save a compilation."""

    make: Callable[..., Any]
    arguments: Callable[[], list[Array]]
    positions: Sequence[int]  # of these calls, in the Python loop that makes everything


def build_layers(make: Callable[..., object], n: int, xs: PyTree, key: PRNGKeyArray) -> PyTree:
    """`[make(k, x) for k, x in zip(split(key, n), xs)]`, stored as a Stack stores them."""
    if not callable(make) or _is_layer(make):
        raise TypeError(
            "`fn.Stack(make, n, key=key)` takes a function from a key to a layer. "
            "To stack layers that exist already, use `fn.Stack.of(layers)`."
        )
    make = key_first(make)
    check_key(key, "`fn.Stack`")
    calls = Calls(make, lambda: [jax.random.split(key, n)], range(n))
    if xs is not None:
        if isinstance(xs, (list, range)) or (type(xs) is tuple and all(map(np.isscalar, xs))):
            xs = Static(xs)
        inputs = read_xs(xs, n, "n")
        if inputs.statics:  # Python values cannot be batched
            keys = jax.random.split(key, n)
            slices = ([array[i] for array in inputs.arrays] for i in range(n))
            return merge([make(keys[i], inputs.at(i, x)) for i, x in enumerate(slices)])
        arguments = lambda: [jax.random.split(key, n), *inputs.arrays]
        calls = Calls(lambda key, *x: make(key, inputs.at(0, x)), arguments, range(n))
    try:
        stacked, one_by_one = make_all(make, [calls])
    except NEEDS_PYTHON_VALUE as error:
        if xs is not None:
            error.add_note(
                "An array in `xs` reaches `make` traced. For Python values, pass `xs` as a list. "
                "If they are sizes or other settings that differ, use `fn.roll(layers)`."
            )
        raise
    except jax.errors.UnexpectedTracerError as error:
        error.add_note("`make` keeps an array for later. Build the layers first: `fn.Stack.of`.")
        raise
    try:
        return stacked[0] if stacked else merge(one_by_one)
    except ValueError as error:
        error.add_note("`make` ran once for each layer, since it has side effects.")
        raise


def _is_layer(make: object) -> bool:
    """Bound methods and Equinox's wrapped functions are modules too, but they have names."""
    named = hasattr(make, "__name__") or isinstance(make, eqx.Partial)
    return (
        isinstance(make, eqx.Module) and not named and any(map(eqx.is_array, jax.tree.leaves(make)))
    )


def make_all(make: object, groups: Sequence[Calls]) -> tuple[list[PyTree], list[PyTree]]:
    """Each group's layers, stored as a Stack stores them. Or else all layers, in a list.

    That list comes from the plain Python loop, which a `make` with side effects needs. They show
    in its surroundings, or in a second trace that differs from the first. The calls that tell are
    the first ones of that loop, so no number that they draw is lost.
    """
    surroundings = Surroundings(make)
    in_order = [sorted(range(len(x.positions)), key=x.positions.__getitem__) for x in groups]
    arguments = functools.cache(lambda g: groups[g].arguments())
    begun: dict[tuple[int, int], Callable[..., PyTree]] = {}  # by group and call

    def call(g: int, i: int) -> PyTree:
        return begun.get((g, i), groups[g].make)(*(x[i] for x in arguments(g)))

    def python_loop() -> tuple[list[PyTree], list[PyTree]]:
        calls = ((at, g, i) for g, x in enumerate(groups) for i, at in enumerate(x.positions))
        made = {(g, i): call(g, i) for _, g, i in sorted(calls)}
        return [], [_with_markers(x, made[g, 0]) for (g, _), x in made.items()]

    if any(in_order) and surroundings.hide_changes():
        return python_loop()
    if any(in_order) and surroundings.may_keep_arrays():
        first = call(0, in_order[0][0])
        begun[0, in_order[0][0]] = lambda *_: first
        if surroundings.changed():
            return python_loop()
    traces: list[TreeTrace] = []
    for g, (calls, rows) in enumerate(zip(groups, in_order, strict=True)):
        types = jax.eval_shape(calls.arguments)
        traces.append(once := trace_example(calls.make, types))
        if len(rows) > 0:
            begun[g, rows[0]] = once
            if g == 0 and surroundings.changed():
                return python_loop()
        if len(rows) > 1:
            begun[g, rows[1]] = again = trace_example(calls.make, types)
            if again.meaning() != once.meaning():
                return python_loop()
    build = lambda once, calls: initialise(lambda: map_examples(once, calls.arguments()))
    return [hide(build(*pair)) for pair in zip(traces, groups, strict=True)], []


def _with_markers(layer: PyTree, like: PyTree) -> PyTree:
    """The layers of one trace share each `eqx.nn.StateIndex`, and so must those of the loop."""
    is_index = lambda x: isinstance(x, eqx.nn.StateIndex)
    indices = (x for x in jax.tree.leaves(like, is_index) if is_index(x))

    def shared(x: object) -> Any:
        if not is_index(x):
            return x
        return jax.tree.structure(next(indices, x)).unflatten(jax.tree.leaves(x))

    return jax.tree.map(shared, layer, is_leaf=is_index)
