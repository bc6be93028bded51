"""Steps that may be padding: `valid=` on `scan` and `fold`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import Array

from ..tree import choose
from ._op import Arrays, Axes, Batch, Op, borrow, jvp_of
from ._program import trace


def when(real: Array, step: Callable[..., Arrays], args: Arrays, otherwise: Arrays) -> Arrays:
    """`step(*args) if real else otherwise`.

    Under `vmap`, `lax.cond` would give each example its own copy of the weights. Here the step
    runs once on the batch, in which the padded examples borrow a real one's inputs.
    """
    program, consts, _ = trace(lambda *args: (step(*args), None), *args)
    n = len(consts) + len(args)

    def run(real: Array, *flat: Array) -> Arrays:
        return lax.cond(real, lambda: program(*flat[:n]), lambda: list(flat[n:]))

    def rule(batch: Batch, flat: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        real, args, mapped = flat[0], flat[1 : n + 1], batch.map(program, axes[1 : n + 1])
        otherwise = list(map(batch.broadcast, flat[n + 1 :], axes[n + 1 :]))
        if axes[0] is None:
            return when(real, mapped, args, otherwise), (0,) * len(otherwise)

        def borrowing(real: Array, *args: Any) -> Arrays:
            pairs = zip(args, axes[1:], strict=False)
            return mapped(*(x if axis is None else borrow(real, x) for x, axis in pairs))

        outs = when(real.any(), borrowing, [real, *args], otherwise)
        return [choose(real, *pair) for pair in zip(outs, otherwise, strict=True)], (0,) * len(outs)

    op = Op(run, program.out_types, program.jaxpr, "when", jvp=jvp_of(run), batch=rule)
    return op(real, *consts, *args, *otherwise)


# Without a checkpoint, `lax.cond` would store a copy of the weights for every step.
DEFAULT_REMAT = jax.checkpoint_policies.dots_saveable
