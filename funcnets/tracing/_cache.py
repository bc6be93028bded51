"""The program cache: trace every time, compile once.

`jax.jit` finds compiled code by the function's identity, which says nothing about what it computes.
A fresh lambda may repeat old work, and an old one may read a variable that has changed:

    for rate in 0.1, 0.1, 0.2:
        fn.repeat(lambda x: rate * x, x, 9)  # three traces, two compilations

So the caller traces the user's code in every call, and this file finds compiled code by what those
traces contain. It holds that:

- The key decides everything that the function does. It is the programs and the caller's settings.
- Arrays that the user's code closed over are arguments, so new values need no new code.
- A trace does not show custom derivative rules. Under a transform, the trace of the derivative
  joins the key, unless all the rules are our own.
- Inside an outer `jax.jit` nothing is cached, since that compiles it all.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import eval_context
from jax.extend.core import get_opaque_trace_state

from ..tree import is_traced
from ._program import Program

MAX_COMPILED = 256
with eval_context():
    _EAGER = get_opaque_trace_state()


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jax.jit`, rather than run."""
    return is_traced(jax.lax.stop_gradient(np.float32(0)))


def is_transformed() -> bool:
    """Whether any JAX transform is under way. It is quick enough to ask in every step."""
    return get_opaque_trace_state() != _EAGER


def compile_once(
    function: Callable[..., object],
    programs: Sequence[Program],
    settings: Hashable,
    args: object,
    **options: object,
) -> Callable[..., Any]:
    """`function` for calling on `args`, compiled unless an outer `jax.jit` will compile it.

    `programs` and `settings` together must determine what `function` does, and the `options`
    for `jax.jit`, which apply only outside all transforms.
    """
    if is_staging():
        return function
    differentiable = is_traced(*jax.tree.leaves(args))
    identities = tuple(program.identity(differentiable) for program in programs)
    return _jit(
        _Keyed((differentiable, identities, settings), function, {} if differentiable else options)
    )


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    function: Callable[..., Any] = dataclasses.field(compare=False)
    options: dict[str, Any] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=MAX_COMPILED)
def _jit(keyed: _Keyed) -> Callable[..., object]:
    def funcnets_program(*args: object) -> Any:
        return keyed.function(*args)

    return jax.jit(funcnets_program, **keyed.options)


def eagerly() -> contextlib.AbstractContextManager[None]:
    """A context that no transform around it reaches into."""
    return eval_context()
