"""Activation memory in the gradient of 1,024 layers: XLA's own count of its scratch space."""

import jax
import jax.numpy as jnp

import funcnets as fn

from .measure import Row, Timing
from .residual.ours import Block

DEPTH, BATCH, WIDTH = 1024, 1024, 64


def scratch(remat):
    stack = jax.eval_shape(
        lambda: fn.Stack(lambda key: Block(WIDTH, key), DEPTH, key=jax.random.key(0), remat=remat)
    )
    gradient = jax.jit(jax.grad(lambda stack, x: stack(x).sum()))
    compiled = gradient.lower(stack, jnp.ones((BATCH, WIDTH))).compile()
    return Timing(compiled.memory_analysis().temp_size_in_bytes, 0)


def rows(repeats):
    sizes = {"funcnets": scratch("nested"), "per-step remat": scratch(True)}
    yield Row("memory with nested remat, 1,024 layers", sizes, "10x", unit="B")
