"""The engine for loops whose number of steps is known only at run time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..tree import choose
from . import _xs
from ._carry import convert
from ._iterate import iterate
from ._op import Arrays, check_no_manual_axes, detach
from ._options import Remat, check_count
from ._program import Program
from ._remat import checkpoint
from ._steps import Step, trace_runs

MAX_STEPS = 2**30


def check_cap(max_steps: Any, owner: str) -> int:
    if max_steps is None:
        raise TypeError(
            f"{owner} needs `max_steps=`, the most steps that it may take. A generous cap costs "
            "little: time follows the steps taken."
        )
    if check_count(max_steps, "max_steps") > MAX_STEPS:
        raise ValueError(f"`max_steps` must be at most 2**30, but is {max_steps}.")
    return int(max_steps)


def trace_stages(f: Callable[..., Any], init: PyTree) -> tuple[Arrays, list[Step]]:
    """The steps of `f(carry, i)`: one for each dtype on the way, and the one that then repeats."""
    body = lambda carry, _, i: (f(carry, i), None)
    carry, runs = trace_runs(body, init, _xs.read(None, MAX_STEPS), reverse=False, optional=True)
    return carry, [step for step, _ in runs]


def run_stages(
    programs: Sequence[Program],
    consts: Sequence[Arrays],
    carry: Arrays,
    cap: int,
    *,
    wants: Array,
    decide: Callable[[int, Arrays], Array] | None = None,
    limit: Any = None,
    grad_steps: int | None = None,
    reverse: bool = False,
    remat: Remat = False,
    unroll: int = 1,
) -> tuple[Arrays, Array, Array]:
    """Steps until `limit`, or until `decide(stage, carry)` is false. `wants` is its first answer.

    Returns the carry, the number of steps, and the last answer. Only a loop without `decide` can
    `unroll`: it takes as many whole blocks of steps as fit, and then the rest one by one.
    """
    check_no_manual_axes(
        jax.tree.leaves((consts, carry, wants, limit)), "a loop that stops on its own"
    )
    limit = cap if limit is None else limit

    def phase(stage: int, args: Arrays, state: Arrays, stop: Any, most: int) -> Arrays:
        repeats = stage == len(programs) - 1
        stop = stop if repeats else jnp.minimum(stop, stage + 1)

        def step(block: int, *flat: Array) -> Arrays:
            _, wants, i, *carry = flat[len(args) :]
            call = checkpoint(programs[stage], remat, in_loop=block == 1)
            for _ in range(block):
                position = limit - 1 - i if reverse else i
                carry, i = call(*flat[: len(args)], *(carry if repeats else ()), position), i + 1
            wants = wants if decide is None else decide(stage, carry)
            return [wants & (i + block <= stop), wants, i, *carry]

        def blocks(block: int, state: Arrays, most: int) -> Arrays:
            goes_on = state[0] & (state[1] + block <= stop)
            return iterate(functools.partial(step, block), args, [goes_on, *state], most)[1:]

        most = max(most, 1) if repeats else 1
        if 1 < unroll <= most:
            state, most = blocks(unroll, state, most // unroll), unroll - 1
        return blocks(1, state, most)

    state = [wants, jnp.int32(0), *carry]
    for stage, args in enumerate(consts):
        if stage < len(programs) - 1:
            # A step that changes the carry's type runs at most once, and reads it as a constant.
            args = [*args, *state[2:]]
        state[2:] = map(convert, state[2:], programs[stage].out_types)
        if grad_steps is not None:
            early = phase(stage, *jax.tree.map(detach, (args, state)), limit - grad_steps, cap)
            state = list(map(functools.partial(choose, early[1] > state[1]), early, state))
        state = phase(
            stage, args, state, limit, cap if grad_steps is None else min(cap, grad_steps)
        )
    return state[2:], state[1], state[0]
