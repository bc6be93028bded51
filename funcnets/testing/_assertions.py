import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..tracing import tolerance
from .unrolled import unstacked


def assert_close(
    actual: PyTree,
    expected: PyTree,
    rtol: float | None = None,
    *,
    length: int = 25,
    scale: float = 1.0,
    name: str = "",
) -> None:
    """Equal leaves, shapes and dtypes, with stacks as lists and banks as dicts.

    It names the first leaf that differs. Floats may differ by `rtol`, by default `tolerance(dtype,
    length)`, times the largest value of the leaf, or times `scale` if that is more. NaN equals
    nothing. Static fields, and the types of containers, are not compared.

    >>> fn.testing.assert_close(fn.Stack.of([jnp.ones(2)]), [jnp.ones(2) + 1e-7])
    """
    pairs = [jax.tree.leaves_with_path(unstacked(x)) for x in (actual, expected)]
    paths = [[name + jax.tree_util.keystr(path) for path, _ in side] for side in pairs]
    for has, should in itertools.zip_longest(*paths):
        if has != should:
            show = lambda path: "nothing" if path is None else f"`{path}`" if path else "a leaf"
            raise AssertionError(f"The trees differ: {show(has)} stands for {show(should)}.")
    for where, (_, a), (_, e) in zip(paths[0], *pairs, strict=True):
        if problem := _difference(a, e, rtol, length, scale):
            raise AssertionError(f"{where or 'The value'} {problem}.")


def _difference(a: object, e: object, rtol: float | None, length: int, scale: float) -> str | None:
    if not eqx.is_array_like(e):
        return None if a == e or (callable(a) and callable(e)) else f"is {a!r}, not {e!r}"
    a, e = jnp.asarray(a), jnp.asarray(e)
    if (a.shape, a.dtype) != (e.shape, e.dtype):
        return f"is {a.dtype} of shape {a.shape}, not {e.dtype} of shape {e.shape}"
    if not eqx.is_inexact_array(e):
        return None if (a == e).all() else f"is {a}, not {e}"
    relative = tolerance(e.dtype, length) if rtol is None else rtol
    a, e = np.asarray(a), np.asarray(e)
    wide, goal = a.astype(np.complex128), e.astype(np.complex128)
    masked = (wide == goal) & (np.abs(goal) >= 1e8)  # such logits would hide all the others
    bound = relative * np.abs(goal[np.isfinite(goal) & ~masked]).max(initial=scale)
    with np.errstate(invalid="ignore"):
        wrong = np.argwhere(~((wide == goal) | (np.abs(wide - goal) <= bound)))
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    if np.isnan(wide[at]) and np.isnan(goal[at]):
        return f"is NaN at {at}, on both sides"
    return f"is {a[at]} at {at}, not {e[at]} within {bound:.2g} ({len(wrong)} of {e.size} differ)"


@contextlib.contextmanager
def compilations(at_most: int | None = None) -> Iterator[list[float]]:
    """Yields a list that gains the seconds of each compilation. It fails if they pass `at_most`.

    >>> double, x = jax.jit(lambda x: 2 * x), jnp.ones(3)
    >>> with fn.testing.compilations(at_most=1):
    ...     y = double(double(x))
    """
    events: list[float] = []
    names: list[str] = []

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(duration_secs)
            names.append(details.get("fun_name", "?"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    if at_most is not None and len(events) > at_most:
        raise AssertionError(
            f"Expected at most {at_most} compilations, but these compiled: {names}."
        )
