"""JAX's random bits, in a form that compiles quickly on a CPU.

On CPU, JAX lowers each split and each draw to a loop of some eight kernels, and compiling those is
most of the time that building a model takes. The same Threefry-2x32 rounds, written out, fuse into
one kernel and give the same bits.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, JaxprEqn, primitives
from jaxtyping import Array, UInt32

from ._interpret import bind, interpret

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_IMPLEMENTATION = "threefry2x32"


def run_with_fused_bits(jaxpr: Jaxpr, *arrays: object) -> list[Array]:
    """Evaluates a jaxpr that has no constants, with its splits and draws fused."""
    # Inlining a jit would lose its shardings, which matter once there are several devices.
    if jax.device_count() > 1 or not jax.config.values["jax_threefry_partitionable"]:
        return eval_jaxpr(jaxpr, [], *arrays)
    return interpret(jaxpr, arrays, _run)


def _run(eqn: JaxprEqn, *args: Any) -> list[Array]:
    primitive, params = eqn.primitive, eqn.params
    if primitive is primitives.jit_p and not params["jaxpr"].consts:
        return run_with_fused_bits(params["jaxpr"], *args)
    draws = primitive is primitives.random_bits_p and params["bit_width"] == 32
    if (
        (draws or primitive is primitives.random_split_p)
        and jax.random.key_impl(args[0]) == _IMPLEMENTATION
        and params.get("num_streams", 1) == 1
        and math.prod(params["shape"]) < 2**32
    ):
        a, b = _hash_counters(jax.random.key_data(args[0]), params["shape"])
        if draws:
            return [a ^ b]
        # Without the barrier, XLA would repeat the split for every number drawn from it.
        keys = lax.optimization_barrier(jnp.stack([a, b], axis=-1))
        return [jax.random.wrap_key_data(keys, impl=_IMPLEMENTATION)]
    return bind(eqn, *args)


def _hash_counters(keys: UInt32[Array, "*keys 2"], shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Hashes 0, 1, 2, ... in the given shape under each key."""
    batch, size = keys.shape[:-1], math.prod(shape)
    k0, k1 = (lax.index_in_dim(keys, i, axis=-1) for i in range(2))
    a, b = _rounds(k0, k1, lax.broadcasted_iota(np.uint32, (*batch, size), len(batch)))
    return a.reshape(*batch, *shape), b.reshape(*batch, *shape)


@jax.jit
def _rounds(k0: Array, k1: Array, counter: Array) -> tuple[Array, Array]:
    k0, k1 = (jnp.broadcast_to(k, counter.shape) for k in (k0, k1))
    schedule = k0, k1, k0 ^ k1 ^ _PARITY
    a, b = k0, lax.add(counter, k1)
    for i in range(1, 6):
        for bits in _ROTATIONS[(i - 1) % 2]:
            a = lax.add(a, b)
            high = lax.shift_left(b, np.uint32(bits))
            low = lax.shift_right_logical(b, np.uint32(32 - bits))
            b = lax.bitwise_xor(a, lax.bitwise_or(high, low))
        a = lax.add(a, schedule[i % 3])
        b = lax.add(lax.add(b, schedule[(i + 1) % 3]), np.uint32(i))
    return a, b
