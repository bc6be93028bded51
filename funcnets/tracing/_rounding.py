"""How coarsely a function, and this device, round on the way to a result."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.lax import Precision
from jaxtyping import DTypeLike

from ..tree import platform_of
from ._program import Program

_BFLOAT16, _TF32 = 2.0**-7, 2.0**-10
# Of a float32 product, by platform and by the precision that it asks for.
_PRODUCTS = {
    "gpu": {Precision.DEFAULT: _TF32, Precision.HIGH: _TF32},
    "tpu": {Precision.DEFAULT: _BFLOAT16, Precision.HIGH: _BFLOAT16**2},
}


def inner_rounding(f: Program, n_consts: int, platform: str) -> float | None:
    """The largest epsilon between a state and the next, if that is above the state's finest."""
    moving = set(f.jaxpr.invars[n_consts:])
    eqns = []
    for eqn in f.jaxpr.eqns:
        if any(not isinstance(v, Literal) and v in moving for v in eqn.invars):
            moving.update(eqn.outvars)
            eqns.append(eqn)
    inside = Program(f.jaxpr.replace(eqns=eqns, outvars=[])).equations()
    coarsest = max((x for eqn in inside for x in _epsilons(eqn, platform)), default=0.0)
    return coarsest if coarsest > min(_of_types(t.dtype for t in f.out_types), default=1) else None


def _epsilons(eqn: JaxprEqn, platform: str) -> Iterator[float]:
    dtypes = [getattr(v.aval, "dtype", bool) for v in eqn.outvars]
    yield from _of_types(dtypes)
    if "mantissa_bits" in eqn.params:
        yield 2.0 ** -eqn.params["mantissa_bits"]
    if "precision" in eqn.params and dtypes in ([jnp.float32], [jnp.complex64]):
        asked = eqn.params["precision"]
        for one in asked if isinstance(asked, tuple) else [asked]:
            yield _of_product(Precision.DEFAULT if one is None else one, platform)


def _of_product(precision: Any, platform: str) -> float:
    if isinstance(precision, Precision):
        return _PRODUCTS.get(platform, {}).get(precision, 0.0)
    if precision is jax.lax.DotAlgorithmPreset.DEFAULT:
        return _of_product(Precision.DEFAULT, platform)
    if isinstance(precision, jax.lax.DotAlgorithm):
        return max(_of_types([precision.lhs_precision_type, precision.rhs_precision_type]))
    # A preset, such as TF32_TF32_F32. With a suffix, as in _X3, it splits each operand in parts.
    operands, *_, last = precision.name.split("_")
    epsilon = {"BF16": _BFLOAT16, "TF32": _TF32, "F16": _TF32, "ANY": 0.25}.get(operands, 0.0)
    return epsilon if not last.startswith("X") else epsilon**2 if last == "X3" else 0.0


def _of_types(dtypes: Any) -> Iterator[float]:
    return (float(jnp.finfo(x).eps) for x in dtypes if jnp.issubdtype(x, jnp.inexact))


def tolerance(dtype: DTypeLike, length: int = 25) -> float:
    """How far rounding may set two ways of computing `length` operations apart, relatively.

    It is the dtype's epsilon times the root of `length`, and for 32 bits or more, times 32: there
    the order of sums shows, while narrow types sum in float32. A device that multiplies float32
    matrices in a narrow type, such as TF32, gets that type's tolerance for up to 100 operations.
    Beyond that, `length` comes from long sums, which round no product again.

    >>> f"{fn.testing.tolerance(jnp.bfloat16):.3f}"
    '0.039'
    """
    info = jnp.finfo(dtype)
    own = float(info.eps) * (32 if info.bits >= 32 else 1) * math.sqrt(length)
    if info.bits != 32:
        return own
    settings = jax.config.values["jax_default_matmul_precision"], platform_of([])
    return max(own, _matmul_epsilon(*settings) * math.sqrt(min(length, 100)))


@functools.cache
def _matmul_epsilon(*_: object) -> float:
    """The smallest step from 1 that survives a product. It is large, for tensor cores."""
    steps = 2.0 ** -np.arange(1, 24)
    matrix = np.resize(1 + steps, (256, 1)).astype(np.float32) * np.ones((1, 256), np.float32)
    with jax.ensure_compile_time_eval():
        product = np.asarray(jnp.eye(256, dtype=np.float32) @ matrix)
    return float(steps[product[:23, 0] == matrix[:23, 0]].min())
