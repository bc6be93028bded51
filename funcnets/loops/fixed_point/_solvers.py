"""Ways to find `z` with `z = f(z)`, on lists of arrays. None of them is differentiated."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, DTypeLike, PyTree

from ...engine import check_count
from ...tracing import Arrays, replace, select

Function = Callable[[Arrays], Arrays]
_WINDOW = 8  # steps, at least, over which to tell rounding from progress
_MARGIN = 4  # on that rounding's epsilon, since the errors of many terms add up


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


class _Iterate(NamedTuple):
    z: Arrays
    steps: Array
    excess: Arrays
    peaks: Arrays  # per leaf, the largest change so far
    memory: Any  # the solver's own


class _Window(NamedTuple):
    end: _Iterate
    worst: Array  # excess, among its steps


class Noise(NamedTuple):
    """The epsilon of the rounding inside `f` on each platform, if that is above its state's."""

    cpu: float | None = None
    gpu: float | None = None
    tpu: float | None = None


class Solver(NamedTuple):
    method: Any  # None for plain iteration, an Anderson, or an Optimistix solver
    rtol: float | None
    atol: float | None
    max_steps: int
    noise: Noise = Noise()

    def solve(self, f: Function, start: Arrays) -> Solution:
        if self.method is None:
            z, steps, excess, peaks, _ = self._iterate(f, start, None, None)
        elif isinstance(self.method, Anderson):
            memory, propose = _anderson(start, self.method.memory)
            z, steps, excess, peaks, _ = self._iterate(f, start, memory, propose)
        else:
            import optimistix

            if isinstance(self.method, optimistix.Bisection):
                raise TypeError(
                    "`optimistix.Bisection` needs bounds, which `fn.fixed_point` does not take. "
                    "Use another solver, or call `optimistix.root_find` yourself."
                )
            found = optimistix.fixed_point(
                lambda z, _: f(z), self.method, start, max_steps=self.max_steps, throw=False
            )
            # Judged by our own test, since a minimiser may succeed where there is no fixed point.
            z, steps = found.value, jnp.int32(found.stats["num_steps"])
            excess, peaks = self._measure(z, f(z))[0], self._measure(start, f(start))[1]
        excess = jnp.stack(excess)
        ran_away = jnp.stack(list(map(self._ran_away, start, z, peaks)))
        return Solution(z, steps, jnp.where((excess <= 1).all() & ran_away, jnp.nan, excess))

    def _iterate(self, f: Function, z: Arrays, memory: Any, propose: Any) -> _Iterate:
        def step(now: _Iterate) -> _Iterate:
            new, memory = f(now.z), now.memory
            excess, changes = self._measure(now.z, new)
            if propose is not None:
                memory, guess = propose(memory, now.z, new, now.steps)
                unsettled = _worst(excess) > 1
                new = [jnp.where(unsettled, *pair) for pair in zip(guess, new, strict=True)]
            return _Iterate(new, now.steps + 1, excess, _larger(now.peaks, changes), memory)

        excess, peaks = [jnp.float32(jnp.inf)] * len(z), [jnp.zeros((), float)] * len(z)
        start = _Iterate(z, jnp.int32(0), excess, peaks, memory)
        plain = lambda: lax.while_loop(self._goes_on, step, start)

        def in_windows() -> _Iterate:
            cpu, gpu, tpu = (functools.partial(jnp.float32, x or 0) for x in self.noise)
            noise = lax.platform_dependent(cpu=cpu, tpu=tpu, default=gpu)
            window = functools.partial(self._window, step, noise)
            first = _Window(start, jnp.float32(jnp.inf))
            return lax.while_loop(lambda x: self._goes_on(x.end), window, first).end

        if self.noise.cpu or not any(self.noise):
            return in_windows() if self.noise.cpu else plain()
        return lax.platform_dependent(cpu=plain, default=in_windows)

    def _goes_on(self, now: _Iterate) -> Array:
        return (_worst(now.excess) > 1) & (now.steps < self.max_steps)  # not if NaN

    def _window(
        self, step: Callable[[_Iterate], _Iterate], noise: Array, before: _Window
    ) -> _Window:
        """Some steps, and their worst excess. It counts as converged if they were only rounding.

        Rounding keeps an iteration jittering about its fixed point. Its changes are then small,
        they shrink no further, and they lead nowhere. Slow progress, and slow growth, fail one of
        the last two. Windows grow with the steps, so that they see slower progress.
        """
        start, worst_before = before
        end = start.steps + _WINDOW + start.steps // 4

        def body(carry: tuple[_Iterate, Arrays]) -> tuple[_Iterate, Arrays]:
            now, largest_excess = carry
            return (now := step(now)), _larger(largest_excess, now.excess)

        def more(carry: tuple[_Iterate, Arrays]) -> Array:
            now, _ = carry
            return self._goes_on(now) & (now.steps < end)

        blank = lambda xs: list(map(jnp.zeros_like, xs))
        now, excess = lax.while_loop(
            more, body, (start._replace(peaks=blank(start.peaks)), blank(start.excess))
        )
        is_noise = (now.steps == end) & (_worst(excess) >= 0.98 * worst_before)
        ways = self._measure(start.z, now.z)[1]
        for x, own, change, way in zip(now.z, excess, now.peaks, ways, strict=True):
            rtol = self._tolerances(x)[0] if eqx.is_inexact_array(x) else math.inf
            is_noise &= (own <= 1) | ((own <= _MARGIN * noise / rtol) & (way <= 3 * change))
        settled = [jnp.where(is_noise, jnp.minimum(x, 1), x) for x in now.excess]
        now = now._replace(excess=settled, peaks=_larger(start.peaks, now.peaks))
        return _Window(now, _worst(excess))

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


def _worst(excess: Arrays) -> Array:
    return functools.reduce(jnp.maximum, excess)


def _larger(a: Arrays, b: Arrays) -> Arrays:
    return list(map(jnp.maximum, a, b))


def default_tolerances(dtype: DTypeLike) -> tuple[float, float]:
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


def _anderson(z: Arrays, size: int) -> tuple[PyTree, Callable[..., tuple[PyTree, Arrays]]]:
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
