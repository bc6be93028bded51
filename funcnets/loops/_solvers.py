"""Ways to find `z` with `z = f(z)`, on lists of arrays. None of them is differentiated."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from ._op import Arrays, replace, select
from ._options import check_count

Function = Callable[[Arrays], Arrays]


@dataclasses.dataclass(frozen=True)
class Anderson:
    """A solver for `fn.fixed_point` that extrapolates from the last `memory` steps.

    It stores two copies of the state per remembered step, and takes fewer steps where plain
    iteration is slow.

    >>> fn.fixed_point(lambda z: 0.999 * z + 1, 0.0, solver=fn.Anderson()).steps.item() < 10
    True
    """

    memory: int = 5

    def __post_init__(self) -> None:
        check_count(self.memory, "memory", lowest=1)


class Solution(NamedTuple):
    z: Arrays
    steps: Array
    excess: Array  # the last change as a multiple of the tolerance, so 1 or less is converged


class Solver(NamedTuple):
    method: Any  # None for plain iteration, an Anderson, or an Optimistix solver
    rtol: float | None
    atol: float | None
    max_steps: int

    def solve(self, f: Function, z: Arrays) -> Solution:
        if self.method is None:
            return self._iterate(f, z, None, lambda memory, z, new, _: (memory, new))
        if isinstance(self.method, Anderson):
            return self._iterate(f, z, *_anderson(z, self.method.memory))
        import optimistix

        found = optimistix.fixed_point(
            lambda z, _: f(z), self.method, z, max_steps=self.max_steps, throw=False
        )
        # Judged by our own test, since a minimiser may succeed where there is no fixed point.
        steps = jnp.int32(found.stats["num_steps"])
        return Solution(found.value, steps, self._excess(found.value, f(found.value)))

    def _iterate(self, f: Function, z: Arrays, memory: Any, propose: Any) -> Solution:
        def body(carry: tuple[Solution, Any]) -> tuple[Solution, Any]:
            (z, steps, _), memory = carry
            new = f(z)
            excess = self._excess(z, new)
            memory, guess = propose(memory, z, new, steps)
            z = (
                new
                if guess is new
                else [jnp.where(excess > 1, *p) for p in zip(guess, new, strict=True)]
            )
            return Solution(z, steps + 1, excess), memory

        more = lambda carry: (carry[0].excess > 1) & (carry[0].steps < self.max_steps)  # not if NaN
        return lax.while_loop(
            more, body, (Solution(z, jnp.int32(0), jnp.float32(jnp.inf)), memory)
        )[0]

    def _excess(self, old: Arrays, new: Arrays) -> Array:
        """NaN if a value is not finite."""
        excess = jnp.float32(0)
        for a, b in zip(old, new, strict=True):
            if not eqx.is_inexact_array(b):
                excess = jnp.maximum(excess, jnp.where((a != b).any(), jnp.inf, 0))
                continue
            rtol, atol = default_tolerances(b.dtype)
            rtol = rtol if self.rtol is None else self.rtol
            atol = atol if self.atol is None else self.atol
            change, size = largest(_widen(b) - _widen(a)), largest(b)
            ratio = jnp.where(change == 0, 0, change / (atol + rtol * size))
            ratio = jnp.where(jnp.isfinite(change + size), ratio, jnp.nan)
            excess = jnp.maximum(excess, ratio.astype(jnp.float32))
        return excess


def default_tolerances(dtype: Any) -> tuple[float, float]:
    """A relative tolerance just above the dtype's rounding noise, and an absolute one below it."""
    info = jnp.finfo(dtype)
    rtol = {16: 1.5 * float(info.eps), 32: 5e-6, 64: 1e-12}.get(info.bits, float(info.eps))
    return rtol, rtol / 1000


def largest(x: Array) -> Array:
    """The largest magnitude, with NaN as infinity: XLA's `max` on CPU may lose a NaN."""
    x = jnp.abs(_widen(x))
    return jnp.where(jnp.isnan(x), jnp.inf, x).max(initial=0)


def _widen(x: Array) -> Array:
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def _anderson(z: Arrays, size: int) -> tuple[Any, Callable[..., Any]]:
    """The empty memory, and a function that updates it and proposes the next point."""
    floats = list(map(eqx.is_inexact_array, z))
    ravel = lambda z: ravel_pytree(list(map(_widen, select(z, floats))))
    flat, unravel = ravel(z)

    def propose(memory: Any, z: Arrays, new: Arrays, step: Array) -> tuple[Any, Arrays]:
        last_value, last_error, values, errors = memory
        value = ravel(new)[0]
        error = value - ravel(z)[0]
        # Rows have unit length, which keeps the small system well scaled as the errors shrink.
        length = jnp.linalg.norm(error - last_error)
        scale = jnp.where((step > 0) & (length > 0), 1 / length, 0).astype(flat.dtype)
        values = values.at[step % size].set(scale * (value - last_value))
        errors = errors.at[step % size].set(scale * (error - last_error))
        dot = lambda a, b: jnp.dot(a, b, precision="highest")
        ridge = 10 * float(jnp.finfo(flat.dtype).eps) * jnp.eye(size, dtype=flat.dtype)
        weights = jnp.linalg.solve(dot(errors.conj(), errors.T) + ridge, dot(errors.conj(), error))
        guess = unravel(value - dot(weights, values))
        guess = [g.astype(x.dtype) for g, x in zip(guess, select(new, floats), strict=True)]
        return (value, error, values, errors), replace(new, floats, guess)

    rows = jnp.zeros((size, flat.size), flat.dtype)
    return (jnp.zeros_like(flat), jnp.zeros_like(flat), rows, rows), propose
