"""Steps that may be padding: `valid=` on `scan` and `fold`."""

from collections.abc import Callable

import jax
from jax import lax
from jaxtyping import Array

from ..tracing import Arrays, InAxes, MappedAxis, Op, borrow, detach, jvp_of, sections, trace
from ..tree import choose
from ._checkify import add_twin, without_checks


def when(real: Array, step: Callable[..., Arrays], args: Arrays, otherwise: Arrays) -> Arrays:
    """`step(*args) if real else otherwise`.

    Under `vmap`, `lax.cond` would give each example its own copy of the weights. Here the step
    runs once on the batch, in which the padded examples borrow a real one's inputs.
    """
    checked, consts, _ = trace(lambda *args: (step(*args), None), *args)
    program, n_args = without_checks(checked), len(consts) + len(args)

    def twin(gate: Callable[[Array], Array]) -> None:
        inputs, skipped = jax.tree.map(detach, ([*consts, *args], otherwise))
        lax.cond(gate(real), lambda: checked(*inputs), lambda: skipped)

    add_twin(checked, twin)

    def run(real: Array, *flat: Array) -> Arrays:
        args, otherwise = sections(flat, n_args)
        return lax.cond(real, lambda: program(*args), lambda: otherwise)

    def rule(axis: MappedAxis, flat: Arrays, axes: InAxes) -> tuple[Arrays, InAxes]:
        (real,), args, otherwise = sections(flat, 1, n_args)
        (real_axis,), arg_axes, other_axes = sections(axes, 1, n_args)
        mapped, all_mapped = axis.map(program, tuple(arg_axes)), (0,) * len(otherwise)
        otherwise = list(map(axis.broadcast, otherwise, other_axes))
        if real_axis is None:
            return when(real, mapped, args, otherwise), all_mapped

        def borrowing(real: Array, *args: Array) -> Arrays:
            pairs = zip(args, arg_axes, strict=True)
            return mapped(*(x if own is None else borrow(real, x) for x, own in pairs))

        outs = when(real.any(), borrowing, [real, *args], otherwise)
        return [choose(real, *pair) for pair in zip(outs, otherwise, strict=True)], all_mapped

    op = Op(run, program.out_types, program.jaxpr, "when", jvp=jvp_of(run), batch=rule)
    return op(real, *consts, *args, *otherwise)


# Without a checkpoint, `lax.cond` would store a copy of the weights for every step.
PADDED_REMAT = jax.checkpoint_policies.dots_saveable
