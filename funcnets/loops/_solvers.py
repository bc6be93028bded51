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
_PATIENCE = 8  # steps without a smaller change, at least, before an iteration has stalled
_NOISE_MARGIN = 4  # the errors of many rounded terms add up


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


class _Progress(NamedTuple):
    """An iteration's state, beside the iterate and the solver's memory."""

    steps: Array
    excess: Arrays
    peaks: Arrays  # per leaf, the largest change so far
    best: tuple[Array, Array] | None  # under `noise`, the least excess so far, and its step


class Solver(NamedTuple):
    """`noise` is the relative rounding error inside `f`, if that is coarser than its state.

    An iteration may then never settle. It has converged once it has stopped improving, if its
    changes are no larger than that error explains.
    """

    method: Any  # None for plain iteration, an Anderson, or an Optimistix solver
    rtol: float | None
    atol: float | None
    max_steps: int
    noise: float | None = None

    def solve(self, f: Function, start: Arrays) -> Solution:
        if self.method is None:
            z, progress, noisy = self._iterate(f, start, None, None)
        elif isinstance(self.method, Anderson):
            z, progress, noisy = self._iterate(f, start, *_anderson(start, self.method.memory))
        else:
            z, progress, noisy = self._by_optimistix(f, start)
        excess = jnp.stack(progress.excess)
        ran_away = jnp.stack(
            [self._ran_away(*x, noisy) for x in zip(start, z, progress.peaks, strict=True)]
        )
        return Solution(
            z, progress.steps, jnp.where((excess <= 1).all() & ran_away, jnp.nan, excess)
        )

    def _by_optimistix(self, f: Function, start: Arrays) -> tuple[Arrays, _Progress, Any]:
        import optimistix

        found = optimistix.fixed_point(
            lambda z, _: f(z), self.method, start, max_steps=self.max_steps, throw=False
        )
        # Judged by our own test, since a minimiser may succeed where there is no fixed point.
        z, steps = found.value, jnp.int32(found.stats["num_steps"])
        noisy = self.noise is not None and _worst(self._measure(z, f(z))[0]) > 1
        excess, peaks = self._measure(z, f(z), noisy)[0], self._measure(start, f(start))[1]
        return z, _Progress(steps, excess, peaks, None), noisy

    def _iterate(
        self, f: Function, z: Arrays, memory: Any, propose: Any
    ) -> tuple[Arrays, _Progress, Any]:
        """Also returns whether it was judged by the noise."""

        def has_stalled(steps: Array, best: tuple[Array, Array] | None) -> Any:
            # A slow iteration may go long between records, so patience grows with the steps.
            return best is not None and steps - best[1] >= _PATIENCE + best[1] // 4

        def body(carry: tuple[Arrays, _Progress, Any]) -> tuple[Arrays, _Progress, Any]:
            z, (steps, _, peaks, best), memory = carry
            new = f(z)
            excess, changes = self._measure(z, new)
            if best is not None:
                improves = (worst := _worst(excess)) < best[0]
                best = jnp.where(improves, worst, best[0]), jnp.where(improves, steps + 1, best[1])
                excess = self._measure(z, new, has_stalled(steps + 1, best))[0]
            if propose is not None:
                memory, guess = propose(memory, z, new, steps)
                new = [
                    jnp.where(_worst(excess) > 1, *pair) for pair in zip(guess, new, strict=True)
                ]
            peaks = list(map(jnp.maximum, peaks, changes))
            return new, _Progress(steps + 1, excess, peaks, best), memory

        def more(carry: tuple[Arrays, _Progress, Any]) -> Array:
            return (_worst(carry[1].excess) > 1) & (carry[1].steps < self.max_steps)  # not if NaN

        far, zero = jnp.float32(jnp.inf), jnp.int32(0)
        best = None if self.noise is None else (far, zero)
        start = _Progress(zero, [far] * len(z), [jnp.zeros((), float)] * len(z), best)
        z, progress, _ = lax.while_loop(more, body, (z, start, memory))
        return z, progress, has_stalled(progress.steps, progress.best)

    def _measure(self, old: Arrays, new: Arrays, noisy: Any = False) -> tuple[Arrays, Arrays]:
        """Each leaf's change as a multiple of its tolerance (NaN if not finite), and the change."""
        excesses, changes = [], []
        for a, b in zip(old, new, strict=True):
            if eqx.is_inexact_array(b):
                rtol, atol = self._tolerances(b, noisy)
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

    def _ran_away(self, start: Array, end: Array, peak: Array, noisy: Any) -> Array:
        """Whether a leaf grew so large that even its biggest step passes as rounding noise."""
        if not eqx.is_inexact_array(end):
            return jnp.array(False)
        size = largest(end)
        return (size > 2 * largest(start)) & (2 * self._tolerances(end, noisy)[0] * size > peak)

    def _tolerances(self, x: Array, noisy: Any) -> tuple[Any, float]:
        rtol, atol = default_tolerances(x.dtype)
        if self.noise is not None:
            rtol = jnp.where(noisy, max(rtol, _NOISE_MARGIN * self.noise), rtol)
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


def _worst(excess: Arrays) -> Array:
    return functools.reduce(jnp.maximum, excess)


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
