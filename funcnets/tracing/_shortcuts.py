"""A computation with cheaper ways to the same result, each of which holds for some inputs.

Only the value takes a shortcut. Derivatives come from the last way, which always holds.

A loop copies each step's slice of `xs` before a branch can ask for a part of it. So
`slicing_late` hands the branches all of `xs` instead, and XLA then copies only that part.
"""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
from jax.extend.core import Var
from jaxtyping import Array, ArrayLike, Int

from ..tree import is_traced
from ._arrays import Arrays, detach, sections
from ._interpret import Equation, bind, interpret
from ._op import Op, batch_max, op_p
from ._program import Program, program_of

Way = Callable[..., Arrays]


def by_shortcut(
    which: Int[ArrayLike, ""], ways: Sequence[Way], arrays: Arrays, settings: Hashable
) -> Arrays:
    """`ways[which](*arrays)`. Any later way must hold too. `settings` must determine them all."""
    if not is_traced(which):
        return ways[int(which)](*arrays)  # pyright: ignore[reportArgumentType]
    types = program_of(ways[0], *arrays).out_types
    return _switch(ways, ways[-1], types, settings)(batch_max(which), *arrays)  # pyright: ignore


def _switch(ways: Sequence[Way], general: Way, types: Sequence, settings: Hashable) -> Op:
    run = lambda which, *arrays: jax.lax.switch(which, ways, *arrays)
    smooth = lambda _, *arrays: general(*arrays)
    return Op(run, types, None, settings, smooth=smooth, ways=ways)


def slicing_late(step: Program, xs: Arrays) -> tuple[Program, tuple[int, ...]]:
    """For a step that ends in the inputs `(*x, position)`: one that first takes some of `xs` whole.

    Also returns which those are.
    """
    *inputs, _ = step.jaxpr.invars
    place = {v: j for j, v in enumerate(inputs[len(inputs) - len(xs) :])}
    has_ways = lambda eqn: eqn.primitive is op_p and eqn.params["op"].ways
    sources = lambda eqn: [place.get(v) if isinstance(v, Var) else None for v in eqn.invars]
    found = (j for eqn in filter(has_ways, step.jaxpr.eqns) for j in sources(eqn))
    whole = tuple(sorted({j for j in found if j is not None}))
    if not whole:
        return step, ()

    def late(*args: Array) -> Arrays:
        stacks, args = sections(args, len(whole))  # pyright: ignore[reportAssignmentType]
        # The slices stay among the operands, unread, so that derivatives are theirs.
        stack_of = dict(zip(whole, map(detach, stacks), strict=True))

        def run(eqn: Equation, *operands: Array) -> Arrays:
            if not has_ways(eqn):
                return bind(eqn, *operands)
            own = {k: stack_of[j] for k, j in enumerate(sources(eqn)[1:]) if j is not None}
            op = _from_stacks(eqn.params["op"], len(operands) - 1, tuple(own))
            return op(*operands, *own.values(), args[-1])

        return interpret(step.jaxpr, args, run)

    return program_of(late, *(jax.typeof(xs[j]) for j in whole), *step.in_types), whole


def _from_stacks(op: Op, n: int, sliced: tuple[int, ...]) -> Op:
    """After its own `n` arrays, it takes a stack for each of those `sliced`, and their position."""

    def from_stacks(way: Way, *args: Array) -> Arrays:
        arrays, stacks, (position,) = sections(args, n, len(sliced))
        for k, stack in zip(sliced, stacks, strict=True):
            arrays[k] = jax.lax.dynamic_index_in_dim(
                stack, position, keepdims=False, allow_negative_indices=False
            )
        return way(*arrays)

    ways = [functools.partial(from_stacks, way) for way in op.ways]
    general = lambda *args: op.ways[-1](*args[:n])
    return _switch(ways, general, op.out_types, (op.settings, sliced))
