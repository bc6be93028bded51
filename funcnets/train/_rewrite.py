"""Rewrites the large loops of a finished step, so that it touches less memory on a CPU."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from ..loops import Program, bind, interpret, size_in_bytes
from ._move import Move, stacked_outputs

# Below this, arrays stay in the processor's cache, and further kernels in a loop cost more.
LARGE_BYTES = 2**24


def has_large_loop(step: Program) -> bool:
    return not step.jaxpr.effects and any(map(_is_large_loop, step.equations()))


def update_in_loops(step: Program, replaces: Mapping[int, int]) -> Program:
    """Moves the optimiser's update into a stack's backward loop, so no whole gradient is stored.

    `replaces` gives, for outputs, the input whose memory they may take. An optimiser that needs all
    layers at once, as clipping by the global norm does, leaves nothing worth moving.
    """
    step = _retrace(step, lambda *args: interpret(step.jaxpr, args, _inline))
    for _ in _large_loops(step):
        moves = (Move(step.jaxpr, scan, replaces) for scan in _large_loops(step))
        if not (move := next(filter(_pays, moves), None)):
            break
        step = _retrace(step, move.run)
    return step


def with_workspace(step: Program) -> tuple[Program, tuple[Any, ...]]:
    """Has the loops collect into further inputs, which come back as further outputs.

    XLA would map that memory anew in each step, and clear it. Also gives those inputs' types.
    """
    types: list[Any] = []
    for _ in _large_loops(step):
        found = ((scan, ys) for scan in _large_loops(step) if (ys := _temporary(step, scan)))
        scan, ys = next(found, (None, None))
        if not (scan and ys):
            break
        jaxpr, own = step.jaxpr, [v.aval for v in ys]
        replaces = {len(jaxpr.outvars) + k: len(jaxpr.invars) + k for k in range(len(ys))}
        step = Program(jaxpr.replace(outvars=[*jaxpr.outvars, *ys])).taking_also(own)
        step = _retrace(step, Move(step.jaxpr, scan, replaces, consumers=False).run)
        types += own
    return step, tuple(types)


def _pays(move: Move) -> bool:
    after, before = ([v.aval for v in vs] for vs in (move.collected, stacked_outputs(move.scan)))
    return 2 * size_in_bytes(after) < size_in_bytes(before)


def _temporary(step: Program, scan: JaxprEqn) -> list[Any]:
    plain = lambda t: not (t.weak_type or jnp.issubdtype(t.dtype, jax.dtypes.extended))
    ys = (v for v in stacked_outputs(scan) if all(v is not out for out in step.jaxpr.outvars))
    return [v for v in ys if plain(v.aval)]


def _large_loops(step: Program) -> list[JaxprEqn]:
    return list(filter(_is_large_loop, step.jaxpr.eqns))


def _is_large_loop(eqn: JaxprEqn) -> bool:
    is_loop = eqn.primitive.name == "scan" and eqn.params["length"] > 1
    return is_loop and size_in_bytes(v.aval for v in stacked_outputs(eqn)) >= LARGE_BYTES


def _inline(eqn: JaxprEqn, *args: Any) -> list[Any]:
    if eqn.primitive.name == "jit" and not eqn.params["jaxpr"].consts:
        return interpret(eqn.params["jaxpr"], args, _inline)
    return bind(eqn, *args)


def _retrace(step: Program, equal: Any) -> Program:
    closed = jax.make_jaxpr(equal)(*step.in_types)
    return step if closed.consts else Program(dce_jaxpr(closed.jaxpr, True, instantiate=True)[0])
