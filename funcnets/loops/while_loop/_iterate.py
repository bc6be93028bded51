"""A while loop on flat arrays that every transform accepts.

    while state[0]:
        state = step(*consts, *state)

`lax.while_loop` has no reverse mode. This loop is an Op, whose derivative is three more:

    record: primals -> the final state, and a recording on a `Tape`
    push:   tangents of the arguments -> tangents of the final state, by a second loop
    pull:   the transpose of `push`, by rewinding the tape

Forward mode runs `push`. Reverse mode transposes it, and so runs only `record` and `pull`. An
argument is *moving* if it has a tangent, or gets one after some steps. To differentiate `push` or
`pull` again, each has an equal function made of scans.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ...engine import add_twin, without_checks
from ...tracing import (
    Arrays,
    Aval,
    InAxes,
    MappedAxis,
    Op,
    Program,
    Sparse,
    batch_max,
    borrow,
    detach,
    jvp_of,
    replace,
    scatter,
    sections,
    select,
    trace,
    zeros,
)
from ...tree import choose
from ._rewind import Rewind
from ._tape import Recording, Tape, goes_on

_FAN_OUT = 32  # of the nested scans

Rule = Callable[..., Arrays]


def iterate(step: Rule, consts: Arrays, state: Arrays, cap: int) -> Arrays:
    """The final state. `step` itself must stop the loop within `cap` steps."""
    program, closed_over, _ = trace(lambda *args: (step(*args), None), *consts, *state)

    def twin(gate: Callable[[Array], Array]) -> None:
        held, start = jax.tree.map(detach, ([*closed_over, *consts], state))
        lax.while_loop(lambda x: gate(goes_on(x)), lambda x: program(*held, *x), start)

    add_twin(program, twin)
    loop = _Loop(without_checks(program), len(closed_over) + len(consts), cap)
    op = loop.op("iterate", loop.run, program.out_types, batch=loop.batch, jvp=loop.jvp)
    return op(*closed_over, *consts, *state)


class _Operands(NamedTuple):
    """Of `push` and `pull`."""

    primals: Arrays
    recording: Recording
    linear: Arrays  # tangents of the arguments, or cotangents of the final state


class _Loop:
    def __init__(self, step: Program, n_consts: int, cap: int):
        self.step, self.n_consts, self.cap = step, n_consts, cap
        self.n_state = len(step.out_types)

    def op(self, name: Hashable, run: Rule, out_types: Sequence[Aval], **rules: Any) -> Op:
        return Op(run, out_types, self.step.jaxpr, (name, self.n_consts, self.cap), **rules)

    def run(self, *args: Array) -> Arrays:
        consts, state = sections(args, self.n_consts)
        return lax.while_loop(goes_on, lambda state: self.step(*consts, *state), state)

    def spread(self, marked: list[bool], reach: Callable[[list[bool]], list[bool]]) -> list[bool]:
        """Marks the state that marked arguments reach, after any number of steps."""
        consts, state = sections(marked, self.n_consts)
        while (more := list(map(operator.or_, state, reach(consts + state)))) != state:
            state = more
        return consts + state

    def batch(self, axis: MappedAxis, args: Arrays, axes: InAxes) -> tuple[Arrays, InAxes]:
        """One loop over all examples. Shared weights stay shared, also in the gradient."""
        consts, state = sections(args, self.n_consts)
        const_axes, given_axes = sections(axes, self.n_consts)
        marked = self.spread([own == 0 for own in axes], self.step.reached)
        is_mapped = marked[self.n_consts :]
        stops_apart = goes_on(is_mapped) or axis.is_named_in(self.step.jaxpr)
        state_axes = [0 if stops_apart or mapped else None for mapped in is_mapped]
        step = axis.map(self.step, (*const_axes, *state_axes), state_axes)
        triples = zip(state, given_axes, state_axes, strict=True)
        state = [x if new is None else axis.broadcast(x, old) for x, old, new in triples]
        if not stops_apart:
            return iterate(step, consts, state, self.cap), tuple(state_axes)

        def masked_step(*flat: Array) -> Arrays:
            # A finished example replays its last real step, whose result is dropped.
            consts, _, state, last_inputs = sections(flat, self.n_consts, 1, self.n_state)
            if_active = functools.partial(choose, goes_on(state))
            inputs = list(map(if_active, state, last_inputs))
            state = list(map(if_active, step(*consts, *inputs), state))
            return [goes_on(state).any(), *state, *map(detach, inputs)]

        # An example that takes no step at all has none to replay, so it borrows another's.
        active = goes_on(state)
        pairs = zip(consts, const_axes, strict=True)
        consts = [x if own is None else borrow(active, x) for x, own in pairs]
        last_inputs = [detach(borrow(active, x)) for x in state]
        out = iterate(masked_step, consts, [active.any(), *state, *last_inputs], self.cap)
        _, state, _ = sections(out, 1, self.n_state)
        return state, tuple(state_axes)

    def jvp(self, primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        """Records a tape, and finds the tangents by an operation that transposes by reading it."""
        moving = self.spread([t is not None for t in tangents], self.moved)
        tape = Tape(self.step, self.n_consts, self.cap, moving)
        state, recorded = sections(self.record(tape)(*primals), self.n_state)
        pairs = select(list(zip(primals, tangents, strict=True)), moving)
        given = [zeros(jax.typeof(x).to_tangent_aval()) if t is None else t for x, t in pairs]
        return state, scatter(tape.moving_state, self.push(tape)(*primals, *recorded, *given))

    def moved(self, moving: list[bool]) -> list[bool]:
        """Which outputs of a step have a tangent, if these inputs have."""

        def probe(*args: Array) -> tuple[Arrays, list[bool]]:
            _, tangents = jvp_of(self.step)(list(args), scatter(moving, select(args, moving)))
            return [], [t is not None for t in tangents]

        return trace(probe, *self.step.in_types).extra

    def record(self, tape: Tape) -> Op:
        """`primals -> (*state, *recording)`. Higher derivatives do not go through the tape."""

        def jvp(primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
            outs, (_, state_tangents) = op(*primals), self.jvp(primals, tangents)
            return outs, state_tangents + [None] * tape.n_recorded

        masked = functools.partial(tape.record, masked=True)
        name = "record", *tape.moving
        op = self.op(name, tape.record, tape.out_types, jvp=jvp, run_example=masked)
        return op

    def push(self, tape: Tape) -> Op:
        """`(*primals, *recording, *tangents) -> tangents of the final state`."""
        moving, n_known = tape.moving, len(tape.moving) + tape.n_recorded

        def run(*args: Array) -> Arrays:
            primals, recording, tangents = _operands(tape, args)
            consts, state = sections(primals, self.n_consts)
            const_tangents, state_tangents = sections(tangents, tape.n_moving_consts)

            def step(_: Array, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
                state, tangents = carry
                given = scatter(moving, [*const_tangents, *tangents])
                state, new = jvp_of(self.step)([*consts, *state], given)
                pairs = zip(select(new, tape.moving_state), tangents, strict=True)
                return state, [jnp.zeros_like(old) if t is None else t for t, old in pairs]

            _, tangents = lax.fori_loop(0, recording.steps, step, (state, state_tangents))
            return tangents

        def smooth(*args: Array) -> Arrays:
            primals, recording, tangents = _operands(tape, args)
            f = self.as_scans(recording.steps, primals, moving, tape.moving_state)
            _, tangents = jax.jvp(f, select(primals, moving), tangents)
            return tangents

        def transpose(args: Sparse, cotangents: Sparse) -> Sparse:
            known, tangents = sections(args, n_known)
            given = scatter(tape.moving_state, cotangents)
            present = [c is not None for c in given]
            pulled = self.pull(tape, present)(*known, *select(given, present))
            pairs = zip(tangents, pulled, strict=True)
            return [None] * n_known + [c if t is None else None for t, c in pairs]

        types = [t.to_tangent_aval() for t in select(self.step.out_types, tape.moving_state)]
        return self.op(("push", *moving), run, types, smooth=smooth, transpose=transpose)

    def pull(self, tape: Tape, present: list[bool]) -> Op:
        """`(*primals, *recording, *cotangents) -> cotangents of the arguments`."""

        def run(*args: Array, masked: bool = False) -> Arrays:
            primals, recording, cotangents = _operands(tape, args)
            return Rewind(
                tape, primals, recording, scatter(present, cotangents), masked
            ).cotangents()

        def smooth(*args: Array) -> Arrays:
            primals, recording, cotangents = _operands(tape, args)
            f = self.as_scans(recording.steps, primals, tape.moving, present)
            _, pullback = jax.vjp(f, *select(primals, tape.moving))
            return list(pullback(cotangents))

        types = [t.to_tangent_aval() for t in select(self.step.in_types, tape.moving)]
        rules = {"smooth": smooth, "run_example": functools.partial(run, masked=True)}
        return self.op(("pull", *tape.moving, *present), run, types, **rules)

    def as_scans(
        self, steps: Array, primals: Arrays, inputs: Sequence[bool], outputs: Sequence[bool]
    ) -> Rule:
        """The loop from some inputs to some outputs, as nested scans that skip their idle parts.

        It is slower than the tape, but JAX can differentiate it to any order.
        """

        def span(consts: Arrays, size: int, state: Arrays, start: Array) -> Arrays:
            if size == 1:
                return lax.cond(start < steps, lambda s: self.step(*consts, *s), lambda s: s, state)
            part = _largest_power(size)

            @functools.partial(jax.checkpoint, prevent_cse=False)
            def body(state: Arrays, start: Array) -> tuple[Arrays, None]:
                run, skip = functools.partial(span, consts, part), lambda state, _: state
                return lax.cond(start < longest, run, skip, state, start), None

            state, _ = lax.scan(body, state, start + jnp.arange(0, size, part, jnp.int32))
            return state

        def loop(*values: Array) -> Arrays:
            consts, state = sections(replace(primals, inputs, values), self.n_consts)
            return select(span(consts, self.cap, state, jnp.int32(0)), outputs)

        longest = batch_max(steps)
        return loop


def _operands(tape: Tape, flat: Sequence[Array]) -> _Operands:
    primals, recorded, linear = sections(flat, len(tape.moving), tape.n_recorded)
    return _Operands(primals, tape.recording(recorded), linear)


def _largest_power(size: int) -> int:
    """The largest power of the fan-out that is below `size`."""
    power = 1
    while power * _FAN_OUT < size:
        power *= _FAN_OUT
    return power
