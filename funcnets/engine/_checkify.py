"""Lets `jax.experimental.checkify` see the user's code in a loop that runs as an Op.

Checkify looks only into JAX's own primitives, and has no public way to learn another. So beside
such an Op stands a *twin*: the same steps in plain `lax`, whose results nothing uses. Checkify adds
its errors to the twin, and otherwise the twin is dropped as dead code. The Op itself runs a copy of
the steps with no `checkify.check` in it, since nothing could functionalise one there.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jaxtyping import Array, Bool

from ..tracing import (
    Equation,
    Op,
    Program,
    bind,
    has_checks,
    has_other_effects,
    interpret,
    program_of,
)

Flag = Bool[Array, ""]
_INDEXING = {"dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add"}


def without_checks(step: Program) -> Program:
    if not has_checks(step):
        return step
    checked = checkify.checkify(lambda *args: step(*args), checkify.user_checks)
    return program_of(lambda *args: checked(*args)[1], *step.in_types)


def safe_to_remat(step: Program) -> Program:
    """Directly under `jax.checkpoint`, checkify fails on indexing. Inside a `jit` it works.

    A loop may add that checkpoint by itself.
    """
    indexes = lambda eqn: eqn.primitive.name in _INDEXING
    if not any(map(indexes, step.jaxpr.eqns)):
        return step

    def run(eqn: Equation, *args: Array) -> list[Array]:
        own = functools.partial(bind, eqn)
        return (jax.jit(own) if indexes(eqn) else own)(*args)

    return program_of(lambda *args: interpret(step.jaxpr, args, run), *step.in_types)


def add_twin(step: Program, twin: Callable[[Callable[[Flag], Flag]], object]) -> None:
    """`twin(gate)` runs the steps on detached inputs, and passes its condition through `gate`.

    Under `vmap` the gate is shut, and the Op's own rule adds a twin that leaves padding out. That
    rule no longer has the user's checks, so with those, JAX maps this twin as it would `lax`.
    """
    if has_checks(step):
        # Functionalised first, so that under `vmap` a step that is skipped reports nothing.
        run = checkify.checkify(lambda: twin(lambda goes_on: goes_on), checkify.user_checks)
        checkify.check_error(run()[0])
    elif not has_other_effects(step):  # a print must not come twice
        twin(_unless_mapped)


def _unless_mapped(flag: Flag) -> Flag:
    shut = lambda *_: ([jnp.array(False)], (None,))
    return Op(lambda x: [x], [jax.typeof(flag)], None, "unless_mapped", batch=shut)(flag)[0]
