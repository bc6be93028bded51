"""Optax on stacks, as on the lists of their layers."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from ..loops import stack_arrays
from ..tree import Frozen, choose, is_frozen
from ._freeze import Parts, factors, keep_frozen_state
from ._levels import Level, Path, by_path, survey
from ._vectorise import Counts, Partly, over_layers
from ._view import Axis, Layers, View, as_shown, axis_by_size, is_layers, restack, unstack

Rates = Callable[[Any], Iterable[tuple[Any, float]]]


class PerLayer(optax.GradientTransformationExtraArgs):
    """What `per_layer` returns. A Trainer takes it apart, to step bank entries on their own."""

    inner: optax.GradientTransformation
    rates: Rates | None


def per_layer(
    optimiser: optax.GradientTransformation, *, rates: Rates | None = None
) -> optax.GradientTransformationExtraArgs:
    """`optimiser` as it acts on the model with each Stack as the list of its layers.

    Frozen arrays and running statistics get no update. `rates(model)` gives pairs of a part of the
    model and a factor on that part's updates. A Trainer needs `per_layer` for `rates` only.

    >>> stack = fn.Stack.of([jnp.ones(()), jnp.ones(())])
    >>> optimiser = fn.per_layer(optax.sgd(1.0), rates=lambda s: zip(s, [0.25, 0.5]))
    >>> updates, state = optimiser.update(stack, optimiser.init(stack), stack)
    >>> [update.item() for update in updates]
    [-0.25, -0.5]
    """
    if not hasattr(optimiser, "update"):
        raise TypeError(f"Expected an optimiser such as `optax.adam(1e-3)`, not {optimiser!r:.80}.")

    def update(gradients: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        own, parts = Parts.of(gradients), Parts.of(gradients if params is None else params)
        present = parts.unfrozen()

        def on_parameters(f: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(f)
            def call(parameters: PyTree, *args: Any, **kwargs: Any) -> Any:
                out = f(with_leaves(params, parts, by_path(parameters)), *args, **kwargs)
                return Parts.of(out).parameters if not eqx.is_array(out) else out

            return call

        extra = {name: on_parameters(x) if is_function(x) else x for name, x in extra.items()}
        if "grad" in extra:
            extra["grad"] = Parts.of(extra["grad"]).parameters
        parameters = None if params is None else parts.parameters
        updates, new = step(optimiser, own.parameters, state, parameters, extra, present)
        state = keep_frozen_state(new, by_path(state), parts.parameters, present)
        updates = scaled(updates, rates and factors(parts.plain, rates))
        # Adding -0.0 changes no bit, not even of -0.0.
        rest = lambda x: jnp.full_like(x, -0.0) if eqx.is_inexact_array(x) else x
        for path in present.keys() & updates.keys():
            updates[path] = choose(present[path], updates[path], rest(updates[path]))
        return with_leaves(jax.tree.map(rest, gradients), own, updates), state

    compiled = eqx.filter_jit(update)

    def init(params: PyTree) -> optax.OptState:
        return (
            optimiser.init(params)
            if _is_unstacked(params)
            else start(optimiser, Parts.of(params).parameters)
        )

    def quick(gradients: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        args = gradients, state, params
        if _is_unstacked(gradients):
            updates, state = optax.with_extra_args_support(optimiser).update(*args, **extra)
            return _scale_lists(updates, rates) if rates else updates, state
        # A function among the extra arguments is new in each call, and so would compile each time.
        return (update if any(map(is_function, extra.values())) else compiled)(*args, **extra)

    wrapped = PerLayer(init, quick)  # pyright: ignore[reportArgumentType]
    wrapped.inner, wrapped.rates = optimiser, rates
    return wrapped


def _is_unstacked(tree: PyTree) -> bool:
    """Whether a Trainer, or an outer `per_layer`, shows the layers apart already."""
    return any(map(is_layers, jax.tree.leaves(tree, is_layers)))


def _scale_lists(updates: PyTree, rates: Rates) -> PyTree:
    if any(survey(updates)[0].values()):
        raise TypeError(
            "With a mask that is shaped like the model, `fn.per_layer(..., rates=)` must be "
            "outermost. Put it around the whole chain."
        )
    by = factors(updates, rates)
    return jax.tree.map_with_path(lambda path, x: scaled({path: x}, by)[path], updates)


def start(optimiser: optax.GradientTransformation, parameters: PyTree) -> optax.OptState:
    return over_layers(lambda view, shown: optimiser.init(as_shown(view, shown)), [parameters])


def step(
    optimiser: optax.GradientTransformation,
    gradients: PyTree,
    state: optax.OptState,
    parameters: PyTree,
    extra: Mapping[str, Any],
    present: Mapping[Path, Any],
    axis_of: Callable[[Level], Axis] = axis_by_size,
    counts: Counts = lambda _: None,
) -> tuple[dict[Path, Array], optax.OptState]:
    """The updates by path, and the new state. Layers that are not `present` count for nothing."""
    optimiser = optax.with_extra_args_support(optimiser)
    functions = {name: x for name, x in extra.items() if is_function(x)}
    extra = {name: x for name, x in extra.items() if name not in functions}

    def hidden(tree: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda path, x: only_present(x, present.get(path)), tree)

    def join(layers: Layers, *arrays: Array) -> Array:
        layers.whole()
        return stack_arrays(arrays)

    def put_back(path: Path, x: Array, old: Array) -> Array:
        return choose(present[path], x, old) if path in present else x

    def update(view: View, gradients: Any, state: Any, shown: Any, extra: Any) -> Any:
        def on_lists(f: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(f)
            def call(lists: PyTree, *args: Any, **kwargs: Any) -> Any:
                new = by_path(restack(shaped(jax.tree.leaves(lists)), join))
                whole = lambda path, old: put_back(path, new.get(path, old), old)
                out = f(jax.tree.map_with_path(whole, parameters), *args, **kwargs)
                if not eqx.is_array(out):  # a gradient
                    out = jax.tree.map_with_path(lambda p, x: put_back(p, x, 0 * x), out)
                return as_shown(view, unstack(out, lambda x, _, at: x[at], axis_of, view=view))

            return call

        calls = {name: on_lists(f) for name, f in functions.items()}
        shaped = jax.tree.structure(gradients).unflatten
        args, extra = as_shown(view, ((gradients, state, shown), extra))
        updates, state = optimiser.update(*args, **extra, **calls)
        return shaped(jax.tree.leaves(updates)) if view == "plain lists" else updates, state

    if "grad" in extra:
        extra["grad"] = hidden(extra["grad"])
    updates, state = over_layers(
        update, [hidden(gradients), state, hidden(parameters), extra], axis_of, counts
    )
    return by_path(updates), state


def only_present(x: Any, present: Array | None) -> Any:
    """An argument for `over_layers` of which the other layers are zero, and left out of sums."""
    return Partly(x if present is None else choose(present, x, jnp.zeros_like(x)), present)


def scaled(updates: dict[Path, Array], by: Mapping[Path, Any] | None) -> dict[Path, Array]:
    def scale(x: Array, factor: Any) -> Array:
        if isinstance(factor, (np.ndarray, np.generic)) and (factor == 1).all():
            return x
        return x * jnp.asarray(factor, x.dtype).reshape(
            factor.shape + (1,) * (x.ndim - factor.ndim)
        )

    return {p: scale(x, by[p]) if by and p in by else x for p, x in updates.items()}


def with_leaves(tree: PyTree, parts: Parts, new: Mapping[Path, Array]) -> PyTree:
    """`tree`, shaped like the model of `parts`, with new arrays. What is frozen stays so."""
    leaves, treedef = jax.tree.flatten(tree, is_frozen)

    def put(path: Path, old: Any) -> Any:
        if path not in new:
            return old
        return Frozen(new[path], old.where) if is_frozen(old) else new[path]

    return treedef.unflatten(map(put, parts.marks, leaves))


def is_function(x: Any) -> bool:
    return callable(x) and not any(map(eqx.is_array, jax.tree.leaves(x)))
