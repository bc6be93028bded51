"""How a loop reports a failure that shows only when it runs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..tracing import Arrays, batch_max, detach
from ..tree import choose, is_symbolic, is_traced, outline


@dataclasses.dataclass(frozen=True)
class Report:
    """Words an error from run-time figures, as `describe(*context, *figures)`."""

    describe: Callable[..., str]
    context: tuple[Any, ...] = ()

    def __call__(self, failed: object, *figures: object) -> Any:
        """Raises for the first example that failed."""
        failed = np.asarray(failed)
        for example in np.argwhere(failed):
            own = (np.asarray(x)[tuple(example)] for x in figures)
            raise RuntimeError(self.describe(*self.context, *own))
        return failed


def raise_if(arrays: Arrays, failed: Array, report: Report, *figures: Array) -> Arrays:
    """Raises if `failed`: now, or when the returned arrays or their gradients are computed."""
    if is_traced(failed, *figures):
        return _raise_later(arrays, failed, report, figures)
    report(failed, *figures)
    return arrays


@functools.partial(jax.jit, static_argnums=2)
def _raise_later(arrays: Arrays, failed: Array, report: Report, figures: Any) -> Arrays:
    call = lambda *args: jax.pure_callback(report, failed, *args, vmap_method="broadcast_all")
    failed = jax.lax.cond(
        batch_max(failed), call, lambda failed, *_: failed, failed, *map(detach, figures)
    )
    return [choose(failed, jnp.zeros_like(x), x) for x in arrays]


def as_steps(n: Any, name: str, most: int) -> Any:
    """Checks a number of steps as far as it is known."""
    if is_symbolic(n) or (is_symbolic(most) and isinstance(n, int)):
        n = jnp.array(n)
    if (
        not (isinstance(n, int) or eqx.is_array(n))
        or jnp.ndim(n)
        or not jnp.issubdtype(jnp.result_type(n), jnp.integer)
    ):
        raise TypeError(
            f"`{name}` must be one integer, but is {outline(n)!r}. For a mask, pass `mask.sum()`. "
            "For one count per example, put the loop under `jax.vmap`."
        )
    if is_traced(n) or is_symbolic(most):
        return jnp.clip(jnp.asarray(n, int), -1, most + 1).astype(jnp.int32)
    if not 0 <= (n := int(n)) <= most:
        raise ValueError(_outside(name, most, n))
    return np.int32(n)


def spoil_outside(tree: PyTree, n: Any, name: str, most: int) -> Any:
    """NaN in values and gradients if a traced `n` is out of range. Integers make it raise."""
    arrays, treedef = jax.tree.flatten(tree)
    if not is_traced(n):
        return tree
    outside = (n < 0) | (n > most)
    if all(map(eqx.is_inexact_array, arrays)):
        return treedef.unflatten([nan_if(outside, x) for x in arrays])
    return treedef.unflatten(
        raise_if(arrays, outside, Report(_outside, (name, most, "outside that")))
    )


def _outside(name: str, most: int, n: object) -> str:
    limit = "the length of `xs`" if name == "valid" else "`max_steps`"
    return f"`{name}` must be from 0 to {limit}, which is {most}, but is {n}."


def nan_if(failed: Array, x: Array) -> Array:
    return x * jnp.where(failed, jnp.nan, 1).astype(x.dtype)
