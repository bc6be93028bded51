"""Whether `fit` takes a step. It works in place, so that must be known before anything is written.

The loss and the running statistics must be finite. The rest depends on the guard:

    small     the new parameters are finite. For a small step, that costs next to nothing.
    gradient  the gradient and the optimiser's rates are. This spares a large step two passes over
              its state. Optax's own optimisers then give finite results, if they have an epsilon.
    result    as `small`, for a large step with any other optimiser, or that is retried.
"""

import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, PyTree

from ...optim import keeps_finite
from ...tracing import Arrays, Trace, scalars_in

Guard = Literal["small", "result", "gradient"]
Flag = Bool[Array, ""]
_MOST_IN_SMALL = 2**18  # numbers that a step changes


class Verdict(NamedTuple):
    taken: Flag
    guard: Guard


def guard_for(
    optimiser: optax.GradientTransformation, state: optax.OptState, changed: Arrays, is_retry: bool
) -> Guard:
    if sum(x.size for x in changed) <= _MOST_IN_SMALL:
        return "small"
    overflows_easily = any(x.dtype == jnp.float16 for x in changed)
    return (
        "result"
        if is_retry or overflows_easily or not keeps_finite(optimiser, state)
        else "gradient"
    )


def stay_finite(old: Arrays, new: Arrays) -> Flag:
    """An array may hold infinities from the start, as a mask does."""
    pairs = ((before, x) for before, x in zip(old, new, strict=True) if eqx.is_inexact_array(x))
    return _all(jnp.isfinite(x) | ~jnp.isfinite(before) for before, x in pairs)


def can_be_squared(gradients: Iterable[Array]) -> Flag:
    """As most optimisers do. A sum is also the quickest pass over them."""
    widened = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in gradients)
    return jnp.isfinite(sum((jnp.square(abs(x)).sum() for x in widened), jnp.zeros(())))


def has_finite_rates(update: Trace[None]) -> Flag:
    """A schedule may divide by zero, or run past its end."""
    return _all(map(jnp.isfinite, scalars_in(update.program)(*update.consts)))


def has_no_nan(tree: PyTree) -> Flag:
    return _all(~jnp.isnan(x) for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x))


def _all(flags: Iterable[Array]) -> Flag:
    return functools.reduce(jnp.logical_and, map(jnp.all, flags), jnp.array(True))
