"""What a loop's gradient stores, and what it computes again. An unknown primitive is stored."""

import typing
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import Offloadable
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import PyTree

from ._program import Program

# Operations on each number by itself that cost less than writing the result to memory and back.
# The derivative of the curved ones depends on their operand.
_CURVED = {"erf", "erfc", "exp", "integer_pow", "logistic", "rsqrt", "sqrt", "square", "tanh"}
_CHEAP = _CURVED | {"abs", "add", "add_any", "div", "max", "min", "mul", "neg", "sign", "sub"}
_CHEAP |= {"convert_element_type", "copy", "one_minus_square", "select_n", "stop_gradient"}
_CHEAP |= {"broadcast_in_dim", "iota", "reshape", "slice", "split", "squeeze"}


Remat = bool | typing.Literal["nested"] | Callable[..., Any]


def checkpoint(f: Callable[..., Any], remat: Remat, in_loop: bool) -> Callable[..., Any]:
    if remat is False:
        return f
    # A loop's boundary already keeps XLA from merging the recomputation with the first pass.
    policy = _real_only(remat) if callable(remat) else None
    return jax.checkpoint(f, prevent_cse=not in_loop, policy=policy)


def by_default(step: Program) -> Remat:
    """What `remat=False` comes to: products and sums are stored, and cheap arithmetic is redone.

    Left alone, JAX stores several arrays for one activation function. In straight code XLA would
    merge them, but it cannot across the two loops of a gradient.
    """
    for eqn in step.equations():
        # An inner loop would be run again as a whole, and would repeat an effect.
        loops = eqn.primitive.name in ("scan", "while") or eqn.params.get("source") is not None
        if loops or eqn.effects or _has_complex(v.aval for v in eqn.outvars):
            return False
    # With a single activation for each product, as many arrays would be stored as before.
    products = sum(eqn.primitive.name == "dot_general" for eqn in step.equations())
    return _is_costly if sum(map(_is_curved, step.equations())) > products else False


def _is_curved(eqn: JaxprEqn) -> bool:
    """Whether it is cheap, and its derivative depends on an array."""
    arrays = sum(not isinstance(v, Literal) for v in eqn.invars)
    return eqn.primitive.name in _CURVED or (eqn.primitive.name in ("mul", "div") and arrays == 2)


def _is_costly(primitive: Any, *_: object, **__: object) -> bool:
    return primitive.name not in _CHEAP


def without_offloading(remat: Remat) -> Remat:
    """What a policy would move to the host is computed again instead."""
    if not callable(remat):
        return remat

    def saves(primitive: object, *types: object, **parameters: PyTree) -> Any:
        verdict = remat(primitive, *types, **parameters)
        return False if isinstance(verdict, Offloadable) else verdict

    return saves


def _real_only(policy: Callable[..., object]) -> Callable[..., Any]:
    """JAX rounds what a policy saves with an operation that fails on complex numbers."""

    def saves(primitive: object, *types: object, **parameters: PyTree) -> Any:
        return not _has_complex(types) and policy(primitive, *types, **parameters)

    return saves


def _has_complex(types: Any) -> bool:
    return any(jnp.issubdtype(t.dtype, jnp.complexfloating) for t in types if hasattr(t, "dtype"))
