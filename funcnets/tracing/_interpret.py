"""Runs a trace equation by equation, for code that gives some of them another meaning."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import Array

Equation = JaxprEqn
Aval = ShapedArray  # an array's type, as `jax.typeof` gives it


class Operation(NamedTuple):
    """What an equation does."""

    name: str
    params: dict[str, Any]

    def jaxprs(self) -> Iterator[Jaxpr]:
        return iter(jaxprs_in_params(self.params))


def operation_of(eqn: JaxprEqn) -> Operation:
    """JAX puts several operations in one primitive. Each gets its old name, or else its class's."""
    inner = eqn.params.get("_prim")
    match type(inner).__name__:
        case "RematTraced":
            return Operation("remat2", {"prevent_cse": True} | inner.params)  # pyright: ignore
        case "CustomJVPTraced" | "CustomVJPTraced" as name:
            call = inner.params["traced"].jaxpr  # pyright: ignore[reportOptionalMemberAccess]
            old_name = "custom_jvp_call" if name == "CustomJVPTraced" else "custom_vjp_call"
            return Operation(old_name, {"call_jaxpr": call})
        case name if type(inner).__module__.startswith("jax."):
            return Operation(name, eqn.params)
    return Operation(eqn.primitive.name, eqn.params)


def bind(eqn: JaxprEqn, *args: Any) -> list[Any]:
    """One equation's outputs, on other operands."""
    with eqn.ctx.manager:
        out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return out if eqn.primitive.multiple_results else [out]


def interpret(
    jaxpr: Jaxpr,
    args: Sequence[object],
    run: Callable[..., Any],
    constant: Callable[..., object] = lambda x, _: x,
) -> list[Any]:
    """Evaluates a jaxpr with `run(eqn, *operands)`, and `constant(value, type)` for constants."""
    values = {v: constant(x, v.aval) for v, x in zip(jaxpr.constvars, jaxpr.consts, strict=True)}
    values.update(zip(jaxpr.invars, args, strict=True))
    read = lambda v: constant(v.val, v.aval) if isinstance(v, Literal) else values[v]
    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, run(eqn, *map(read, eqn.invars)), strict=True))
    return list(map(read, jaxpr.outvars))


def scan_sizes(scan: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    body = scan.params["jaxpr"]
    unsliced = lambda *vs: sum(v.aval.ndim == w.aval.ndim for v, w in zip(*vs, strict=True))
    n_carry = unsliced(scan.outvars, body.outvars)
    return unsliced(scan.invars, body.invars) - n_carry, n_carry


def as_array(x: object) -> Array:
    """A jaxpr hands back its literals as Python numbers, and NumPy inputs as they came."""
    return x if isinstance(x, jax.Array) else jnp.asarray(x)
