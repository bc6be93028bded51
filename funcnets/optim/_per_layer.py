"""`per_layer`: the Trainer's way with an optimiser, for hand-written steps."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from ..tree import KeyPath, by_path, choose, outline
from ._freeze import factors
from ._trainable import Trainable
from ._update import Arguments, Update, first_state, is_function

Rates = Callable[[Any], Iterable[tuple[Any, float]]]


class PerLayerOptimiser(optax.GradientTransformationExtraArgs):
    """What `per_layer` returns. A Trainer takes it apart, since it does the same work itself."""

    inner: optax.GradientTransformation
    rates: Rates | None


def per_layer(
    optimiser: optax.GradientTransformation, *, rates: Rates | None = None
) -> optax.GradientTransformationExtraArgs:
    """`optimiser` as it acts on the model with lists for its stacks and dicts for its banks.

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

    def init(params: PyTree) -> optax.OptState:
        parts = Trainable.of(params)
        return first_state(optimiser, parts.parameters, parts.unfrozen())[0]

    def update(gradients: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> Any:
        own, parts = Trainable.of(gradients), Trainable.of(gradients if params is None else params)
        unfrozen = parts.unfrozen()

        def on_parameters(f: Callable[..., object]) -> Callable[..., object]:
            @functools.wraps(f)
            def call(parameters: PyTree, *args: object, **kwargs: object) -> object:
                out = f(parts.with_leaves(params, by_path(parameters)), *args, **kwargs)
                return Trainable.of(out).parameters if not eqx.is_array(out) else out

            return call

        extra = {name: on_parameters(x) if is_function(x) else x for name, x in extra.items()}
        if "grad" in extra:
            extra["grad"] = Trainable.of(extra["grad"]).parameters
        parameters = None if params is None else parts.parameters
        arguments = Arguments(own.parameters, state, parameters, extra)
        updates, state, _ = Update(optimiser, arguments, unfrozen)(arguments, unfrozen, {})
        updates = scaled(updates, rates and rate_factors(parts.plain, rates))
        # Adding -0.0 changes no bit, not even of -0.0.
        rest = lambda x: jnp.full_like(x, -0.0) if eqx.is_inexact_array(x) else x
        for path in unfrozen.keys() & updates.keys():
            updates[path] = choose(unfrozen[path], updates[path], rest(updates[path]))
        return own.with_leaves(jax.tree.map(rest, gradients), updates), state

    compiled = eqx.filter_jit(update)

    def quick(gradients: PyTree, state: PyTree, params: PyTree = None, **extra: object) -> Any:
        # A function among the extra arguments is new in each call, and so would compile each time.
        run = update if any(map(is_function, extra.values())) else compiled
        return run(gradients, state, params, **extra)

    wrapped = PerLayerOptimiser(init, quick)  # pyright: ignore[reportArgumentType]
    wrapped.inner, wrapped.rates = optimiser, rates
    return wrapped


def rate_factors(model: PyTree, rates: Rates) -> dict[KeyPath, np.ndarray]:
    def checked(model: PyTree) -> Iterator[tuple[Any, float]]:
        for pair in rates(model):
            is_pair = isinstance(pair, (tuple, list)) and len(pair) == 2
            if not (is_pair and eqx.is_array_like(pair[1]) and not jnp.ndim(pair[1])):
                raise TypeError(
                    "`rates` must return pairs of a part and a number, as "
                    f"`lambda m: [(m.head, 10)]` does, but among them is {outline(pair)!r:.200}."
                )
            yield pair

    return factors(model, checked)


def scaled(
    updates: dict[KeyPath, Array], by: Mapping[KeyPath, object] | None
) -> dict[KeyPath, Array]:
    def scale(x: Array, factor: Any) -> Array:
        if isinstance(factor, (np.ndarray, np.generic)) and (factor == 1).all():
            return x
        return x * jnp.asarray(factor, x.dtype).reshape(
            factor.shape + (1,) * (x.ndim - factor.ndim)
        )

    return {p: scale(x, by[p]) if by and p in by else x for p, x in updates.items()}
