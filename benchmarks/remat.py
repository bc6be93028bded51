"""Activation memory in the gradient of 1,024 layers: XLA's own count of its scratch space."""

import jax
import jax.numpy as jnp

import funcnets as fn

from .measure import Row, Timing
from .residual.ours import Block

DEPTH, BATCH, WIDTH = 1024, 1024, 64


def scratch(remat, depth):
    """With `remat=None`, in a plain `lax.scan`."""

    def forward(stack, x):
        if remat is not None:
            return stack(x)
        arrays, rebuild = stack.partition()
        return jax.lax.scan(lambda x, layer: (rebuild(layer)(x), None), x, arrays)[0]

    make, key = lambda key: Block(WIDTH, key), jax.random.key(0)
    stack = jax.eval_shape(lambda: fn.Stack(make, depth, key=key, remat=remat or False))
    gradient = jax.jit(jax.grad(lambda stack, x: forward(stack, x).sum()))
    compiled = gradient.lower(stack, jnp.ones((BATCH, WIDTH))).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def rows(repeats):
    size = lambda remat: Timing(scratch(remat, DEPTH), 0)
    sizes = {"funcnets": size(False), "`lax.scan`": size(None)}
    yield Row("memory of a gradient, 1,024 layers", sizes, unit="B")
    sizes = {"funcnets": size("nested"), "per-step remat": size(True)}
    yield Row("memory with nested remat, 1,024 layers", sizes, unit="B")
