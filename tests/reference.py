"""What many tests share: numbers, and ways to measure a program. The oracles are in the kit."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

KEY = jax.random.key(0)


def code_size(f, *args):
    return eqx.filter_jit(f).lower(*args).as_text().count("\n")


def scratch_bytes(f, *args):
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


def normal(seed, *shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)
