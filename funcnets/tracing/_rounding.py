"""How coarsely a function rounds on the way to its result."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jax.lax import Precision

from ._program import Program

_BFLOAT16, _TF32 = 2.0**-7, 2.0**-10
# Of a float32 product, by platform and by the precision that it asks for.
_PRODUCTS = {
    "gpu": {Precision.DEFAULT: _TF32, Precision.HIGH: _TF32},
    "tpu": {Precision.DEFAULT: _BFLOAT16, Precision.HIGH: _BFLOAT16**2},
}


def inner_rounding(f: Program, n_consts: int) -> float | None:
    """The largest epsilon between a state and the next, if that is above the state's finest."""
    moving = set(f.jaxpr.invars[n_consts:])
    eqns = []
    for eqn in f.jaxpr.eqns:
        if any(not isinstance(v, Literal) and v in moving for v in eqn.invars):
            moving.update(eqn.outvars)
            eqns.append(eqn)
    inside = Program(f.jaxpr.replace(eqns=eqns, outvars=[])).equations()
    coarsest = max((x for eqn in inside for x in _epsilons(eqn)), default=0.0)
    return coarsest if coarsest > min(_of_types(t.dtype for t in f.out_types), default=1) else None


def _epsilons(eqn: JaxprEqn) -> Iterator[float]:
    dtypes = [getattr(v.aval, "dtype", bool) for v in eqn.outvars]
    yield from _of_types(dtypes)
    if "mantissa_bits" in eqn.params:
        yield 2.0 ** -eqn.params["mantissa_bits"]
    if "precision" in eqn.params and dtypes in ([jnp.float32], [jnp.complex64]):
        asked = eqn.params["precision"]
        for one in asked if isinstance(asked, tuple) else [asked]:
            yield _of_product(Precision.DEFAULT if one is None else one)


def _of_product(precision: Any) -> float:
    if isinstance(precision, Precision):
        return _PRODUCTS.get(jax.default_backend(), {}).get(precision, 0.0)
    if precision is jax.lax.DotAlgorithmPreset.DEFAULT:
        return _of_product(Precision.DEFAULT)
    if isinstance(precision, jax.lax.DotAlgorithm):
        return max(_of_types([precision.lhs_precision_type, precision.rhs_precision_type]))
    # A preset, such as TF32_TF32_F32. With a suffix, as in _X3, it splits each operand in parts.
    operands, *_, last = precision.name.split("_")
    epsilon = {"BF16": _BFLOAT16, "TF32": _TF32, "F16": _TF32, "ANY": 0.25}.get(operands, 0.0)
    return epsilon if not last.startswith("X") else epsilon**2 if last == "X3" else 0.0


def _of_types(dtypes: Any) -> Iterator[float]:
    return (float(jnp.finfo(x).eps) for x in dtypes if jnp.issubdtype(x, jnp.inexact))
