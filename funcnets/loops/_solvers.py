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
    excess: Array  # per leaf, the last change over the tolerance: 1 or less is converged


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
        steps, first = jnp.int32(found.stats["num_steps"]), self._measure(z, f(z))
        last = self._measure(found.value, f(found.value))
        return Solution(found.value, steps, _judge(last, first.change, first.noise))

    def _iterate(self, f: Function, z: Arrays, memory: Any, propose: Any) -> Solution:
        def body(carry: Any) -> Any:
            (z, steps, _), memory, peak, first_noise = carry
            new = f(z)
            now = self._measure(z, new)
            peak, first_noise = (
                jnp.maximum(peak, now.change),
                jnp.where(steps == 0, now.noise, first_noise),
            )
            excess = _judge(now, peak, first_noise)
            memory, guess = propose(memory, z, new, steps)
            if guess is not new:
                new = [jnp.where(excess.max() > 1, *pair) for pair in zip(guess, new, strict=True)]
            return Solution(new, steps + 1, excess), memory, peak, first_noise

        def more(carry: Any) -> Array:
            _, steps, excess = carry[0]
            return (excess > 1).any() & ~jnp.isnan(excess).any() & (steps < self.max_steps)

        zeros = jnp.zeros(len(z), jnp.result_type(float))
        start = Solution(z, jnp.int32(0), jnp.full(len(z), jnp.inf, jnp.float32))
        return lax.while_loop(more, body, (start, memory, zeros, zeros))[0]

    def _measure(self, old: Arrays, new: Arrays) -> "_Measures":
        rows = []
        for a, b in zip(old, new, strict=True):
            if not eqx.is_inexact_array(b):
                rows.append(((a != b).any().astype(float), 0.0, 0.0))
                continue
            rtol, atol = default_tolerances(b.dtype)
            rtol = rtol if self.rtol is None else self.rtol
            atol = atol if self.atol is None else self.atol
            # Elements at rest, such as a mask of -1e9, loosen the tolerance only a little.
            size, moving = largest(b), largest(jnp.where(a == b, 0, b))
            rows.append(
                (
                    largest(_widen(b) - _widen(a)),
                    atol + rtol * jnp.minimum(size, 16 * moving),
                    rtol * size,
                )
            )
        columns = zip(*rows, strict=True)
        return _Measures(*(jnp.stack([jnp.asarray(x, float) for x in c]) for c in columns))


class _Measures(NamedTuple):
    """Per leaf: the largest change in a step, the change allowed, and `rtol` times the size."""

    change: Array
    tolerance: Array
    noise: Array


def _judge(now: _Measures, peak: Array, first_noise: Array) -> Array:
    """Each leaf's change as a multiple of its tolerance, or NaN if the solve has diverged."""
    excess = jnp.where(now.change == 0, 0, now.change / now.tolerance)
    # A state that runs away gets so large that even its biggest step passes as rounding noise.
    ran_away = (excess <= 1).all() & (now.noise > 2 * first_noise) & (2 * now.noise > peak)
    return jnp.where(jnp.isfinite(now.change) & ~ran_away, excess, jnp.nan).astype(jnp.float32)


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
