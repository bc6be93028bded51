"""Ways to find `z` with `z = f(z)`, on lists of arrays. None of them is differentiated."""

import dataclasses
import functools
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
    excess: Array  # per leaf, the last change over the tolerance: 1 or less is converged


class Solver(NamedTuple):
    method: Any  # None for plain iteration, an Anderson, or an Optimistix solver
    rtol: float | None
    atol: float | None
    max_steps: int

    def solve(self, f: Function, start: Arrays) -> Solution:
        if self.method is None:
            z, steps, excess, peaks = self._iterate(f, start, None, None)
        elif isinstance(self.method, Anderson):
            z, steps, excess, peaks = self._iterate(f, start, *_anderson(start, self.method.memory))
        else:
            import optimistix

            found = optimistix.fixed_point(
                lambda z, _: f(z), self.method, start, max_steps=self.max_steps, throw=False
            )
            # Judged by our own test, since a minimiser may succeed where there is no fixed point.
            z, steps = found.value, jnp.int32(found.stats["num_steps"])
            excess, peaks = self._measure(z, f(z))[0], self._measure(start, f(start))[1]
        excess = jnp.stack(excess)
        ran_away = jnp.stack(list(map(self._ran_away, start, z, peaks)))
        return Solution(z, steps, jnp.where((excess <= 1).all() & ran_away, jnp.nan, excess))

    def _iterate(self, f: Function, z: Arrays, memory: Any, propose: Any) -> Any:
        """Returns the state, the steps taken, and per leaf the excess and the largest change."""
        unsettled = lambda excess: functools.reduce(jnp.maximum, excess) > 1  # not if NaN

        def body(carry: Any) -> Any:
            z, steps, _, peaks, memory = carry
            new = f(z)
            excess, changes = self._measure(z, new)
            if propose is not None:
                memory, guess = propose(memory, z, new, steps)
                new = [jnp.where(unsettled(excess), *pair) for pair in zip(guess, new, strict=True)]
            return new, steps + 1, excess, list(map(jnp.maximum, peaks, changes)), memory

        more = lambda carry: unsettled(carry[2]) & (carry[1] < self.max_steps)
        excess, peaks = [jnp.float32(jnp.inf)] * len(z), [jnp.zeros((), float)] * len(z)
        return lax.while_loop(more, body, (z, jnp.int32(0), excess, peaks, memory))[:4]

    def _measure(self, old: Arrays, new: Arrays) -> tuple[Arrays, Arrays]:
        """Each leaf's change as a multiple of its tolerance (NaN if not finite), and the change."""
        excesses, changes = [], []
        for a, b in zip(old, new, strict=True):
            if eqx.is_inexact_array(b):
                rtol, atol = self._tolerances(b)
                # Elements at rest, such as a mask of -1e9, loosen the tolerance only a little.
                sizes = jnp.abs(_widen(b))
                size = jnp.minimum(sizes.max(initial=0), 16 * sizes.max(initial=0, where=a != b))
                change, tolerance = largest(_widen(b) - _widen(a)), atol + rtol * size
            else:
                change, tolerance = (a != b).any().astype(float), 0.0
            excess = jnp.where(change == 0, 0, change / tolerance)
            excesses.append(jnp.where(jnp.isfinite(change), excess, jnp.nan).astype(jnp.float32))
            changes.append(change.astype(float))
        return excesses, changes

    def _ran_away(self, start: Array, end: Array, peak: Array) -> Array:
        """Whether a leaf grew so large that even its biggest step passes as rounding noise."""
        if not eqx.is_inexact_array(end):
            return jnp.array(False)
        size = largest(end)
        return (size > 2 * largest(start)) & (2 * self._tolerances(end)[0] * size > peak)

    def _tolerances(self, x: Array) -> tuple[float, float]:
        rtol, atol = default_tolerances(x.dtype)
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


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
