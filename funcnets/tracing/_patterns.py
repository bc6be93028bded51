"""Patterns in a trace, by the names of its primitives.

Each function here says what it makes of a primitive that it does not know. That is always the
answer that costs time or raises an error, and never one that changes a result.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, primitives

from ._contents import CUSTOM_DERIVATIVES
from ._interpret import Aval, operation_of
from ._program import Program

_CALLS = {"closed_call", "jit", "remat2", "scan", "shard_map", *CUSTOM_DERIVATIVES}
_PASS_THROUGH = _CALLS | {"copy", "name", "reshard", "sharding_constraint", "transpose"}
# JAX's own primitives that it does not list, and ours.
_UNLISTED = {"funcnets", "optimization_barrier", "platform_index", "ragged_dot_general"}
_UNLISTED |= {"scatter-sub", "split", "stack", "tile", "unstack"}
_UNLISTED |= {"Einsum", "Frexp", "Ldexp", "Nonzero", "SearchSorted"}  # see `operation_of`
_UNLISTED |= {"dot_product_attention_fwd_wrapper"}  # cuDNN
_UNLISTED |= {"custom_vmap_call", "linear_call", "random_unwrap", "random_wrap"}
_KNOWN = {p.name for p in vars(primitives).values() if isinstance(p, Primitive)}
_KNOWN |= _PASS_THROUGH | _UNLISTED


def is_known(eqn: JaxprEqn) -> bool:
    """Whether it only computes. A callback is not, nor is a primitive from elsewhere."""
    return operation_of(eqn).name in _KNOWN


def end_of_raising(program: Program) -> int:
    """How many of its equations must run before it can no longer raise. An unknown one may."""

    def may_raise(eqn: JaxprEqn) -> bool:
        inner = (x for jaxpr in operation_of(eqn).jaxprs() for x in jaxpr.eqns)
        return not is_known(eqn) or any(map(may_raise, inner))

    return max((i + 1 for i, eqn in enumerate(program.jaxpr.eqns) if may_raise(eqn)), default=0)


def convolves(program: Program) -> bool:
    return any(eqn.primitive is primitives.conv_general_dilated_p for eqn in program.equations())


def has_checks(program: Program) -> bool:
    """Whether it calls `checkify.check`."""
    return any(type(effect).__name__ == "ErrorEffect" for effect in program.jaxpr.effects)


def has_other_effects(program: Program) -> bool:
    """Whether running it twice would show. An unknown effect would."""
    harmless = "ErrorEffect", "NamedAxisEffect"
    return any(type(effect).__name__ not in harmless for effect in program.jaxpr.effects)


def makes_ref(jaxpr: Jaxpr) -> bool:
    """Whether it calls `jax.new_ref`, other than under a derivative rule or in a kernel."""
    own_rule = "pallas_call", *CUSTOM_DERIVATIVES
    calls = (eqn for eqn in jaxpr.eqns if operation_of(eqn).name not in own_rule)
    inner = (sub for eqn in calls for sub in operation_of(eqn).jaxprs())
    return any(operation_of(eqn).name == "new_ref" for eqn in jaxpr.eqns) or any(
        map(makes_ref, inner)
    )


class Passing(NamedTuple):
    """How an output may be an input, unchanged by the calls and loops that it went through."""

    input: int
    is_sure: bool  # or else it went through an unknown primitive


def passed_on(program: Program, output: int) -> Passing | None:
    may_pass = lambda eqn: operation_of(eqn).name in _PASS_THROUGH or not is_known(eqn)
    v = program.jaxpr.outvars[output]
    if not all(may_pass(eqn) for eqn in program.jaxpr.eqns if any(v is x for x in eqn.outvars)):
        return None
    part, taken = program.only([k == output for k in range(len(program.out_types))], False)
    eqns = list(part.equations())
    # A scan or a map over another axis moves that axis to the front, and back.
    moves = sum(eqn.primitive is primitives.transpose_p for eqn in eqns)
    if sum(taken) != 1 or moves % 2 or not all(map(may_pass, eqns)):
        return None
    return Passing(taken.index(True), all(map(is_known, eqns)))


class Overwrite(NamedTuple):
    """An output that is an input with a part replaced."""

    input: int
    parts: list[Var | Literal]  # the new part, and where it goes
    equation: JaxprEqn


def overwrites(program: Program) -> dict[int, Overwrite]:
    """By output. A write that it does not recognise is an output like any other."""
    jaxpr = program.jaxpr
    number = {v: i for i, v in enumerate(jaxpr.invars)}
    writes = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive in (primitives.dynamic_update_slice_p, primitives.scatter_p):
            target, *parts = eqn.invars
            if isinstance(target, Var) and target in number and target.aval.ndim:  # pyright: ignore
                writes[eqn.outvars[0]] = Overwrite(number[target], parts, eqn)
    outputs = enumerate(jaxpr.outvars)
    return {k: writes[v] for k, v in outputs if isinstance(v, Var) and v in writes}


def scalars_in(program: Program) -> Program:
    """Gives the floats that it computes from scalar inputs alone, such as a schedule's rate."""
    jaxpr = program.jaxpr
    is_float = lambda t: (
        isinstance(t, Aval) and not t.shape and jnp.issubdtype(t.dtype, jnp.inexact)
    )
    found = [v for eqn in jaxpr.eqns for v in eqn.outvars if is_float(v.aval)]
    every = program.giving(found)
    from_arrays = every.reached([bool(t.shape) for t in program.in_types])
    part, taken = every.only([not x for x in from_arrays], effects=False)
    inputs = iter(part.jaxpr.invars)
    invars = [next(inputs) if x else v for v, x in zip(jaxpr.invars, taken, strict=True)]
    return Program(part.jaxpr.replace(invars=invars))
