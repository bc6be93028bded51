"""The engine for loops whose number of steps is known only at run time.

A carry's dtype may take some steps to settle. Each of those steps is a *stage* that runs at most
once, and the last stage is the step that repeats.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from ...engine import Step, check_count, convert, read_xs, trace_runs
from ...tracing import Arrays, Program, Remat, check_no_manual_axes, checkpoint, detach, sections
from ...tree import choose
from ._iterate import iterate

MAX_STEPS = 2**30


class Progress(NamedTuple):
    wants: Bool[Array, ""]  # another step, if the limit allows
    steps: Int[Array, ""]
    carry: Arrays


def check_cap(max_steps: int | None, owner: str) -> int:
    if max_steps is None:
        raise TypeError(
            f"{owner} needs `max_steps=`, the most steps that it may take. A generous cap costs "
            "little: time follows the steps taken."
        )
    if check_count(max_steps, "max_steps") > MAX_STEPS:
        raise ValueError(f"`max_steps` must be at most 2**30, but is {max_steps}.")
    return int(max_steps)


def trace_stages(f: Callable[..., object], init: PyTree) -> tuple[Arrays, list[Step]]:
    """The steps of `f(carry, i)`: one for each dtype on the way, and the one that then repeats."""
    body = lambda carry, _, i: (f(carry, i), None)
    carry, runs = trace_runs(body, init, read_xs(None, MAX_STEPS), reverse=False, optional=True)
    return carry, [step for step, _ in runs]


def run_stages(
    programs: Sequence[Program],
    consts: Sequence[Arrays],
    carry: Arrays,
    cap: int,
    *,
    wants: Array,
    decide: Callable[[int, Arrays], Array] | None = None,
    limit: Int[Array, ""] | None = None,
    grad_steps: int | None = None,
    reverse: bool = False,
    remat: Remat = False,
    unroll: int = 1,
) -> Progress:
    """Steps until `limit`, or until `decide(stage, carry)` is false. `wants` is its first answer.

    Only a loop without `decide` can `unroll`: it takes as many whole blocks of steps as fit, and
    then the rest one by one.
    """
    check_no_manual_axes(
        jax.tree.leaves((consts, carry, wants, limit)), "a loop that stops on its own"
    )
    end = cap if limit is None else limit

    def run(stage: int, held: Arrays, now: Progress, stop: ArrayLike, most: int) -> Progress:
        """The steps of one stage, until `stop`. There are at `most` so many."""
        repeats = stage == len(programs) - 1
        stop = stop if repeats else jnp.minimum(stop, stage + 1)

        def step(block: int, *flat: Array) -> Arrays:
            own, (_, wants, i), carry = sections(flat, len(held), 3)
            call = checkpoint(programs[stage], remat, in_loop=block == 1)
            for _ in range(block):
                position = end - 1 - i if reverse else i
                carry, i = call(*own, *(carry if repeats else ()), position), i + 1
            wants = wants if decide is None else decide(stage, carry)
            return [wants & (i + block <= stop), wants, i, *carry]

        def in_blocks(block: int, now: Progress, most: int) -> Progress:
            state = [now.wants & (now.steps + block <= stop), now.wants, now.steps, *now.carry]
            _, wants, steps, *carry = iterate(functools.partial(step, block), held, state, most)
            return Progress(wants, steps, carry)

        most = max(most, 1) if repeats else 1
        if 1 < unroll <= most:
            now, most = in_blocks(unroll, now, most // unroll), unroll - 1
        return in_blocks(1, now, most)

    now = Progress(wants, jnp.int32(0), carry)
    for stage, held in enumerate(consts):
        if stage < len(programs) - 1:  # it changes the carry's type, so it reads it as a constant
            held = [*held, *now.carry]
        now = now._replace(carry=list(map(convert, now.carry, programs[stage].out_types)))
        if grad_steps is not None:
            detached_held, detached = jax.tree.map(detach, (held, now))
            early = run(stage, detached_held, detached, end - grad_steps, cap)
            now = jax.tree.map(functools.partial(choose, early.steps > now.steps), early, now)
        now = run(stage, held, now, end, cap if grad_steps is None else min(cap, grad_steps))
    return now
