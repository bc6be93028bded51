"""One optimiser step, on pytrees."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..loops import key_argument
from ..tree import Frozen, Statistics, first_difference, is_statistics, outline, show_path


@dataclasses.dataclass(frozen=True)
class Loss:
    """What a loss function returns to report metrics beside the value to minimise.

    `model` is the model as its forward pass returned it. The trainer takes its running statistics,
    and nothing else.

    >>> def loss(model, x):
    ...     return fn.Loss(jnp.mean(model(x) ** 2), metrics={"largest": jnp.max(model(x))})
    """

    value: Float[ArrayLike, ""]
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    model: PyTree = None


class State(NamedTuple):
    model: PyTree
    opt_state: optax.OptState
    steps: Int[Array, ""]
    key: PRNGKeyArray | None


def partition(model: PyTree) -> tuple[PyTree, PyTree]:
    """The leaves to train, and the rest."""
    is_frozen = lambda x: isinstance(x, (Frozen, Statistics))
    return eqx.partition(model, jax.tree.map(eqx.is_inexact_array, model, is_leaf=is_frozen))


def update(
    optimiser: optax.GradientTransformation, loss: Callable[..., Any], state: State, batch: Any
) -> tuple[State, dict[str, Any]]:
    parameters, rest = partition(state.model)
    key = None if state.key is None else jax.random.fold_in(state.key, state.steps)
    keyword = key_argument(loss, key, 1 + len(batch))
    if key is not None and not keyword:
        raise TypeError(
            "The Trainer has a key, but its loss has no `key` parameter for it. Write "
            "`def loss(model, *batch, key)`, or leave the key out."
        )

    def objective(parameters: PyTree) -> tuple[Any, Any]:
        value, metrics, model = _read_loss(loss(eqx.combine(parameters, rest), *batch, **keyword))
        return value, (metrics, _new_statistics(state.model, model))

    (value, (metrics, statistics)), gradients = jax.value_and_grad(objective, has_aux=True)(
        parameters
    )
    # JAX's gradient of a complex parameter is the conjugate of the direction of steepest ascent.
    gradients = jax.tree.map(jnp.conj, gradients)
    # Line searches and plateau schedules ask for these. Other optimisers ignore them.
    extra = {"value": value, "grad": gradients, "value_fn": lambda p: objective(p)[0]}
    optimiser = optax.with_extra_args_support(optimiser)
    updates, opt_state = optimiser.update(gradients, state.opt_state, parameters, **extra)
    model = eqx.combine(optax.apply_updates(parameters, updates), rest)
    new = iter(statistics)
    model = jax.tree.map(
        lambda x: next(new) if is_statistics(x) else x, model, is_leaf=is_statistics
    )
    return State(model, opt_state, state.steps + 1, state.key), {"loss": value, **metrics}


def _new_statistics(old: PyTree, new: PyTree) -> list[Statistics]:
    """The statistics to keep: the returned model's, or without one the old ones."""

    def find(model: PyTree) -> dict[Any, Statistics]:
        nodes = jax.tree.leaves_with_path(model, is_statistics)
        return {jax.tree_util.keystr(path): x for path, x in nodes if is_statistics(x)}

    before = find(old)
    if new is None:
        return list(before.values())
    if found := first_difference(outline(before), outline(after := find(new))):
        raise ValueError(
            f"`fn.Loss(model=)` must be the whole model, but its statistics differ at "
            f"{show_path('statistics', found.path)}: the trainer's model has {found.left}, and "
            f"the returned one has {found.right}."
        )
    return list(after.values())


def _read_loss(out: Any) -> tuple[Any, dict[str, Any], PyTree]:
    out = out if isinstance(out, Loss) else Loss(out)
    value, metrics = out.value, dict(out.metrics)
    if not eqx.is_array_like(value) or jnp.ndim(value):
        raise TypeError(
            f"The loss must be a scalar, but is {outline(value)!r}. Reduce it with `.mean()`, and "
            "report anything else with `fn.Loss(value, metrics={...})`."
        )
    if "loss" in metrics:
        raise ValueError("The metric 'loss' is the loss's own value. Give yours another name.")
    return value, metrics, out.model
