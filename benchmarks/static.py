"""10,000 steps that each pick one of several branches by a static value."""

import jax
import jax.numpy as jnp
import numpy as np

import funcnets as fn

from .measure import Row, side_by_side

STEPS = 10_000


def step(x, shift):
    return jnp.sin(jnp.roll(x, shift))


def rows(repeats):
    x = jnp.linspace(0, 1, 4096)
    for branches in 2, 64:
        order = np.random.default_rng(0).integers(0, branches, STEPS)

        def by_hand(x, order=order, branches=branches):
            steps = [lambda x, k=k: step(x, k + 1) for k in range(branches)]
            return jax.lax.scan(lambda x, k: (jax.lax.switch(k, steps, x), None), x, order)[0]

        shifts = fn.Static((order + 1).tolist())
        loops = {"funcnets": lambda x, s=shifts: fn.fold(step, x, s), "lax.switch": by_hand}
        timings = side_by_side(loops, [x], repeats)
        yield Row(f"10,000 static steps, {branches} branches", timings)
