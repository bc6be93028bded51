"""The gradient of a weight-shared layer that runs until a traced count, under a cap of 1,024."""

import itertools

import equinox.internal as eqxi
import jax
import jax.numpy as jnp

import funcnets as fn

from .measure import Row, normal, side_by_side

CAP = 1024


def layer(w, x, h):
    return jnp.tanh(h @ w + x)


def ours(w, x, n):
    step = lambda c: (c[0] + 1, layer(w, x, c[1]))
    return fn.while_loop(lambda c: c[0] < n, step, (0, x), max_steps=CAP).value[1]


def checkpointed(w, x, n):
    step = lambda c: (c[0] + 1, layer(w, x, c[1]))
    return eqxi.while_loop(lambda c: c[0] < n, step, (0, x), max_steps=CAP, kind="checkpointed")[1]


def rows(repeats):
    for (batch, width), steps in itertools.product([(64, 64), (8, 32)], [16, 128, 1024]):
        w, x = normal(0, width, width) / width**0.5, normal(1, batch, width) / 4
        exact = lambda w, x, _, n=steps: jax.lax.scan(
            lambda h, _: (layer(w, x, h), None), x, length=n
        )[0]
        loops = {"funcnets": ours, "Equinox": checkpointed, "limit": exact}
        gradients = {
            k: jax.value_and_grad(lambda *a, f=f: f(*a).sum(), (0, 1)) for k, f in loops.items()
        }
        timings = side_by_side(gradients, (w, x, jnp.int32(steps)), 3 * repeats)
        yield Row(f"while loop gradient, {batch} x {width}, {steps:,} steps", timings)
