"""A while loop on arrays that every transform accepts.

Its step maps `(*consts, *state)` to the next state, and it goes on while `state[0]` is true.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..tree import choose
from ._op import (
    Arrays,
    Axes,
    Batch,
    Op,
    Sparse,
    batch_max,
    borrow,
    detach,
    jvp_of,
    replace,
    scatter,
    select,
    zeros,
)
from ._program import Program, trace
from ._tape import Tape

_FAN_OUT = 32


def iterate(step: Callable[..., Arrays], consts: Arrays, state: Arrays, cap: int) -> Arrays:
    """The final state. `step` itself must stop the loop within `cap` steps."""
    program, closed_over, _ = trace(lambda *args: (step(*args), None), *consts, *state)
    loop = _Loop(program, len(closed_over) + len(consts), cap)
    op = loop.op("iterate", loop.run, program.out_types, batch=loop.batch, jvp=loop.jvp)
    return op(*closed_over, *consts, *state)


class _Loop:
    def __init__(self, step: Program, n_consts: int, cap: int):
        self.step, self.n_consts, self.cap = step, n_consts, cap

    def op(self, name: Any, run: Callable[..., Arrays], out_types: Any, **rules: Any) -> Op:
        return Op(run, out_types, self.step.jaxpr, (name, self.n_consts, self.cap), **rules)

    def run(self, *args: Array) -> Arrays:
        consts, state = args[: self.n_consts], list(args[self.n_consts :])
        return lax.while_loop(lambda state: state[0], lambda s: self.step(*consts, *s), state)

    def spread(self, marked: Sequence[bool], reach: Callable[[list[bool]], Any]) -> list[bool]:
        """Marks the state that marked arguments reach, after any number of steps."""
        n, marked = self.n_consts, list(marked)
        while True:
            more = marked[:n] + [a or b for a, b in zip(marked[n:], reach(marked), strict=True)]
            if more == marked:
                return marked
            marked = more

    def batch(self, batch: Batch, args: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        """One loop over the whole batch. Shared weights stay shared, also in the gradient."""
        n = self.n_consts
        batched = self.spread([axis == 0 for axis in axes], self.step.reached)
        stops_apart = batched[n] or batch.is_named_in(self.step.jaxpr)
        state_axes = tuple(0 if stops_apart or b else None for b in batched[n:])
        step = batch.map(self.step, axes[:n] + state_axes, list(state_axes))
        triples = zip(args[n:], axes[n:], state_axes, strict=True)
        state = [x if new is None else batch.broadcast(x, old) for x, old, new in triples]
        if not stops_apart:
            return iterate(step, args[:n], state, self.cap), state_axes

        def masked(*flat: Array) -> Arrays:
            # A finished example replays its last real step, whose result is dropped.
            consts, state, last = (
                flat[:n],
                flat[n + 1 :][: len(state_axes)],
                flat[-len(state_axes) :],
            )
            keep = functools.partial(choose, state[0])
            inputs = list(map(keep, state, last))
            state = list(map(keep, step(*consts, *inputs), state))
            return [state[0].any(), *state, *map(detach, inputs)]

        # An example that takes no step at all has none to replay, so it borrows another's.
        consts = [
            x if a is None else borrow(state[0], x) for x, a in zip(args[:n], axes, strict=False)
        ]
        last = [detach(borrow(state[0], x)) for x in state]
        out = iterate(masked, consts, [state[0].any(), *state, *last], self.cap)
        return out[1 : 1 + len(state)], state_axes

    def jvp(self, primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        """Records a tape, and finds the tangents by an operation that transposes by reading it."""
        moving = self.spread([t is not None for t in tangents], self.moved)
        tape = Tape(self.step, self.n_consts, self.cap, moving)
        outs, n_state = self.recorder(tape)(*primals), len(self.step.out_types)
        zero = lambda x: zeros(jax.typeof(x).to_tangent_aval())
        pairs = select(list(zip(primals, tangents, strict=True)), moving)
        pushed = self.push(tape, len(outs) - n_state)(
            *primals, *outs[n_state:], *(zero(x) if t is None else t for x, t in pairs)
        )
        return outs[:n_state], scatter(moving[self.n_consts :], pushed)

    def recorder(self, tape: Tape) -> Op:
        """`primals -> (*state, *tape)`. Higher derivatives do not go through the tape."""

        def jvp(primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
            outs, state_tangents = op(*primals), self.jvp(primals, tangents)[1]
            return outs, state_tangents + [None] * (len(outs) - len(state_tangents))

        masked = functools.partial(tape.record, masked=True)
        op = self.op(
            ("record", *tape.moving), tape.record, tape.out_types, jvp=jvp, run_example=masked
        )
        return op

    def moved(self, moving: list[bool]) -> list[bool]:
        """Which outputs of a step have a tangent, if these inputs have."""

        def probe(*args: Array) -> tuple[Arrays, list[bool]]:
            _, tangents = jvp_of(self.step)(list(args), scatter(moving, select(args, moving)))
            return [], [t is not None for t in tangents]

        return trace(probe, *self.step.in_types)[2]

    def push(self, tape: Tape, n_tape: int) -> Op:
        """`(*primals, *tape, *tangents) -> tangents`. The tape starts with the number of steps."""
        moving, n, n_args = tape.moving, self.n_consts, len(tape.moving)
        split = lambda args: (list(args[:n_args]), args[n_args], list(args[n_args + n_tape :]))

        def run(*args: Array) -> Arrays:
            primals, steps, tangents = split(args)
            fixed = sum(moving[:n])

            def body(_: Any, state: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
                inputs = scatter(moving, [*tangents[:fixed], *state[1]])
                new, moved = jvp_of(self.step)([*primals[:n], *state[0]], inputs)
                pairs = zip(select(moved, moving[n:]), state[1], strict=True)
                return new, [jnp.zeros_like(old) if t is None else t for t, old in pairs]

            return lax.fori_loop(0, steps, body, (primals[n:], tangents[fixed:]))[1]

        def by_tree(*args: Array) -> Arrays:
            primals, steps, tangents = split(args)
            f = lambda *xs: select(self.tree(steps, replace(primals, moving, xs)), moving[n:])
            return jax.jvp(f, select(primals, moving), tangents)[1]

        def transpose(args: Sparse, cotangents: Sparse) -> Sparse:
            given = scatter(moving[n:], cotangents)
            present = [c is not None for c in given]
            pulled = self.pull(tape, n_tape, present)(
                *args[: n_args + n_tape], *select(given, present)
            )
            linear = zip(args[n_args + n_tape :], pulled, strict=True)
            return [None] * (n_args + n_tape) + [c if x is None else None for x, c in linear]

        types = [t.to_tangent_aval() for t in select(self.step.out_types, moving[n:])]
        return self.op(("push", *moving), run, types, smooth=by_tree, transpose=transpose)

    def pull(self, tape: Tape, n_tape: int, present: list[bool]) -> Op:
        """`(*primals, *tape, *cotangents) -> cotangents`, for the outputs that are `present`."""
        moving, n_args = tape.moving, len(tape.moving)

        def run(*args: Array, masked: bool = False) -> Arrays:
            primals, recorded = list(args[:n_args]), list(args[n_args : n_args + n_tape])
            return tape.rewind(primals, recorded, scatter(present, args[n_args + n_tape :]), masked)

        def by_tree(*args: Array) -> Arrays:
            primals = args[:n_args]
            f = lambda *xs: select(self.tree(args[n_args], replace(primals, moving, xs)), present)
            return list(jax.vjp(f, *select(primals, moving))[1](list(args[n_args + n_tape :])))

        types = [t.to_tangent_aval() for t in select(self.step.in_types, moving)]
        rules = {"smooth": by_tree, "run_example": functools.partial(run, masked=True)}
        return self.op(("pull", *moving, *present), run, types, **rules)

    def tree(self, steps: Array, args: Arrays) -> Arrays:
        """The loop as nested scans that skip their idle parts.

        It is slower than the tape, but JAX can differentiate it to any order.
        """
        consts, longest = args[: self.n_consts], batch_max(steps)

        def span(size: int, state: Arrays, start: Array) -> Arrays:
            if size == 1:
                return lax.cond(start < steps, lambda s: self.step(*consts, *s), lambda s: s, state)
            part = _largest_power(size)

            @functools.partial(jax.checkpoint, prevent_cse=False)
            def body(state: Arrays, start: Array) -> tuple[Arrays, None]:
                skip = lambda state, _: state
                return lax.cond(
                    start < longest, functools.partial(span, part), skip, state, start
                ), None

            return lax.scan(body, state, start + jnp.arange(0, size, part, jnp.int32))[0]

        return span(self.cap, args[self.n_consts :], jnp.int32(0))


def _largest_power(size: int) -> int:
    """The largest power of the fan-out that is below `size`."""
    power = 1
    while power * _FAN_OUT < size:
        power *= _FAN_OUT
    return power
